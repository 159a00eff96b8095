"""The planner chooses a target, who writes the port, and the schedules to start from."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, Protocol

from max_evol.agents.records import Briefing, Plan
from max_evol.compiler import build
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Knob, Schedule, TargetName
from max_evol.compiler.targets import AUTO, targets, targets_to_try
from max_evol.failure import Failure, FailureError
from max_evol.tools.verify.cards import CARDS

type RuledOut = Mapping[TargetName, Failure]


class Planner(Protocol):
    """The agent that makes the plan."""

    def plan(self, briefing: Briefing, asked: str, ruled_out: RuledOut) -> Plan:
        """Plan for the first open target of `asked`. Raise FailureError when none is left."""


@dataclasses.dataclass(frozen=True)
class RulePlanner:
    """Takes the targets in order, and starts from the compiler's default schedule."""

    # When a model writes the port. Short of "always", the compiler gets every target first.
    model_writes: Literal["never", "if_refused", "always"] = "never"
    chip: str | None = None  # as `--chip` names it

    def plan(self, briefing: Briefing, asked: str, ruled_out: RuledOut) -> Plan:
        reasons: dict[TargetName, Failure] = {}
        plans = []
        open_plans = self._plans(briefing, asked, ruled_out, reasons)
        for plan in open_plans:
            plans.append(plan)
            if plan.by_compiler and has_fallback(asked, plan.target):
                return _announced(_least_lacking(plan, open_plans, briefing, reasons), reasons)
            if plan.by_compiler or self.model_writes == "always":
                return _announced(plan, reasons)
        if not plans:
            raise FailureError(list(reasons.values())[-1])
        return _announced(plans[0], reasons)

    def alternatives(self, briefing: Briefing, asked: str, out: RuledOut) -> dict[TargetName, Plan]:
        """Return a plan for each open target, for a model to choose among."""
        reasons: dict[TargetName, Failure] = {}
        plans = list(self._plans(briefing, asked, out, reasons))
        return {plans[0].target: _announced(plans[0], reasons)} | {
            plan.target: _announced(plan, {}) for plan in plans[1:]
        }

    def _plans(
        self,
        briefing: Briefing,
        asked: str,
        ruled_out: RuledOut,
        reasons: dict[TargetName, Failure],
    ) -> Iterator[Plan]:
        """Yield a plan for each open target. `reasons` receives why others are passed over."""
        if self.model_writes == "never" and isinstance(briefing.analysis, Failure):
            raise FailureError(briefing.analysis)
        card = briefing.capture.device if asked == AUTO and self.chip not in CARDS else "cpu"
        for target in targets_to_try(asked):
            if reason := ruled_out.get(target) or _obstacle(target, card):
                reasons[target] = reason
                continue
            try:
                yield self._with_the_compiler(briefing, target)
            except FailureError as error:
                reasons[target] = error.failure
                if self.model_writes != "never":
                    yield Plan(target=target, by_compiler=False, refusal=error.failure)

    def _with_the_compiler(self, briefing: Briefing, target: TargetName) -> Plan:
        program = briefing.program
        plain = build.default_schedule(program, target)
        default, literal = starting_schedules(plain, target, self.chip)
        first = build.first_schedule(program, target) if default == plain else plain
        if self.model_writes != "never":  # otherwise the translator finds out, at no extra cost
            try:
                build.emit(program, default, target)
            except FailureError:
                build.emit(program, literal, target)
        return Plan(
            target=target,
            schedules=(default, literal),
            for_speed={k: v for k, v in first.values.items() if plain.values.get(k) != v},
            by_compiler=self.model_writes != "always",
        )


def starting_schedules(
    default: Schedule, target: TargetName, chip: str | None
) -> tuple[Schedule, Schedule]:
    """Return the default schedule for a card, and the one that follows the source to the letter."""
    if chip in CARDS and targets()[target].unmet_need(CARDS[chip].kind):
        default = dataclasses.replace(default, addressing="flat")  # any card takes this
    return default, dataclasses.replace(default, addressing="flat", wide_integers=True)


def has_fallback(asked: str, target: TargetName) -> bool:
    """Whether another target would be tried after this one."""
    return target != targets_to_try(asked)[-1]


def with_values(plan: Plan, values: Mapping[str, Number], knobs: Sequence[Knob]) -> Plan:
    """Set values in a plan's schedules. Raise ValueError for one that no knob offers."""
    choices = {knob.name: (*knob.choices, knob.default) for knob in knobs}
    exact: dict[str, Number] = {}
    for name, value in values.items():
        if name not in choices:
            raise ValueError(f"{name} cannot be set; there are {', '.join(choices) or 'no values'}")
        if value not in choices[name]:
            listed = ", ".join(map(str, sorted(set(choices[name]))))
            raise ValueError(f"{name} cannot be {value}; it can be {listed}")
        exact[name] = choices[name][choices[name].index(value)]  # 64.0 is no tile size, but 64 is
    # The values for speed set knobs that only tiles have, and those would win over `by_lane`.
    by_lane = any(name.endswith("by_lane") and value for name, value in exact.items())
    for_speed = {} if by_lane else {k: v for k, v in plan.for_speed.items() if k not in exact}
    schedules = (dataclasses.replace(each, values=each.values | exact) for each in plan.schedules)
    return plan.model_copy(update={"schedules": tuple(schedules), "for_speed": for_speed})


def _least_lacking(
    first: Plan, later: Iterator[Plan], briefing: Briefing, reasons: dict[TargetName, Failure]
) -> Plan:
    """Return the first plan, unless a later one keeps gradients that it loses, or is not slow."""
    try:
        own = _drawbacks(first, briefing)
    except FailureError:
        return first  # the translator reports the refusal
    for plan in (each for each in later if each.by_compiler) if any(own) else ():
        with contextlib.suppress(FailureError):
            build.emit(briefing.program, plan.starting_points[0], plan.target)
            theirs = _drawbacks(plan, briefing)
            if list(map(bool, theirs)) < list(map(bool, own)):
                reason = next(
                    ours for ours, other in zip(own, theirs, strict=True) if ours and not other
                )
                reasons[first.target] = Failure("plan", "unsupported", reason)
                return plan
    return first


def _drawbacks(plan: Plan, briefing: Briefing) -> tuple[str, str]:
    """Return why a plan's port has no gradients, and why it is slow. Each may be empty.

    With a card, both ports are timed in the end, so a guess at their speed is not needed.
    """
    given = briefing.program, plan.starting_points[0], plan.target
    lost = build.lost_gradients(*given)
    decisions = build.decisions(*given) if briefing.capture.device == "cpu" else []
    slow = (
        line.removeprefix(build.SLOW).strip() for line in decisions if line.startswith(build.SLOW)
    )
    return (
        f"its port would lose the gradients ({lost})" if lost else "",
        next((f"its port would be slow ({line.rstrip('.')})" for line in slow), ""),
    )


def _obstacle(target: TargetName, card: str) -> Failure | None:
    need = targets()[target].unmet_need(card)
    return Failure("plan", "unsupported", need) if need else None


def _announced(plan: Plan, reasons: RuledOut) -> Plan:
    """Add notes for the user on each fallback that led to this plan."""
    order = targets_to_try(AUTO)
    earlier = order[: order.index(plan.target)] if plan.target in order else []
    notes = [
        f"Fell back from {name} to {plan.target}: {_in_a_line(reasons[name])}."
        for name in earlier
        if name in reasons
    ]
    if plan.refusal:
        notes.append(f"A model writes the port: {_in_a_line(plan.refusal)}.")
    return plan.model_copy(update={"notes": tuple(notes)})


def _in_a_line(failure: Failure) -> str:
    message = failure.message.strip().partition("\n")[0].rstrip(".")
    if failure.step not in ("analyse", "plan", "translate"):
        return f"no module passed {failure.step} ({message})"
    return f"{message} (line {failure.line})" if failure.line else message
