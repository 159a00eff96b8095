"""Walks a jaxpr. It knows calls and control flow; everything else is a rule that it is given."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from max_evol.compat.jax_core import primitive_name
from max_evol.failure import Kind
from max_evol.tools.verify.simulator.plan import JaxprPlan, PlannedStep, PrimitiveRule, planned


class HazardError(Exception):
    """What goes wrong on the hardware. With kind "unchecked", a limit of the simulator."""

    def __init__(self, kind: Kind, message: str, eqn: Any = None) -> None:
        super().__init__(message)
        self.kind = kind
        self.eqn = eqn


@dataclass
class SimulatedCall:
    """One simulated call."""

    turn: int  # varies the poison
    deadline: float
    computed: list[bool] = field(default_factory=list)  # per launch: did it do more than copy?
    reached: set[Any] = field(default_factory=set)  # the jaxprs that have been entered
    copies: int = 0  # between global and shared memory


class JaxprEvaluator:
    """Runs jaxprs on NumPy arrays, by a rule for each primitive."""

    def __init__(
        self,
        rules: Mapping[str, PrimitiveRule],
        run: SimulatedCall,
        otherwise: PrimitiveRule | None = None,
    ) -> None:
        control = {"cond": self._cond, "scan": self._scan, "while": self._while}
        self._rules = {**control, **rules}
        self._otherwise = otherwise or _unknown
        self._deadline, self._reached = run.deadline, run.reached
        self._plans: dict[Any, JaxprPlan] = {}

    def run(self, jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        """Return a jaxpr's results.

        `args` may begin with its constants, if it does not hold them.
        """
        if time.monotonic() > self._deadline:
            raise HazardError("timeout", "the kernel did not finish in the simulator")
        plan = self._plans.get(jaxpr) or self._plan(jaxpr)
        values = plan.values.copy()
        values[plan.inputs - len(args) : plan.inputs] = args
        _execute(plan.steps, values)
        return [values[result] for result in plan.results]

    def _plan(self, jaxpr: Any) -> JaxprPlan:
        self._reached.add(jaxpr)
        self._plans[jaxpr] = planned(jaxpr, self._rule_for, _execute)
        return self._plans[jaxpr]

    def _rule_for(self, eqn: Any) -> PrimitiveRule:
        return self._rules.get(primitive_name(eqn), self._otherwise)

    def _cond(self, eqn: Any, index: np.ndarray, *args: Any) -> list[Any]:
        return self.run(eqn.params["branches"][int(index)], args)

    def _while(self, eqn: Any, *args: Any) -> list[Any]:
        first = eqn.params["cond_nconsts"]
        second = first + eqn.params["body_nconsts"]
        carry = list(args[second:])
        while self.run(eqn.params["cond_jaxpr"], [*args[:first], *carry])[0]:
            carry = self.run(eqn.params["body_jaxpr"], [*args[first:second], *carry])
        return carry

    def _scan(self, eqn: Any, *args: Any) -> list[Any]:
        fixed, carried, _ = (len(group) for group in eqn.params["ft_in"].unpack())
        carry, scanned = list(args[fixed : fixed + carried]), args[fixed + carried :]
        stacked = [np.empty(out.aval.shape, out.aval.dtype) for out in eqn.outvars[carried:]]
        order: Callable[[range], Any] = reversed if eqn.params["reverse"] else iter
        for step in order(range(eqn.params["length"])):
            sliced = [array[step, ...] for array in scanned]
            results = self.run(eqn.params["jaxpr"], [*args[:fixed], *carry, *sliced])
            carry = results[:carried]
            for array, result in zip(stacked, results[carried:], strict=True):
                array[step] = result
        return [*carry, *stacked]


def _execute(steps: Sequence[PlannedStep], values: list[Any]) -> None:
    eqn: Any = None
    try:
        for eqn, function, operands, result, dtype in steps:  # noqa: B007
            value = function(*operands(values))
            if type(dtype) is list:
                value = [_rounded(*pair) for pair in zip(value or (), dtype, strict=True)]
            elif type(value) is not np.ndarray or value.dtype is not dtype:
                value = _rounded(value, dtype)
            values[result] = value
    except HazardError as hazard:
        hazard.eqn = hazard.eqn or eqn
        raise
    except (InterruptedError, MemoryError):
        raise
    except Exception as error:
        message = f"the simulator failed on `{eqn.primitive.name}`: {error!r}"
        raise HazardError("unchecked", message[:500], eqn) from error


def _rounded(value: Any, dtype: np.dtype | None) -> Any:
    return value if dtype is None else np.asarray(value).astype(dtype, copy=False)


def _unknown(eqn: Any, *_: Any) -> Any:
    raise HazardError("unchecked", f"the simulator does not know `{eqn.primitive.name}`")
