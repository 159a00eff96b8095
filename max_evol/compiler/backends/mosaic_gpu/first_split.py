"""Chooses the tiles and the shares of a long sum with few programs, for a first port."""

import math
from dataclasses import dataclass

from max_evol.compiler import ir
from max_evol.compiler.analysis.autotune_space import traced_configs
from max_evol.compiler.backends.mosaic_gpu import split_k
from max_evol.compiler.backends.mosaic_gpu.first_tiles import (
    CORES,
    TileSizes,
    doubled_tiles,
    source_tiles,
)
from max_evol.compiler.backends.mosaic_gpu.lanes.defaults import BenchSizes, is_benchmark
from max_evol.compiler.ir import dtypes
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Expr

_SHARE = 8  # passes, at least, for each program of a sum that is split
# Costs, as the bytes that one core could stream meanwhile. They fit matmuls timed on an H200.
_SECOND_LAUNCH, _PARTIAL_SUM = 256 << 10, 8


@dataclass(frozen=True)
class SharedSum:
    tiles: TileSizes
    shares: int  # 1 leaves it whole


def may_split(launch: Launch) -> bool:
    """Whether it is a sum that some config of the source leaves to too few programs."""
    if not (any(map(is_benchmark, launch.hints)) and ir.find(launch.kernel.body, ir.Loop)):
        return False
    fewest = min(BenchSizes(launch, config).programs for config in traced_configs(launch) or [{}])
    return fewest < CORES and bool(split_k.split_reduction(launch))


def first_split(launch: Launch, products: list[ir.Dot]) -> SharedSum | None:
    """Return the way to give every core work, or None where the usual first schedule does that."""
    body = launch.kernel.body
    bound = ir.constant_of(ir.find(body, ir.Loop)[0].high, ir.defining_ops(body))
    own = source_tiles(launch, products)
    longer = [each for tiles in own if len(products) == 1 for each in doubled_tiles(launch, tiles)]
    options = [(tiles, BenchSizes(launch, tiles)) for tiles in (*own, *longer)]
    if bound is None or not all(sizes.programs for _, sizes in options):
        return None
    if not products:
        tiles, sizes = min(options, key=lambda option: option[1].programs)
        shares = _shares(4 * CORES, sizes, sizes.of((bound,)))
        # The second launch would take what two shares gain.
        return SharedSum(tiles, shares) if shares >= 4 and sizes.programs <= CORES // 2 else None
    ways = [
        (tiles, sizes, shares)
        for tiles, sizes in options
        for shares in (1, _shares(CORES, sizes, sizes.of((bound,))))
    ]
    tiles, sizes, shares = min(ways, key=lambda way: _cost(products, bound, way[1], way[2]))
    is_thin = sizes.of(products[0].result.shape[:1]) < 128 and sizes.of((bound,)) >= 2 * _SHARE
    return SharedSum(tiles, shares) if shares > 1 or (is_thin and sizes.programs <= CORES) else None


def _shares(wanted_programs: int, sizes: BenchSizes, passes: int) -> int:
    most = max(min(wanted_programs // int(sizes.programs), passes // _SHARE, 256), 1)
    return 1 << most.bit_length() - 1


def _cost(products: list[ir.Dot], passes: Expr, sizes: BenchSizes, shares: int) -> float:
    """Return what the busiest core moves. One program adds up all the shares of a tile."""
    operands = (operand for op in products for operand in op.args[:2])
    loaded = sum(sizes.of(each.shape) * dtypes.size(each.dtype) for each in operands)
    streamed = loaded * sizes.of((passes,)) / shares * math.ceil(sizes.programs / CORES)
    added = _SECOND_LAUNCH + _PARTIAL_SUM * shares * sizes.of(products[-1].result.shape)
    return streamed + added * (shares > 1)
