"""The smaller configs that a launch takes at sizes where its own overflows shared memory."""

from collections.abc import Iterator, Mapping

from max_evol.compiler.analysis.autotune_space import source_knobs, traced_configs
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.backends.mosaic_gpu.choice import SMEM_BYTES
from max_evol.compiler.backends.mosaic_gpu.lanes.launch import BUFFER_BYTES
from max_evol.compiler.backends.mosaic_gpu.lanes.state import LaneKernel
from max_evol.compiler.backends.mosaic_gpu.launch import (
    PLAIN_KERNEL,
    check_requirements,
    lowered_by_tile,
    plain_twin,
)
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel, GpuOptions
from max_evol.compiler.ir import dtypes, static
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Expr, Number
from max_evol.compiler.refusals import RefusedError

type _Changes = dict[str, Number]

_LARGE = 1 << 12  # stands for any size
_LEAN: _Changes = {"num_stages": 2, "outer_stages": 1, "store_columns": 32}


def tile_fallbacks(launch: Launch, values: Mapping[str, Number]) -> list[_Changes]:
    """Return changes to the Config, the least first. The last ones run the plain kernel, if any."""
    options = GpuOptions.of(values, launch.prefix)
    tuned, twin = lowered_by_tile(launch, options), plain_twin(launch, options)
    sizes = [
        (tuned.on_host(static.product((b.condition, *b.copies, *b.shape))), b.dtype)
        for b in tuned.buffers
    ]
    if not _may_exceed(launch, sizes, values, SMEM_BYTES):
        return []
    lean = _lowered(launch, _LEAN, values)
    plain = lean | ({launch.prefix + PLAIN_KERNEL: True} if twin else {})
    valid = (
        tiles
        for tiles in _smaller_tiles(launch, values)
        if _meets_requirements(twin or tuned, {**values, **plain, **tiles})
    )
    smallest = plain | next(valid, {})
    steps = [
        (tuned, lean),
        (twin or tuned, smallest),
        (twin or tuned, smallest | _lowered(launch, {"num_stages": 1}, values)),
    ]
    return [each for kernel, each in steps if _meets_requirements(kernel, {**values, **each})]


def lane_fallbacks(kernel: LaneKernel, values: Mapping[str, Number]) -> list[_Changes]:
    sizes = [(kernel.on_host(static.product(b.shape)), b.dtype) for b in kernel.buffers]
    if not _may_exceed(kernel.launch, sizes, values, BUFFER_BYTES):
        return []
    two, one = (_lowered(kernel.launch, {"num_stages": n}, values) for n in (2, 1))
    tiles = next(_smaller_tiles(kernel.launch, values), {})
    return [two, two | tiles, one | tiles]


def _may_exceed(
    launch: Launch, buffers: list[tuple[Expr, str]], values: Mapping[str, Number], room: int
) -> bool:
    """Whether buffers of so many elements grow with the arrays' sizes, and past `room`."""
    traced = Bindings(launch).symbols(next(iter(launch.hints)), values) or {}
    small, large = (
        sum(static.evaluate(count, symbols) * dtypes.size(dtype) for count, dtype in buffers)
        for symbols in (traced, traced | dict.fromkeys(launch.sizes, _LARGE))
    )
    return large > max(small, room)


def _lowered(launch: Launch, limits: _Changes, values: Mapping[str, Number]) -> _Changes:
    named = {launch.prefix + name: limit for name, limit in limits.items()}
    return {name: limit for name, limit in named.items() if values.get(name, limit) > limit}


def _smaller_tiles(launch: Launch, values: Mapping[str, Number]) -> Iterator[_Changes]:
    """Yield the source's configs that differ only by shorter tiles, the smallest first."""
    kinds = {knob.name: knob.kind for knob in source_knobs(launch)}
    configs = [
        {name: value for key, value in each.items() if (name := launch.prefix + key) in kinds}
        for each in traced_configs(launch)
    ]
    for config in sorted(configs, key=lambda each: sum(each.values())):
        changes = {name: value for name, value in config.items() if value != values[name]}
        if all(kinds[name] == "tile" and value < values[name] for name, value in changes.items()):
            yield changes


def _meets_requirements(kernel: GpuKernel, values: Mapping[str, Number]) -> bool:
    try:
        check_requirements(kernel, values)
    except RefusedError:
        return False
    return True
