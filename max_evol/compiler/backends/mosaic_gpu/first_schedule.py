"""The schedule of a first port: what suits each launch on Hopper, from the benchmark's sizes alone.

A user with no GPU gets nothing else. The knobs' own defaults are the plain port, which is the
fallback if this one fails a check.
"""

import functools
import math
from collections.abc import Iterator

from max_evol.compiler import ir
from max_evol.compiler.analysis.indexing import Indexing
from max_evol.compiler.backends.mosaic_gpu import split_k
from max_evol.compiler.backends.mosaic_gpu.choice import (
    SMEM_BYTES,
    is_by_lane,
    loads_by_threads,
    tile_obstacles,
)
from max_evol.compiler.backends.mosaic_gpu.first_split import first_split
from max_evol.compiler.backends.mosaic_gpu.first_tiles import source_tiles, tiles_for_tma
from max_evol.compiler.backends.mosaic_gpu.lanes.defaults import (
    MANY_PROGRAMS,
    BenchSizes,
    bench_symbols,
    first_lane_values,
    is_benchmark,
)
from max_evol.compiler.backends.mosaic_gpu.launch import (
    check_requirements,
    lowered_by_tile,
    smem_bytes,
)
from max_evol.compiler.backends.mosaic_gpu.ops import TileGather
from max_evol.compiler.backends.mosaic_gpu.state import PLAIN, GpuOptions
from max_evol.compiler.ir import dtypes
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Number
from max_evol.compiler.passes import program_mapping
from max_evol.compiler.passes.coarsening import coarsen_loops, coarsened_steps
from max_evol.compiler.refusals import RefusedError
from max_evol.compiler.schedule import Schedule

type KnobChanges = dict[str, Number]

CHEAP: KnobChanges = {
    "skip_masks": True,
    "fold_scales": True,
    "drop_fill": True,
    "approx_math": True,
}

_SPARE_BYTES = 2 << 10  # of shared memory, for barriers and alignment
# Of float32 results of products in one warpgroup. That is 128 and 192 registers of a thread.
_SUMS, _SUMS_WITH_SCORES = 64 * 256, 64 * 384
_LONG = 1024  # positions that a loop walks, from which a warpgroup for its copies pays
_SHORT = 4  # passes, for which a deep pipeline only takes shared memory from other programs


def first_values(launches: list[Launch], offered: frozenset[str], *, x64: bool) -> KnobChanges:
    """Return the knobs that a first port changes for one kernel's launches, with no prefix."""
    timed = (launch for launch in launches if any(map(is_benchmark, launch.hints)))
    if not (main := next(timed, None)):
        return {}
    products = _looped_products(main)
    if split_k.KNOB in offered and (shared_out := _shared_out(main, products, x64=x64)):
        return {name: value for name, value in shared_out.items() if name in offered}
    has_tiles = products and not is_by_lane(main, Schedule(), x64)
    chosen = _by_lane(main, products)
    for values in _by_tile(main, products) if has_tiles else ():
        own = {name: value for name, value in values.items() if name in offered}
        if all(tile_obstacles(launch) or _fits(launch, own) for launch in launches):
            if not _runs_alone(main, own):
                return own
            chosen["by_lane"] = True
            break
    return {name: value for name, value in chosen.items() if name in offered}


def _runs_alone(launch: Launch, own: KnobChanges) -> bool:
    """Whether many short programs would each take a core, so that nothing hides their waits."""
    config = _completed(launch, own)
    sizes = BenchSizes(launch, config)
    if "warpgroups" in own or sizes.programs < MANY_PROGRAMS or _walk(launch, sizes)[0] > _SHORT:
        return False
    kernel = lowered_by_tile(launch, GpuOptions.of(config, ""))
    return 2 * (smem_bytes(kernel, bench_symbols(launch, config)) + _SPARE_BYTES) > SMEM_BYTES


def _completed(launch: Launch, own: KnobChanges) -> KnobChanges:
    return next(iter(launch.configs), {}) | PLAIN | own


def _shared_out(launch: Launch, products: list[ir.Dot], *, x64: bool) -> KnobChanges:
    """Split a long sum of few programs. With one program on a core, its pipeline can be deep."""
    parts, chosen = split_k.split_reduction(launch), first_split(launch, products)
    if not (parts and chosen):
        return {}
    main = parts[0] if chosen.shares > 1 else launch
    values = chosen.tiles | {split_k.KNOB: chosen.shares}
    if products and not is_by_lane(main, Schedule(), x64):
        style = {"by_lane": False, "prefetch": 4}  # that is for the second launch
        by_tile = (CHEAP | values | style | {"num_stages": n} for n in (6, 4, 3, 2))
        values = next((each for each in by_tile if _fits(main, each)), values)
    return values if chosen.shares > 1 or "num_stages" in values else {}


def _looped_products(launch: Launch) -> list[ir.Dot]:
    """Return the products of the loop that has most, unless one is of more than 16 bits."""
    found = max((_products(loop) for _, loop in ir.loops(launch.kernel.body)), key=len, default=[])
    return found if all(dtypes.BITS[op.args[0].dtype] <= 16 for op in found) else []


def _by_tile(launch: Launch, products: list[ir.Dot]) -> Iterator[KnobChanges]:
    for config in tiles_for_tma(launch, products):
        for style in _styles(launch, config, products):
            yield CHEAP | {"by_lane": False, "store_columns": 64} | config | style


def _by_lane(launch: Launch, products: list[ir.Dot]) -> KnobChanges:
    """Few programs with a long loop of products get larger tiles, up to one warpgroup's worth."""
    if (values := first_lane_values(launch)) or not products:
        return values
    for config in source_tiles(launch, products):
        sizes = BenchSizes(launch, config)
        if _walk(launch, sizes)[0] > _SHORT and sizes.largest <= 64 * 64:
            return config
    return {}


def _products(loop: ir.Loop) -> list[ir.Dot]:
    return [op for op in loop.body.ops if isinstance(op, ir.Dot)]


def _styles(launch: Launch, config: KnobChanges, products: list[ir.Dot]) -> Iterator[KnobChanges]:
    sizes = BenchSizes(launch, config)
    sums = sum(sizes.of(op.result.shape) for op in products)
    room = _SUMS if len(products) == 1 else _SUMS_WITH_SCORES
    is_tall = all(sizes.of(op.result.shape[:1]) >= 128 for op in products)
    passes, positions = _walk(launch, sizes)
    is_even = passes < math.inf
    if is_tall and positions >= _LONG and sums <= 2 * room:
        style: KnobChanges = {"warpgroups": 3}
        if is_even:
            style["blocks_per_core"] = 1
        elif not _shortens(launch):  # the longest programs should start first
            style["grid_order"] = program_mapping.REVERSED
        # Each keeps one more tile of scores in flight. Four products leave no registers for that.
        style |= {"overlap_products": len(products) == 2, "async_products": len(products) == 3}
        style["take_turns"] = len(products) == 2  # for the loops that cannot overlap
        longer = (*_coarsenings(launch, sizes, len(products)), 1)
        for factor in longer:
            for stages in (4, 3, 2) if len(products) == 1 else (2,):
                yield style | {"coarsening": factor, "num_stages": stages}
    if sums <= room:
        for stages in (3, 2) if passes > _SHORT else (2,):
            yield {"num_stages": stages}


def _shortens(launch: Launch) -> bool:
    """Whether a loop makes fewer passes the higher a program's id is."""
    indexing = Indexing(launch, launch.kernel.body)
    for _, loop in ir.loops(launch.kernel.body):
        passes = indexing.polys[loop.high] - indexing.polys[loop.low]
        divided = (indexing.atoms[a] for a in passes.atoms if indexing.atoms[a].op == "idiv")
        span = next((atom.operands[0] for atom in divided), passes)
        signs = {n > 0 for term, n in span.terms if any(indexing.atoms[a].from_grid for a in term)}
        if signs == {False}:
            return True
    return False


def _walk(launch: Launch, sizes: BenchSizes) -> tuple[float, float]:
    """Return the passes and positions of the longest loop. Those known only at run time are inf."""
    lengths = []
    for _, loop in ir.loops(launch.kernel.body):
        if products := _products(loop):
            count = sizes.passes(loop)
            lengths.append((count, count * sizes.of(products[-1].args[0].shape[-1:])))
    return max(lengths)


def _coarsenings(launch: Launch, sizes: BenchSizes, products: int) -> Iterator[int]:
    """Yield the factor that brings a loop's tile to 64 in a matmul, or to 128 in attention."""
    steps = [sizes.of((step,)) for step in coarsened_steps(launch)]
    factor = min({1: 64, 2: 128}.get(products, 0) // max(steps, default=1024), 4)
    if factor > 1 and coarsen_loops(launch, factor) is not launch:
        yield factor


def _fits(launch: Launch, own: KnobChanges) -> bool:
    """Whether every traced call can run so, and TMA can load the benchmark's matrices."""
    values = {launch.prefix + name: value for name, value in _completed(launch, own).items()}
    try:
        kernel = lowered_by_tile(launch, GpuOptions.of(values, launch.prefix))
        check_requirements(kernel, values)
    except RefusedError:
        return False
    gathers = (op for _, loop in ir.loops(kernel.body) for op in ir.find(loop, TileGather))
    if any(op.layout == "matrix" for op in gathers):  # nothing would load it ahead
        return False
    symbols = functools.partial(kernel.indexing.bindings.symbols, tuned=values)
    needed = max(smem_bytes(kernel, symbols(case) or {}) for case in launch.hints)
    timed = (symbols(case) or {} for case in launch.hints if is_benchmark(case))
    is_slow = any(loads_by_threads(kernel, sizes) for sizes in timed)
    return needed + _SPARE_BYTES <= SMEM_BYTES and not is_slow
