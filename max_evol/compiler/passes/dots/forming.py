"""Runs the rewrites that form dots, and offers them as knobs."""

import functools
from collections.abc import Mapping
from dataclasses import replace

from max_evol.compiler import ir
from max_evol.compiler.analysis.bindings import Bindings
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Launch, Program, launches
from max_evol.compiler.ir.static import Expr, Number
from max_evol.compiler.passes.dots.broadcast_sums import contract_broadcasts
from max_evol.compiler.passes.dots.loop_nests import collapse_nests
from max_evol.compiler.passes.dots.loop_sums import DEPTH, chosen_loops, chunk_loops, most_passes
from max_evol.compiler.passes.dots.operands import SMALLEST, narrow_operands
from max_evol.compiler.passes.state import KernelRewrite
from max_evol.compiler.schedule import Knob

KNOB = "form_dots"
_DEPTHS = (16, 32, 64, 128)


@functools.lru_cache(maxsize=256)
def form_dots(launch: Launch) -> Launch:
    """Return the launch with a `dot` for each sum of products that is one, or else `launch`.

    The terms are added in another order, but none is rounded more than in the source.
    """
    products = (op.result for op in ir.walk(launch.kernel.body) if op.fn == "mul")
    if not any(len(value.shape) > 1 and value.dtype == "float32" for value in products):
        return launch
    kernel = KernelRewrite(launch)
    loops = chosen_loops(kernel)
    passes = max((most_passes(kernel, each.loop) for each in loops), default=0)
    dots = [*chunk_loops(kernel, loops), *contract_broadcasts(kernel)]
    if not dots:
        return launch
    narrow_operands(kernel, dots)
    formed = kernel.finish()
    if not loops:
        return formed
    deepest = 32 if any(op.args[0].dtype == "float32" for op in dots) else 64
    depth = next(n for n in _DEPTHS if n >= min(passes, deepest))
    # The analyses take each tuned value from the source's configs.
    configs = tuple(config | {DEPTH: depth} for config in formed.configs or ({},))
    return collapse_nests(replace(formed, configs=configs))


def as_scheduled(launch: Launch, values: Mapping[str, Number]) -> Launch:
    """Return the launch with its dots formed, if these values of the knobs ask for that."""
    return form_dots(launch) if values.get(launch.prefix + KNOB) else launch


def dot_knobs(launch: Launch) -> list[Knob]:
    if (formed := form_dots(launch)) is launch:
        return []
    knobs = [Knob(launch.prefix + KNOB, "option", False, (False, True), "layout", True)]
    if formed.configs != launch.configs:
        knobs.append(Knob(launch.prefix + DEPTH, "tile", formed.configs[0][DEPTH], _DEPTHS))
    return knobs


def shortest_dots(program: Program) -> dict[str, Number]:
    """Return the values under which the checks' small inputs take several formed dots.

    Their sizes are chosen for the source's loop, and may all fit one chunk.
    """
    return {launch.prefix + DEPTH: _DEPTHS[0] for launch in launches(program)}


def clearly_gains(launch: Launch) -> bool:
    """Whether a dot gets the tensor cores, and no copy of its loop is left to load pass by pass."""
    formed = form_dots(launch)
    is_narrow = any(op.args[0].dtype != "float32" for op in _formed(formed))
    return is_narrow and _loading_loops(formed) <= _loading_loops(launch)


def has_whole_tiles(launch: Launch) -> bool:
    """Whether no side of a formed dot is shorter than the tensor cores take, at any size."""
    bindings = Bindings(launch)

    def is_whole(length: Expr) -> bool:
        is_fixed = all(name.startswith("config.") for name in static.symbols(length))
        return is_fixed and min(bindings.values_of(length), default=0) >= SMALLEST

    operands = (arg for op in _formed(launch) for arg in op.args)
    return all(is_whole(bindings.resolve(n)) for arg in operands for n in arg.shape)


def _loading_loops(launch: Launch) -> int:
    """Count the innermost loops that load."""
    loops = (loop.body for loop in ir.find(launch.kernel.body, ir.Loop))
    return sum(bool(ir.find(body, ir.Load)) and not ir.find(body, ir.Loop) for body in loops)


def _formed(launch: Launch) -> list[ir.Dot]:
    return [op for op in ir.find(launch.kernel.body, ir.Dot) if op.formed]
