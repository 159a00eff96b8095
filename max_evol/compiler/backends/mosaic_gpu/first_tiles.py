"""Ranks the tile sizes of a loop of products, for a first port, from the benchmark's sizes."""

import math
from collections.abc import Iterator

from max_evol.compiler import ir
from max_evol.compiler.analysis.autotune_space import source_knobs, takes, traced_configs
from max_evol.compiler.backends.mosaic_gpu import ops
from max_evol.compiler.backends.mosaic_gpu.lanes.defaults import BenchSizes
from max_evol.compiler.backends.mosaic_gpu.launch import lowered_by_tile
from max_evol.compiler.backends.mosaic_gpu.state import GpuOptions
from max_evol.compiler.ir.program import Launch
from max_evol.compiler.ir.static import Number

type TileSizes = dict[str, Number]

CORES = 128  # about those of a large card
_LARGEST = 128 * 256  # sums that two warpgroups can hold
# What an operand's element costs, beside one that TMA brings.
_BY_ROWS, _COMPUTED = 3, 6


def source_tiles(launch: Launch, products: list[ir.Dot]) -> list[TileSizes]:
    """Return the source's tile sizes, the most promising first."""
    tiles = {knob.name.removeprefix(launch.prefix) for knob in source_knobs(launch)}
    whole = traced_configs(launch) or [{}]
    configs = [{name: value for name, value in each.items() if name in tiles} for each in whole]
    return sorted(configs, key=lambda config: _waste(launch, config, products))


def tiles_for_tma(launch: Launch, products: list[ir.Dot]) -> list[TileSizes]:
    """Return those, and before them a matmul's best that is twice as large along one side."""
    own = source_tiles(launch, products)
    if len(products) > 1 or not (costs := _operand_costs(launch)):
        return own

    def cost(config: TileSizes) -> float:
        sizes = BenchSizes(launch, config)
        rows, columns = (sizes.of((size,)) for size in products[0].result.shape)
        busy = sizes.programs / (CORES * math.ceil(sizes.programs / CORES))
        is_sound = (
            min(rows, columns) >= 128 and rows * columns <= _LARGEST and sizes.programs >= 2 * CORES
        )
        return (costs[0] / columns + costs[1] / rows) / busy**2 if is_sound else math.inf

    if not all(BenchSizes(launch, config).programs for config in own):
        return own
    best = min(
        [*own, *(each for config in own for each in doubled_tiles(launch, config))], key=cost
    )
    return own if cost(best) == math.inf else [best, *own]


def _waste(launch: Launch, config: TileSizes, products: list[ir.Dot]) -> tuple[float, float]:
    """Rank a config: large tiles load least for their work, as long as every core has one."""
    sizes = BenchSizes(launch, config)
    idle = max(math.log2(CORES / max(sizes.programs, 1)), 0)
    area = sum(sizes.of(op.result.shape) for op in products)
    return 2 * idle - math.log2(area or 1), -sum(sizes.of(op.args[0].shape) for op in products)


def doubled_tiles(launch: Launch, config: TileSizes) -> Iterator[TileSizes]:
    """Yield it with each size doubled in turn, where the knob allows that."""
    for knob in source_knobs(launch):
        name = knob.name.removeprefix(launch.prefix)
        doubled = config | {name: 2 * config[name]}
        if knob.kind == "tile" and doubled[name] in knob.choices and takes(launch, doubled):
            yield doubled


def _operand_costs(launch: Launch) -> tuple[int, ...]:
    """Return the cost of each operand of a kernel's only product, if that adds to its sums."""
    body = lowered_by_tile(launch, GpuOptions()).body
    product, *others = (op for op in ir.walk(body) if isinstance(op, ops.WgmmaDot | ops.Wgmma))
    defs = ir.defining_ops(body)
    if others or len(product.args) != 3:
        return ()
    copies = {op.buffer: _BY_ROWS if op.rows else 1 for op in ir.find(body, ops.CopyIn)}
    operands = product.args[1:] if isinstance(product, ops.Wgmma) else product.args[:2]
    views = (defs.get(operand) for operand in operands)
    return tuple(
        copies.get(op.buffer, _COMPUTED) if isinstance(op, ops.Window) else _BY_ROWS for op in views
    )
