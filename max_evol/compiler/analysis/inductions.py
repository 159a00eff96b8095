"""Finds the amounts by which a loop moves a carry in each pass."""

from collections.abc import Container, Mapping

from max_evol.compiler import ir
from max_evol.compiler.ir import Op, Value

type Steps = list[tuple[ir.ElementwiseFn, Value]]


def induction_steps(
    value: Value, carry: Value, defs: Mapping[Value, Op], varying: Container[Value]
) -> Steps | None:
    """Return what is added to the carry and taken from it to give `value`, if that is all."""
    steps: Steps = []
    while value != carry:
        op = defs.get(value)
        if op is None or op.fn not in ("add", "sub"):
            return None
        value, step = op.args[::-1] if op.fn == "add" and op.args[1] in varying else op.args
        if step in varying:
            return None
        steps.append((op.fn, step))
    return steps
