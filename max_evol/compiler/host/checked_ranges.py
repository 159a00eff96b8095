"""Reads the range of an integer tensor from the launcher's own checks of its values.

    assert (target * (target != ignore)).max() < V          each element is `ignore`,
    assert (target * (target != ignore)).min() >= 0    ->   or in `range(V)`

The port leaves such checks out. It owes nothing to a call that the source refuses, so a proof may
still lean on them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from max_evol.compiler.host.statements import TraceStatement
from max_evol.compiler.ir import static
from max_evol.compiler.ir.host import ArrayCast, Assign, HostExpr, LibraryCall, Operator, Var
from max_evol.compiler.ir.program import CheckedRange
from max_evol.compiler.ir.static import Call, Expr, Sym

_NEGATED = {"<": ">=", "<=": ">", ">": "<=", ">=": "<", "==": "!=", "!=": "=="}


@dataclass(frozen=True)
class _Derived:
    """What a variable holds, in terms of the tensor: `reduction(elements) comparison number`."""

    unless: Expr | None = None  # the elements that equal this have been set to 0
    reduction: Literal["", "jnp.max", "jnp.min", "jnp.all", "jnp.any"] = ""
    comparison: str = ""
    number: Expr = 0


def checked_range(
    steps: Sequence[TraceStatement], passed: Sequence[tuple[Assign, bool]], buffer: str
) -> CheckedRange | None:
    """Return what is known of a variable after these steps. `passed` has each check's outcome."""
    known, tests = {buffer: _Derived()}, list[_Derived]()
    for step in steps:
        derived = _derived(step.value, known) if isinstance(step, Assign) else None
        if buffer in step.definitions():
            known, tests = {buffer: _Derived()}, []
            continue
        for name in step.definitions():
            known.pop(name, None)
        if derived and isinstance(step, Assign) and isinstance(step.target, Var):
            known[step.target.name] = derived
            outcomes = (outcome for check, outcome in passed if check is step)
            tests += filter(None, (_of_each(derived, outcome) for outcome in outcomes))
    lows = [test for test in tests if (test.comparison, test.number) in ((">=", 0), (">", -1))]
    for high in (test for test in tests if test.comparison in ("<", "<=")):
        for low in lows:
            if len(exceptions := {high.unless, low.unless} - {None}) < 2:
                below = static.call("add", high.number, int(high.comparison == "<="))
                return CheckedRange(below, next(iter(exceptions), None))
    return None


def _of_each(test: _Derived, outcome: bool) -> _Derived | None:
    """Return the comparison that every element meets, given a test's outcome."""
    comparison = test.comparison if outcome else _NEGATED.get(test.comparison, "")
    extreme = {"<": "jnp.max", ">": "jnp.min"}.get(comparison[:1])
    holds = test.reduction in (extreme, "jnp.all" if outcome else "jnp.any")
    return replace(test, comparison=comparison) if holds else None


def _derived(value: HostExpr, known: dict[str, _Derived]) -> _Derived | None:
    match value:
        case Var(name):
            return known.get(name)
        case Operator(symbol, (array, int() | Sym() | Call() as number)) if symbol in _NEGATED:
            found = _derived(array, known)
            if found and not found.comparison:
                return replace(found, comparison=symbol, number=number)
        case LibraryCall("jnp.max" | "jnp.min" | "jnp.all" | "jnp.any" as name, (array,)):
            found = _derived(array, known)
            takes_tests = name in ("jnp.all", "jnp.any")
            if found and not found.reduction and bool(found.comparison) == takes_tests:
                return replace(found, reduction=name)
        case Operator("*", (array, ArrayCast(mask)) | (ArrayCast(mask), array)) | LibraryCall(
            "jnp.where", (mask, array, 0)
        ):
            return _masked(_derived(array, known), _derived(mask, known), "!=")
        case LibraryCall("jnp.where", (mask, 0, array)):
            return _masked(_derived(array, known), _derived(mask, known), "==")
    return None


def _masked(array: _Derived | None, mask: _Derived | None, comparison: str) -> _Derived | None:
    if array == _Derived() and mask and mask == _Derived(None, "", comparison, mask.number):
        return _Derived(unless=mask.number)
    return None
