"""Pairs neighbouring programs into clusters, which copy once a tile that both load (multicast)."""

import math
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.divergence import uniform_ops
from max_evol.compiler.backends.mosaic_gpu.ops import ClusterRank, TileIn
from max_evol.compiler.backends.mosaic_gpu.smem import TILE_ROWS
from max_evol.compiler.backends.mosaic_gpu.state import ClusterAxis, GpuKernel
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Expr
from max_evol.compiler.passes.grid_swizzle import unswizzle_grid
from max_evol.compiler.passes.reblocking import reads_grid_size


def expose_tile_axes(launch: Launch) -> Launch:
    """Turn a swizzled grid axis into the first two: the columns of tiles, then their rows."""
    plain = unswizzle_grid(launch)
    if plain is launch or len(plain.grid) < 3 or reads_grid_size(plain, 1):
        return plain
    body, (columns, batch, rows) = ir.copy(plain.kernel.body), plain.grid
    for op in ir.find(body, ir.ProgramId):
        op.axis = (0, 2, 1)[op.axis]
    return replace(plain, kernel=replace(plain.kernel, body=body), grid=(columns, rows, batch))


def find_shared_tiles(kernel: GpuKernel) -> None:
    """Note, for each grid axis, the loops' copies of matrices by TMA that neighbours both make."""
    loops = ir.find(kernel.body, ir.Loop)
    looped = dict.fromkeys(op for loop in loops for op in ir.find(loop, TileIn))
    plain = [op for op in looped if len(op.extents) == 2 and not (op.rows or op.mutable)]
    for axis in range(len(kernel.launch.grid)) if plain else ():
        uniform = uniform_ops(kernel.body, axis)
        if shared := [op for op in plain if op in uniform]:
            kernel.shared_tiles[axis] = shared


def form_clusters(kernel: GpuKernel) -> None:
    """Pair the programs along one axis, if both load some tile in a loop. Ids then count pairs.

    %row = program_id {axis=1}           %row = add (mul (program_id {axis=1}), cluster_size), %rank
    do(%k): tile_in b_ptr[%k:]    ->     do(%k): tile_in b_ptr[%k:] {multicast}
    """
    axis, body, builder = kernel.options.multicast - 1, kernel.body, kernel.builder
    if not (shared := kernel.shared_tiles.get(axis)):
        kernel.remarks.append(f"no multicast: neighbours along axis {axis} share no loop's tile")
        return
    for load in shared:
        load.multicast = True
    size = kernel.parameter("cluster_size", _cluster_size(kernel, axis, shared))
    kernel.cluster = ClusterAxis(axis, size)
    names = ", ".join(dict.fromkeys(f"`{load.parameter}`" for load in shared))
    kernel.remarks.append(f"multicast: neighbours along axis {axis} share the tiles of {names}")
    for op in [op for op in body.ops if isinstance(op, ir.ProgramId) and op.axis == axis]:
        with builder.aside() as ops:
            pair = builder.named(builder.program_id(axis), "pair")
            rank = builder.named(builder.add(ClusterRank(), "int32"), "rank")
            first = builder.binary("mul", pair, size)
            builder.append(ir.Elementwise([first, rank], op.results, function="add"))
        ir.replace_op(body, op, *ops)


def _cluster_size(kernel: GpuKernel, axis: int, shared: list[TileIn]) -> Expr:
    """Return 2 if the programs pair up and each can copy half of every tile's rows, or else 1."""
    groups = (static.call("floordiv", kernel.on_host(op.extents[0]), TILE_ROWS) for op in shared)
    counts = dict.fromkeys([kernel.launch.grid[axis], *groups])
    known = math.gcd(2, *(count for count in counts if isinstance(count, int)))
    return static.call("gcd", known, *(count for count in counts if not isinstance(count, int)))
