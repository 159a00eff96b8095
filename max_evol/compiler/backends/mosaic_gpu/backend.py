"""The `gpu` target's implementation of `build.Backend`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

from max_evol.compiler import ir
from max_evol.compiler.analysis import cost
from max_evol.compiler.analysis.autotune_space import config_seeds, source_knobs
from max_evol.compiler.backends.mosaic_gpu import split_k
from max_evol.compiler.backends.mosaic_gpu.choice import (
    is_by_lane,
    needs_x64,
    prefers_lanes,
    tile_obstacles,
)
from max_evol.compiler.backends.mosaic_gpu.clusters import expose_tile_axes
from max_evol.compiler.backends.mosaic_gpu.fallbacks import (
    lane_fallbacks,
    may_overflow,
    tile_fallbacks,
)
from max_evol.compiler.backends.mosaic_gpu.first_schedule import CHEAP, first_values
from max_evol.compiler.backends.mosaic_gpu.first_split import may_split
from max_evol.compiler.backends.mosaic_gpu.lanes.defaults import (
    first_config,
    has_matrices,
    prefetch_depth,
    wanted_warps,
)
from max_evol.compiler.backends.mosaic_gpu.lanes.launch import (
    fitting,
    lowered_by_lane,
    write_lane_launch,
)
from max_evol.compiler.backends.mosaic_gpu.lanes.passes import run_lane_passes
from max_evol.compiler.backends.mosaic_gpu.launch import (
    PLAIN_KERNEL,
    lowered_by_tile,
    smem_bytes,
    write_tile_launch,
)
from max_evol.compiler.backends.mosaic_gpu.passes import run_passes
from max_evol.compiler.backends.mosaic_gpu.state import GpuOptions
from max_evol.compiler.emit.module import ModuleWriter
from max_evol.compiler.ir.program import Launch, Program, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.passes import program_mapping
from max_evol.compiler.passes.coarsening import coarsen_loops
from max_evol.compiler.passes.dots import forming
from max_evol.compiler.passes.fills import drop_fills
from max_evol.compiler.passes.runner import PassRunner
from max_evol.compiler.passes.scales import fold_scales
from max_evol.compiler.passes.state import KernelLowering
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.schedule import Knob, Schedule

_FLAG = (False, True)
_DEPTHS = (0, 1, 2, 4, 8, 16)
_LANE_KNOBS = "drop_fill", "num_stages", "warps", "prefetch", split_k.KNOB

RUNTIME = (
    *("gpu", "gpu_layouts", "gpu_ptx", "gpu_mma", "gpu_lanes", "gpu_moves", "gpu_functions"),
    *("gpu_products", "gpu_swaps", "gpu_tile_ptx", "gpu_thread_copies", "gpu_tile_edges"),
    *("gpu_tile_helpers", "gpu_fitting", "arithmetic", "host"),
)
IMPORTS = {
    "plgpu": "from jax.experimental.pallas import mosaic_gpu as plgpu",
    "mgpu": "from jax.experimental.mosaic import gpu as mgpu",
    "mgpu_launch": "from jax.experimental.mosaic.gpu import launch_context as mgpu_launch",
    "mgpu_utils": "from jax.experimental.mosaic.gpu import utils as mgpu_utils",
    "jaxprs_in_params": "from jax.extend.core import jaxprs_in_params",
    "mlir": "from jaxlib.mlir import ir as mlir",
    **{
        f"mlir_{name}": f"from jaxlib.mlir.dialects import {name} as mlir_{name}"
        for name in ("arith", "gpu", "llvm", "math", "vector")
    },
}
# Triton computes these exactly, and Mosaic's approximations of them are coarse.
_NEVER_APPROXIMATED = {"tanh", "sin", "cos", "erf"}

# Where a search starts, besides each tile size that the source lists.
_TWO_COMPUTE = {"warpgroups": 3, "take_turns": True, "store_columns": 64}
_RESIDENT = _TWO_COMPUTE | {"blocks_per_core": 1}
_PAIRED: dict[str, Number] = _RESIDENT | {"num_stages": 3, "overlap_products": True}
_UNEVEN = _RESIDENT | {
    "free_rounds": 4,
    "grid_order": program_mapping.REVERSED,
    "overlap_products": True,
}
_MATRIX_STYLES: tuple[dict[str, Number], ...] = (
    _RESIDENT | {"num_stages": 4},
    _UNEVEN | {"num_stages": 2, "outer_stages": 2, "free_rounds": 2},
    _TWO_COMPUTE | {"num_stages": 3, "async_products": True},
    _UNEVEN | {"num_stages": 3, "free_rounds": 2},
    _UNEVEN | {"num_stages": 3, "free_rounds": 2, "async_products": True},
    _TWO_COMPUTE | {"num_stages": 3, "grid_order": program_mapping.REVERSED},
    {"warpgroups": 2, "num_stages": 3},
    {"num_stages": 2},
)
_ROW_STYLES: tuple[dict[str, Number], ...] = (
    {},
    {"programs_per_block": 2},
    {"programs_per_block": 4},
    {"programs_per_block": 8, "num_stages": 3},
    {"blocks_per_core": 4, "num_stages": 3},
    {"blocks_per_core": 2, "num_stages": 4, "warpgroups": 2},
)

_LANE_STYLES: tuple[dict[str, Number], ...] = (
    {},
    {"warps": 4, "num_stages": 3},
    {"warps": 8, "num_stages": 3},
    {"prefetch": 0, "num_stages": 1},
    {"warps": 16},
    {"warps": 8, "num_stages": 4, "prefetch": 1},
)


def lower(program: Program, launch: Launch, schedule: Schedule, run: PassRunner) -> KernelLowering:
    launch = _parts(launch, schedule.values)[0]
    if not is_by_lane(launch, schedule, needs_x64(program, schedule)):
        return run_passes(launch, GpuOptions.of(schedule.values, launch.prefix), run)
    kernel = run_lane_passes(launch, fitting(launch, schedule.values), run)
    kernel.remarks += [f"not by TMA: {obstacle}" for obstacle in tile_obstacles(launch)]
    return kernel


def _parts(
    launch: Launch, values: Mapping[str, Number], taken: frozenset[str] = frozenset()
) -> tuple[Launch, ...]:
    """Return the launch as the schedule rewrites it, or the two that it splits it into."""
    launch = forming.as_scheduled(launch, values)
    is_split = values.get(launch.prefix + split_k.KNOB, 1) > 1
    return (split_k.split_reduction(launch, taken) if is_split else ()) or (launch,)


def decisions(program: Program, schedule: Schedule) -> list[str]:
    return list(dict.fromkeys(_written(program, schedule)[1].notes))


def emit(program: Program, schedule: Schedule) -> str:
    return _written(program, schedule)[0]


def _written(program: Program, schedule: Schedule) -> tuple[str, ModuleWriter]:
    cards = "" if schedule.addressing == "flat" else ", for Hopper"
    x64, title = needs_x64(program, schedule), f"Pallas's Mosaic GPU back end{cards}"
    module = ModuleWriter(program, title, IMPORTS, RUNTIME, needs_x64=x64)
    return write_port(module, schedule, functools.partial(write_launch, module, schedule)), module


def write_port(
    module: ModuleWriter, schedule: Schedule, write: Callable[[Launch], list[str]]
) -> str:
    switches = {launch.prefix + PLAIN_KERNEL: False for launch in launches(module.program)}
    config = schedule.values | switches
    return module.text(config, write, small_tiles=forming.shortest_dots(module.program))


def write_launch(module: ModuleWriter, schedule: Schedule, launch: Launch) -> list[str]:
    def by_lane(launch: Launch) -> list[str]:
        return write_lane_launch(module, lowered_by_lane(launch, fitting(launch, schedule.values)))

    main, *total = _parts(launch, schedule.values, frozenset(module.host_names))
    by_tile = not is_by_lane(main, schedule, module.needs_x64)
    if shrinks := _needs_fallbacks(module, schedule, launch.prefix):
        fallbacks = tile_fallbacks if by_tile else lane_fallbacks
        module.fallbacks[launch] = fallbacks(main, schedule.values)
    lines = (
        write_tile_launch(module, schedule, main, may_be_plain=shrinks)
        if by_tile
        else by_lane(main)
    )
    return [split_k.write_shares(main), *lines, *by_lane(*total)] if total else lines


def _needs_fallbacks(module: ModuleWriter, schedule: Schedule, prefix: str) -> bool:
    """Whether any form of a kernel may overflow. They share their knobs, so all then get them."""
    own = (launch for launch in launches(module.program) if launch.prefix == prefix)
    for launch in {id(launch.kernel): launch for launch in own}.values():
        with contextlib.suppress(RefusedError, ZeroDivisionError):  # writing it will tell
            main = _parts(launch, schedule.values, frozenset(module.host_names))[0]
            if may_overflow(main, schedule, module.needs_x64):
                return True
    return False


def min_smem_bytes(launch: Launch, symbols: Mapping[str, Number]) -> int:
    values = {name.removeprefix("config."): value for name, value in symbols.items()}
    launch = _parts(launch, values)[0]
    if is_by_lane(launch, Schedule(values), x64=False):
        return 0  # it does without buffers that would not fit
    try:
        return smem_bytes(lowered_by_tile(launch, GpuOptions.of(values, launch.prefix)), symbols)
    except RefusedError:
        return 0


def knobs(program: Program) -> list[Knob]:
    found: dict[str, Knob] = {}
    for launch in launches(program):
        formed = forming.form_dots(launch)
        for knob in (*_knobs(launch), *forming.dot_knobs(launch), *_knobs(formed)):
            found.setdefault(knob.name, knob)
    return list(found.values())


@functools.lru_cache(maxsize=64)
def _knobs(launch: Launch) -> list[Knob]:
    """Return the knobs that can make a difference to this kernel.

    Their defaults are the plain port.
    """
    ops, matrices = list(ir.walk(launch.kernel.body)), has_matrices(launch)
    functions, loops = {op.fn for op in ops}, ir.find(launch.kernel.body, ir.Loop)
    chained = any(sum(isinstance(op, ir.Dot) for op in loop.body.ops) > 1 for loop in loops)
    masked = "select" in functions or any(isinstance(op, ir.Load) and op.mask for op in ops)
    approximable = (
        bool(functions & {"exp", "exp2", "rsqrt"}) and not functions & _NEVER_APPROXIMATED
    )
    products = ir.find(launch.kernel.body, ir.Dot)
    orders = (0, 1, 2, 3) if len(launch.grid) > 1 else (0, 1)
    factors = tuple(n for n in (2, 4) if coarsen_loops(launch, n) is not launch)
    pairs = _multicast_axes(launch)
    few = (1, 2) if wanted_warps(launch) <= 2 else ()
    rows = (
        (bool(factors), Knob("coarsening", "tile", 1, (1, *factors))),
        (may_split(launch), Knob(split_k.KNOB, "tile", 1, tuple(1 << n for n in range(9)))),
        (True, Knob("num_stages", "stages", 2, (1, 2, 3, 4, 5, 6), "pipelining")),
        (
            bool(cost.looped_loads(launch.kernel.body)),
            Knob("outer_stages", "stages", 1, (1, 2), "pipelining"),
        ),
        (
            True,
            Knob("warpgroups", "warps", 1, (1, 2, 3) if matrices else (1, 2), "pipelining", True),
        ),
        (chained, Knob("take_turns", "option", False, _FLAG, "pipelining")),
        (chained, Knob("overlap_products", "option", False, _FLAG, "pipelining")),
        (chained, Knob("async_products", "option", False, _FLAG, "pipelining")),
        (chained, Knob("left_in_registers", "option", False, _FLAG, "pipelining")),
        (True, Knob("free_rounds", "option", 0, (0, 2, 4, 8), "tiling")),
        (True, Knob("programs_per_block", "option", 1, (1, 2, 4, 8, 16), "tiling")),
        (
            True,
            Knob(
                "blocks_per_core",
                "option",
                0,
                (0, 1, 2) if matrices else (0, 2, 4, 8),
                "layout",
                True,
            ),
        ),
        (matrices, Knob("grid_order", "option", 0, orders, "layout")),
        (bool(pairs), Knob("multicast", "option", 0, (0, *pairs), "layout", True)),
        (matrices, Knob("store_columns", "option", 256, (32, 64, 128, 256), "layout")),
        (masked, Knob("skip_masks", "option", False, _FLAG, "sparsity")),
        (drop_fills(launch) is not launch, Knob("drop_fill", "option", False, _FLAG, "sparsity")),
        (fold_scales(launch) is not launch, Knob("fold_scales", "option", False, _FLAG, "layout")),
        (True, Knob("warps", "warps", 0, (0, *few, 4, 8, 16, *[32] * (not products)), "layout")),
        (bool(loops), Knob("prefetch", "option", prefetch_depth(launch), _DEPTHS, "pipelining")),
        (approximable, Knob("approx_math", "option", False, _FLAG, "layout")),
        (True, Knob("by_lane", "option", prefers_lanes(launch), _FLAG, "layout", True)),
    )
    own = (
        Knob(launch.prefix + k.name, k.kind, k.default, k.choices, k.group, k.structural)
        for applies, k in rows
        if applies and (k.name in _LANE_KNOBS or not tile_obstacles(launch))
    )
    first = first_config(launch) if prefers_lanes(launch) else {}
    tiles = (
        dataclasses.replace(k, default=first.get(k.name.removeprefix(launch.prefix), k.default))
        for k in source_knobs(launch)
    )
    return [*tiles, *own]


@functools.lru_cache(maxsize=64)
def _multicast_axes(launch: Launch) -> tuple[int, ...]:
    """Return the grid's axes, counted from 1, along which neighbours share a tile in a loop."""
    loops = ir.find(launch.kernel.body, ir.Loop)
    if any(ir.find(loop, ir.Dot) for loop in loops) and not tile_obstacles(launch):
        with contextlib.suppress(RefusedError):
            plain = lowered_by_tile(expose_tile_axes(launch), GpuOptions())
            return tuple(axis + 1 for axis in plain.shared_tiles)
    return ()


def first_schedule(program: Program) -> dict[str, Number]:
    """Choose for each kernel by its launch at the benchmark's size. The others have to follow."""
    values: dict[str, Number] = {}
    x64 = needs_x64(program, Schedule())
    for prefix in dict.fromkeys(launch.prefix for launch in launches(program)):
        own = [launch for launch in launches(program) if launch.prefix == prefix]
        if any(map(forming.clearly_gains, own)):
            own = [forming.form_dots(launch) for launch in own]
            values |= {k.name: k.default for each in own[::-1] for k in _knobs(each)}
            values[prefix + forming.KNOB] = True
        offered = frozenset(k.name.removeprefix(prefix) for each in own for k in _knobs(each))
        with contextlib.suppress(ZeroDivisionError):  # in a branch that these sizes do not take
            chosen = first_values(own, offered, x64=x64)
            values |= {prefix + name: value for name, value in chosen.items()}
    return values


def seeds(program: Program) -> list[dict[str, Number]]:
    return list(_seeds(program))


def _seeds(program: Program) -> Iterator[dict[str, Number]]:
    styles = {launch.prefix: _styles(launch) for launch in launches(program)}
    for n in range(max(map(len, styles.values()), default=0)):
        for config in reversed(config_seeds(program) or [{}]):  # authors list large tiles last
            seed = {
                name: value for name, value in config.items() if not name.endswith("num_stages")
            }
            for prefix, own in styles.items():
                seed |= {prefix + name: value for name, value in own[n % len(own)].items()}
            yield seed


def _styles(launch: Launch) -> list[dict[str, Number]]:
    """Return a launch's starting points. If it prefers lanes, the two lowerings take turns."""
    if (formed := forming.form_dots(launch)) is not launch:
        return [style | {forming.KNOB: True} for style in _styles(formed)]
    lanes = [{"by_lane": True, "drop_fill": True} | style for style in _LANE_STYLES]
    if tile_obstacles(launch):
        return lanes
    styles = _MATRIX_STYLES if has_matrices(launch) else _ROW_STYLES
    paired = [_PAIRED | {"multicast": axis} for axis in reversed(_multicast_axes(launch))]
    tiles = [{"by_lane": False} | CHEAP | style for style in (styles[0], *paired, *styles[1:])]
    if not prefers_lanes(launch):
        return tiles + lanes
    return [style for pair in itertools.zip_longest(lanes, tiles) for style in pair if style]
