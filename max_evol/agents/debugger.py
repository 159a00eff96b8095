"""The debugger answers a failed step with another candidate, or gives up."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

from max_evol.agents.failed_refs import refs_behind
from max_evol.agents.fingerprints import code_fingerprint
from max_evol.agents.records import Briefing, Draft
from max_evol.compiler import build
from max_evol.compiler.emit.kernel import ref_name
from max_evol.compiler.ir.program import Program, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Knob, Schedule, TargetName
from max_evol.compiler.targets import targets
from max_evol.failure import Failure, FailureError, Kind

_SMALLEST_DOT_TILE = 16

type _Remedies = Iterator[tuple[str, Schedule]]


class Debugger(Protocol):
    """The agent that answers a failed check."""

    def repair(self, briefing: Briefing) -> Draft | None:
        """Return a repair of the last attempt, or None when there is nothing more to try."""


class RuleDebugger:
    """Repairs a port by changing its schedule, by the rules for the kind of failure."""

    def repair(self, briefing: Briefing) -> Draft | None:
        last, failure = briefing.attempts[-1].module, briefing.attempts[-1].failure
        if last.schedule is None:
            return None
        program = briefing.program
        tried = {attempt.fingerprint for attempt in briefing.attempts}
        rules = _RULES.get(failure.kind, ())
        if failure.step == "compile" and failure.line and _closer_to_the_source in rules:
            alone = functools.partial(_one_array_alone, last.path, failure.line)
            at = rules.index(_closer_to_the_source)
            rules = (*rules[:at], alone, *rules[at:])
        if _is_in_backward(failure):
            rules += (_forward_alone,)
        if rules and briefing.plan:
            rules = (functools.partial(_the_plain_port, briefing.plan.for_speed), *rules)
        for rule in rules:
            for mutation, schedule in rule(program, last.target, last.schedule):
                try:
                    code = build.emit(program, schedule, last.target)
                except FailureError:
                    continue  # that this schedule is ruled out says nothing of the next
                if code_fingerprint(code) not in tried:
                    return Draft(code=code, schedule=schedule, mutation=mutation)
        return None


def _is_in_backward(failure: Failure) -> bool:
    case = failure.evidence.get("case", "")
    return case.startswith("gradient_") or "output['grad_" in failure.message


def _value(schedule: Schedule, knob: Knob) -> Number:
    return schedule.values.get(knob.name, knob.default)


def _with(schedule: Schedule, values: dict[str, Number]) -> Schedule:
    return dataclasses.replace(schedule, values=schedule.values | values)


def _the_plain_port(
    for_speed: dict[str, Number], program: Program, target: TargetName, schedule: Schedule
) -> _Remedies:
    """Take back what the plan did for speed."""
    if faster := dict(for_speed.items() & schedule.values.items()):
        plain = build.completed(program, Schedule(), target).values
        yield "the plain schedule", _with(schedule, {name: plain[name] for name in faster})


def _step_down(program: Program, target: TargetName, schedule: Schedule, kind: str) -> _Remedies:
    """Lower each knob of one kind by a step, the largest first."""
    knobs = [knob for knob in build.knobs(program, target) if knob.kind == kind]
    for knob in sorted(knobs, key=lambda knob: -_value(schedule, knob)):
        now = _value(schedule, knob)
        if below := [choice for choice in knob.choices if choice < now]:
            yield f"{knob.name} {now} -> {below[-1]}", _with(schedule, {knob.name: below[-1]})


def _fewer_stages(program: Program, target: TargetName, schedule: Schedule) -> _Remedies:
    return _step_down(program, target, schedule, "stages")


def _smaller_tiles(program: Program, target: TargetName, schedule: Schedule) -> _Remedies:
    return _step_down(program, target, schedule, "tile")


def _legal_tiles(program: Program, target: TargetName, schedule: Schedule) -> _Remedies:
    """Moves every tile to the nearest power of two: first any, then one that a dot accepts."""
    for smallest in (1, _SMALLEST_DOT_TILE):
        changes: dict[str, Number] = {}
        for knob in build.knobs(program, target):
            now = _value(schedule, knob)
            legal = [size for size in knob.choices if size >= smallest and _is_power_of_2(size)]
            if knob.kind == "tile" and legal and now not in legal:
                changes[knob.name] = min((abs(size - now), size) for size in legal)[1]
        if changes:
            listed = ", ".join(f"{name} -> {size}" for name, size in changes.items())
            yield listed, _with(schedule, changes)


def _is_power_of_2(size: Number) -> bool:
    return int(size).bit_count() == 1


def _other_configs(program: Program, target: TargetName, schedule: Schedule) -> _Remedies:
    for number, seed in enumerate(build.seed_schedules(program, target), start=1):
        yield f"the source's config {number}", dataclasses.replace(schedule, values=seed.values)


def _one_array_alone(
    port: Path, line: int, program: Program, target: TargetName, schedule: Schedule
) -> _Remedies:
    """Take the blocks from the arrays that a TPU's rejected line is nearest to, and no others."""
    if targets()[target].platform != "tpu":
        return
    refs = refs_behind(port.read_text(encoding="utf-8"), line)
    parameters = {name for launch in launches(program) for name in launch.args}
    blamed = {name for name in parameters if any(r.startswith(ref_name(name, ())) for r in refs)}
    if new := sorted(blamed - {*schedule.unblocked}):
        unblocked = (*schedule.unblocked, *new)
        yield f"no blocks for {', '.join(new)}", dataclasses.replace(schedule, unblocked=unblocked)


def _closer_to_the_source(program: Program, target: TargetName, schedule: Schedule) -> _Remedies:
    """Gives up the two things that the compiler infers: shaped refs, and 32-bit indices."""
    yield "flat addressing", dataclasses.replace(schedule, addressing="flat")
    yield "64-bit integers", dataclasses.replace(schedule, wide_integers=True)


def _forward_alone(program: Program, target: TargetName, schedule: Schedule) -> _Remedies:
    """Drop the gradients, and take back what was given up for the backward pass's sake."""
    yield "no gradients", Schedule(schedule.values, gradients=False)


_RULES: dict[Kind, tuple[Callable[[Program, TargetName, Schedule], _Remedies], ...]] = {
    "on_chip_memory": (_fewer_stages, _smaller_tiles, _other_configs),
    "illegal_tile": (_legal_tiles, _closer_to_the_source, _smaller_tiles, _other_configs),
    "compile": (_closer_to_the_source,),
    "exception": (_closer_to_the_source,),
    "crash": (_closer_to_the_source,),
    "mismatch": (_closer_to_the_source,),
    "out_of_bounds": (_closer_to_the_source,),
    "race": (_closer_to_the_source,),
    "unchecked": (_closer_to_the_source,),
}
