"""Turns a jaxpr into a flat list of steps, since a kernel is run once for each program.

Calls are inlined, each rule is specialised for its equation, and what depends on constants alone
is computed once.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Literal

from max_evol.compat.jax_core import is_ref, is_tracer

type PrimitiveRule = Callable[..., Any]  # (equation, *operands) -> result

# Primitives that only wrap another jaxpr, and the parameter that holds it.
CALLS = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "checkpoint": "jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "custom_vmap_call": "call",
}


@dataclass(frozen=True)
class StagedRule:
    """A rule that reads its equation once, and returns the function of the operands."""

    function_for: Callable[[Any], Callable[..., Any]]
    # Whether the result depends on the operands alone, and nothing else happens.
    is_pure: Callable[[Any], bool] = lambda _: True

    def __call__(self, eqn: Any, *operands: Any) -> Any:
        return self.function_for(eqn)(*operands)


def pure(rule: PrimitiveRule) -> StagedRule:
    """Mark a rule that only computes."""
    if isinstance(rule, StagedRule):
        return rule
    return StagedRule(lambda eqn: functools.partial(rule, eqn))


class PlannedStep(NamedTuple):
    """One equation. Its operands and results are places in a list of values."""

    eqn: Any
    function: Callable[..., Any]
    operands: Callable[[list[Any]], Sequence[Any]]
    result: int | slice
    dtype: Any  # that the result is rounded to, or a list of them. None leaves it as it is


@dataclass
class JaxprPlan:
    """The steps of one jaxpr. `values` has its inputs first, and None where nothing is known."""

    inputs: int
    values: list[Any]
    steps: list[PlannedStep] = field(default_factory=list)
    results: list[int] = field(default_factory=list)


def planned(
    jaxpr: Any,
    rule_for: Callable[[Any], PrimitiveRule],
    execute: Callable[[Sequence[PlannedStep], list[Any]], None],
) -> JaxprPlan:
    """Return a jaxpr's plan. `execute` runs steps on a list of values."""
    count = len(jaxpr.all_invars)
    plan, constant = JaxprPlan(count, [None] * count), set[int]()

    def place(value: Any) -> int:
        constant.add(len(plan.values))
        plan.values.append(value)
        return len(plan.values) - 1

    def add(inner: Any, given: Sequence[int]) -> list[int]:
        places = dict(zip(reversed(inner.all_invars), reversed(given), strict=False))
        for variable, value in zip(inner.all_invars, inner.consts, strict=False):
            if variable not in places:
                places[variable] = place(_constant(variable, value))

        def of(atom: Any) -> int:
            is_literal = isinstance(atom, Literal)
            return (
                place(np.asarray(atom.val).astype(atom.aval.dtype)) if is_literal else places[atom]
            )

        for eqn in inner.eqns:
            operands = [*map(of, eqn.invars)]
            body = CALLS.get(eqn.primitive.name)
            results = add(eqn.params[body], operands) if body else add_step(eqn, operands)
            places.update(zip(eqn.outvars, results, strict=True))
        return [*map(of, inner.outvars)]

    def add_step(eqn: Any, operands: list[int]) -> Sequence[int]:
        rule, first = rule_for(eqn), len(plan.values)
        plan.values += [None] * len(eqn.outvars)
        staged = rule if isinstance(rule, StagedRule) else None
        function = staged.function_for(eqn) if staged else functools.partial(rule, eqn)
        dtypes = [*map(_dtype, eqn.outvars)]
        if eqn.primitive.multiple_results:
            step = PlannedStep(
                eqn, function, _getter(operands), slice(first, len(plan.values)), dtypes
            )
        else:
            step = PlannedStep(eqn, function, _getter(operands), first, dtypes[0])
        if staged and constant.issuperset(operands) and staged.is_pure(eqn):
            execute([step], plan.values)
            constant.update(range(first, len(plan.values)))
        else:
            plan.steps.append(step)
        return range(first, len(plan.values))

    for at, (variable, value) in enumerate(zip(jaxpr.all_invars, jaxpr.consts, strict=False)):
        plan.values[at] = _constant(variable, value)
    plan.results = add(jaxpr, range(count))
    return plan


def _constant(variable: Any, value: Any) -> Any:
    if is_tracer(value):  # left over from tracing: the caller passes these
        return None
    return value if _dtype(variable) is None else np.asarray(value)


def _getter(places: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(places) > 1:
        return operator.itemgetter(*places)
    return operator.itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def _dtype(variable: Any) -> np.dtype | None:
    """Return a variable's dtype, or None for what is no plain array: a ref, or a random key."""
    dtype = getattr(variable.aval, "dtype", None)
    return dtype if isinstance(dtype, np.dtype) and not is_ref(variable) else None
