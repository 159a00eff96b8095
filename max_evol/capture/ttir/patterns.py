"""Recognises operands for which Triton's lowering picks an instruction with other results."""

import math
from collections.abc import Mapping
from typing import Protocol

from max_evol.capture.ttir import formats
from max_evol.capture.ttir.parse import Region, TtirOp, walk
from max_evol.capture.ttir.state import EvaluationContext

type Definitions = dict[int, TtirOp]  # the operation that makes each value

_COMMUTATIVE = ("arith.addf", "arith.mulf", "arith.maxnumf", "arith.minnumf")
_CHOICES = (
    *("arith.select", "arith.max", "arith.min", "arith.extf", "arith.truncf"),
    *("tt.splat", "tt.broadcast"),
)


class _HasFunctions(Protocol):
    @property
    def functions(self) -> Mapping[str, Region]: ...


class KernelContext(EvaluationContext, Protocol):
    """A context that also shows the kernel that is running."""

    @property
    def kernel(self) -> _HasFunctions: ...


def is_symmetric_clamp(context: KernelContext, op: TtirOp) -> bool:
    """Say whether a clamp becomes Hopper's `min.xorsign.abs`.

    It does if it clamps a tile, and either its bounds are constants of opposite sign or the lower
    is `0 - upper`. Triton computes on a repeated value before repeating it, which hides both the
    tile and the subtraction.
    """
    made = _definitions(context)
    x, low, high = op.operands
    if not op.types[0].shape or low not in made:
        return False
    if (limit := _constant(made, high)) is not None:
        return _constant(made, low) == -limit and not _repeated(made, x, ("tt.splat",))
    if made[low].name != "arith.subf" or _repeated(made, high, ("tt.splat", "tt.broadcast")):
        return False
    zero, negated = made[low].operands
    return _constant(made, zero) == 0 and _same(made, negated, high)


def divides_by_power_of_two(context: KernelContext, op: TtirOp) -> bool:
    """Say whether a float's divisor is a constant 1, 2, 4 and so on, which LLVM treats apart."""
    divisor = _constant(_definitions(context), op.operands[1])
    return divisor is not None and abs(divisor) >= 1 and math.frexp(abs(divisor))[0] == 0.5


def chosen_constants(context: KernelContext, op: TtirOp) -> list[float]:
    """Return the constants that an operation's operand may be, by way of `where` or a limit."""
    made, pending, seen = _definitions(context), [op.operands[0]], set[int]()
    while pending:
        if (value := pending.pop()) in made and value not in seen:
            seen.add(value)
            if made[value].name.startswith(_CHOICES):
                pending += made[value].operands[made[value].name == "arith.select" :]
    return [constant for value in seen if (constant := _constant(made, value)) is not None]


def _definitions(context: KernelContext) -> Definitions:
    ops = (op for region in context.kernel.functions.values() for op in walk(region))
    return {result: op for op in ops for result in op.results}


def _constant(made: Definitions, value: int) -> float | None:
    op = made.get(value)
    if op is None or op.name != "arith.constant":
        return None
    return float(formats.literal(op.attributes["value"], op.types[0].element))


def _same(made: Definitions, a: int, b: int) -> bool:
    """Say whether two values are one after common subexpressions are merged."""
    if a == b or a not in made or b not in made:
        return a == b
    x, y = made[a], made[b]
    if (x.name, x.attributes, x.types) != (y.name, y.attributes, y.types) or x.regions:
        return False
    orders = [y.operands, y.operands[::-1]] if x.name in _COMMUTATIVE else [y.operands]
    return x.results.index(a) == y.results.index(b) and any(
        all(_same(made, *pair) for pair in zip(x.operands, order, strict=True)) for order in orders
    )


def _repeated(made: Definitions, value: int, ways: tuple[str, ...]) -> bool:
    """Say whether a tile is computed elementwise from constants and values repeated in `ways`."""
    op = made.get(value)
    if op is None or not op.name.startswith(("arith.", "math.")):
        return op is not None and op.name in ways
    return all(_repeated(made, operand, ways) for operand in op.operands)
