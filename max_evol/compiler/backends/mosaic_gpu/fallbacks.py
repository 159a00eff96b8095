"""The smaller configs that a launch takes at sizes where its own overflows shared memory."""

import functools
from collections.abc import Iterator, Mapping

from max_evol.compiler.analysis.autotune_space import source_knobs, traced_configs
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.backends.mosaic_gpu.choice import SMEM_BYTES, is_by_lane
from max_evol.compiler.backends.mosaic_gpu.lanes.launch import (
    BUFFER_BYTES,
    buffer_bytes,
    fitting,
    lowered_by_lane,
)
from max_evol.compiler.backends.mosaic_gpu.launch import (
    PLAIN_KERNEL,
    check_requirements,
    lowered_by_tile,
    plain_twin,
    smem_bytes,
)
from max_evol.compiler.backends.mosaic_gpu.state import GpuKernel, GpuOptions
from max_evol.compiler.host.shared_sizes import is_variant
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Number
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.schedule import Schedule

type _Changes = dict[str, Number]

_LARGE = 1 << 12  # stands for any size
_LEAN: _Changes = {"num_stages": 2, "outer_stages": 1, "store_columns": 32}


def may_overflow(launch: Launch, schedule: Schedule, x64: bool) -> bool:
    """Whether a launch's buffers can pass the limit at a larger size, or do in another type.

    A schedule that overflows in the source's own calls is at fault, and has no fallback for that.
    """
    if is_by_lane(launch, schedule, x64):
        kernel = lowered_by_lane(launch, fitting(launch, schedule.values))
        needed, room = functools.partial(buffer_bytes, kernel), BUFFER_BYTES
    else:
        tiled = lowered_by_tile(launch, GpuOptions.of(schedule.values, launch.prefix))
        needed, room = functools.partial(smem_bytes, tiled), SMEM_BYTES
    traced = Bindings(launch).symbols(next(iter(launch.hints)), schedule.values) or {}
    small, large = needed(traced), needed(traced | dict.fromkeys(launch.sizes, _LARGE))
    return large > room and (large > small or is_variant(launch))


def tile_fallbacks(launch: Launch, values: Mapping[str, Number]) -> list[_Changes]:
    """Return changes to the Config, the least first. The last ones run the plain kernel, if any."""
    options = GpuOptions.of(values, launch.prefix)
    tuned, twin = lowered_by_tile(launch, options), plain_twin(launch, options)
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


def lane_fallbacks(launch: Launch, values: Mapping[str, Number]) -> list[_Changes]:
    two, one = (_lowered(launch, {"num_stages": n}, values) for n in (2, 1))
    tiles = next(_smaller_tiles(launch, values), {})
    return [two, two | tiles, one | tiles]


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
