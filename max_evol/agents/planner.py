"""The planner chooses a target and the schedules to start from."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Protocol

from max_evol.agents.records import Briefing, Plan
from max_evol.tools.compiler import build
from max_evol.tools.compiler.schedule import Target
from max_evol.tools.failure import Failure, FailureError

_ORDER: dict[str, tuple[Target, ...]] = {
    "auto": ("gpu", "gpu-triton"),
    "gpu": ("gpu",),
    "gpu-triton": ("gpu-triton",),
    "tpu": ("tpu",),
}
_HOPPER = re.compile(r"\bG?H\d{2,3}(?!\d)")


class Planner(Protocol):
    def plan(self, briefing: Briefing, asked: str, ruled_out: Mapping[Target, Failure]) -> Plan:
        """Raises FailureError when no target is left."""


class RulePlanner:
    def plan(self, briefing: Briefing, asked: str, ruled_out: Mapping[Target, Failure]) -> Plan:
        program = briefing.program
        target, notes = choose_target(asked, briefing.capture.device, ruled_out)
        default = build.default_schedule(program, target)
        literal = dataclasses.replace(default, addressing="flat", wide_integers=True)
        return Plan(target=target, schedules=(default, literal), notes=notes)


def has_fallback(asked: str, target: Target) -> bool:
    return target != _ORDER[asked][-1]


def choose_target(
    asked: str, device: str, ruled_out: Mapping[Target, Failure]
) -> tuple[Target, tuple[str, ...]]:
    """The first usable target, and why each one before it was passed over."""
    reasons: dict[Target, Failure] = {}
    for target in _ORDER[asked]:
        reason = ruled_out.get(target) or _obstacle(target, device if asked == "auto" else None)
        if reason is None:
            return target, tuple(
                f"Fell back from {name} to {target}: {_in_a_line(why)}."
                for name, why in reasons.items()
            )
        reasons[target] = reason
    raise FailureError(list(reasons.values())[-1])


def _obstacle(target: Target, device: str | None) -> Failure | None:
    if target not in build.TARGETS:
        message = f"this version has no emitter for the {target} target"
        return Failure("plan", "unsupported", message)
    if target == "gpu" and device not in (None, "cpu") and not _HOPPER.search(str(device)):
        return Failure("plan", "unsupported", f"gpu needs a Hopper card, and this is {device}")
    return None


def _in_a_line(failure: Failure) -> str:
    message = failure.message.strip().partition("\n")[0].rstrip(".")
    if failure.kind != "unsupported":
        return f"no module passed {failure.step} ({message})"
    return f"{message} (line {failure.line})" if failure.line else message
