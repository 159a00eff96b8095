"""Deals the source's programs out to blocks, as the schedule asks."""

from max_evol.compiler import ir
from max_evol.compiler.backends.mosaic_gpu.ops import TileIn, WarpgroupId
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel
from max_evol.compiler.ir.static import Sym
from max_evol.compiler.passes.program_mapping import ProgramMapping, map_programs
from max_evol.compiler.passes.redundant_loads import hoist_invariant

RESIDENT, ROUNDS = "resident_blocks", "rounds"  # the host's variables, for a persistent grid


def map_programs_to_blocks(kernel: GpuKernel) -> None:
    """Apply `map_programs`, and copy once what all of a block's programs would copy."""
    options, body = kernel.options, kernel.body
    run = kernel.tuned("programs_per_block") if options.programs_per_block else None
    resident = None
    if options.blocks_per_core:
        resident = kernel.parameter(RESIDENT, Sym(RESIDENT)), kernel.parameter(ROUNDS, Sym(ROUNDS))
    kernel.mapping = ProgramMapping(options.grid_order, run, resident)
    (warpgroup,) = ir.find(body, WarpgroupId)
    body.ops.remove(warpgroup)
    sizes = kernel.in_clusters(map(ir.grid_size, range(len(kernel.launch.grid))))
    if loop := map_programs(body, kernel.builder, sizes, kernel.mapping):
        loads = [op for op in loop.ops if isinstance(op, TileIn) and not op.mutable]
        body.ops[-1:-1] = hoist_invariant(loop, loads)
    body.ops.insert(0, warpgroup)
