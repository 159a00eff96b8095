"""Chooses between the two lowerings of a launch: by tiles through TMA, or by lane."""

import contextlib
import functools
from collections.abc import Mapping

from max_evol.compiler import ir
from max_evol.compiler.analysis.autotune_space import source_knobs
from max_evol.compiler.backends.mosaic_gpu.edges import tile_shape
from max_evol.compiler.backends.mosaic_gpu.lanes.defaults import bench_symbols
from max_evol.compiler.backends.mosaic_gpu.lanes.launch import lowered_by_lane
from max_evol.compiler.backends.mosaic_gpu.lanes.state import LaneOptions
from max_evol.compiler.backends.mosaic_gpu.launch import (
    check_requirements,
    lowered_by_tile,
    smem_bytes,
)
from max_evol.compiler.backends.mosaic_gpu.smem import COPY_BYTES
from max_evol.compiler.backends.mosaic_gpu.state import PLAIN, GpuKernel, GpuOptions
from max_evol.compiler.host.shared_sizes import is_variant
from max_evol.compiler.ir import dtypes, static
from max_evol.compiler.ir.program import Launch, Program, TensorArg, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.passes.dots.forming import has_whole_tiles
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.schedule import Schedule

SMEM_BYTES = 227 << 10  # the most that a block can have on Hopper


def is_by_lane(launch: Launch, schedule: Schedule, x64: bool) -> bool:
    """Whether a launch is lowered by lane. Only that way keeps flat offsets, or has 64 bits.

    A schedule that sets a knob which only tiles have asks for tiles.
    """
    if schedule.addressing == "flat" or (x64 and _has_64_bits(launch, schedule)):
        return True
    options = GpuOptions.of(schedule.values, launch.prefix)
    asks_for_tiles = options != GpuOptions(drop_fill=options.drop_fill)
    asked = schedule.values.get(f"{launch.prefix}by_lane") and not asks_for_tiles
    return bool(asked or tile_obstacles(launch)) or _is_unfit_variant(launch, options, schedule)


def _is_unfit_variant(launch: Launch, options: GpuOptions, schedule: Schedule) -> bool:
    """Whether another type or flag has tiles that do not suit the source's schedule."""
    if not is_variant(launch):
        return False
    try:
        check_requirements(lowered_by_tile(launch, options), _plain(launch) | schedule.values)
    except RefusedError:
        return True
    return False


def _has_64_bits(launch: Launch, schedule: Schedule) -> bool:
    """Whether a launch has a part in its port's x64, beyond what keeps it from tiles anyway."""
    tensors = (arg for arg in launch.args.values() if isinstance(arg, TensorArg))
    return schedule.wide_integers or any(dtypes.BITS[arg.dtype] == 64 for arg in tensors)


def prefers_lanes(launch: Launch) -> bool:
    """Whether the plain port is by lane: data that no product takes needs no shared memory.

    Nor does it transpose an array outside its kernel, or take one off TMA at the benchmark's size.
    """
    if not ir.find(launch.kernel.body, ir.Dot) or tile_obstacles(launch):
        return True
    kernel = lowered_by_tile(launch, GpuOptions())
    symbols = bench_symbols(launch, next(iter(launch.configs), {}) | PLAIN)
    return bool(kernel.turned or kernel.flat) or loads_by_threads(kernel, symbols)


def loads_by_threads(kernel: GpuKernel, symbols: Mapping[str, Number]) -> bool:
    """Whether, at these sizes, a matrix that TMA should load has rows that start off 16 bytes."""
    return any(
        static.evaluate(ref.sizes(kernel.indexing.atoms, from_array=False)[-1], symbols)
        % (COPY_BYTES // dtypes.size(ref.arg.dtype))
        for ref in kernel.refs
        for access in ref.accesses
        if ref not in kernel.flat and access.is_load and len(tile_shape(access)[0]) == 2
    )


@functools.lru_cache(maxsize=256)
def tile_obstacles(launch: Launch) -> tuple[str, ...]:
    """Return why the plain schedule cannot lower a launch by tiles, if it cannot."""
    if not has_whole_tiles(launch):
        return ("a sum of products may be shorter than wgmma takes, at some sizes",)
    values = _plain(launch)
    try:
        kernel = lowered_by_tile(launch, GpuOptions())
        check_requirements(kernel, values)
    except RefusedError as error:
        found = (error, *error.others)
        return tuple(f"line {each.line}: {each}" if each.line else str(each) for each in found)
    if not any(knob.kind == "tile" for knob in source_knobs(launch)):
        cases = (kernel.indexing.bindings.symbols(case, values) or {} for case in launch.hints)
        if (needed := max(smem_bytes(kernel, symbols) for symbols in cases)) > SMEM_BYTES:
            return (f"its tiles would take {needed:,} bytes of shared memory",)
    return ()


def needs_x64(program: Program, schedule: Schedule) -> bool:
    def is_wide(launch: Launch) -> bool:
        types = {value.dtype for value in ir.values(launch.kernel.body)}
        if not types & {"int64", "uint64", "float64"}:
            return False
        # A kernel that is refused says so when it is written, beside the others.
        with contextlib.suppress(RefusedError):
            return schedule.wide_integers or lowered_by_lane(launch, LaneOptions()).width == "wide"
        return False

    return program.needs_x64 or any(map(is_wide, launches(program)))


def _plain(launch: Launch) -> dict[str, Number]:
    first = launch.configs[0] if launch.configs else {}
    return {launch.prefix + name: value for name, value in (first | PLAIN).items()}
