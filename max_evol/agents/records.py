"""What the agents are shown, and what they hand back."""

from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from pydantic import BaseModel, ConfigDict

from max_evol.tools.capture.records import Capture
from max_evol.tools.compiler.program import Program
from max_evol.tools.compiler.schedule import Schedule, Target
from max_evol.tools.failure import Failure, FailureError, Step

_STEPS = get_args(Step.__value__)


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", revalidate_instances="always")


class Plan(Record):
    target: Target
    schedules: tuple[Schedule, ...]  # starting points, the most promising first
    notes: tuple[str, ...] = ()  # fallbacks and risks, as sentences for the user


class Draft(Record):
    """A module that no tool has judged yet."""

    code: str
    schedule: Schedule | None  # None for a module that the compiler did not write
    mutation: str  # what sets it apart from its parent, in a few words


class Module(Record):
    """A draft on disk. Every step holds the file to its hash."""

    path: Path
    sha256: str
    target: Target
    schedule: Schedule | None
    mutation: str
    parent: str | None = None  # a key in kernel_db


class Attempt(Record):
    """A try at a first passing port that failed."""

    module: Module
    fingerprint: str  # of its code
    failure: Failure


@dataclass(frozen=True)
class Briefing:
    """All that is known so far. Every policy, by rule or by model, decides from this."""

    capture: Capture
    analysis: Program | Failure  # the failure says what the compiler could not follow
    attempts: tuple[Attempt, ...] = ()  # on the present target, the oldest first

    @property
    def program(self) -> Program:
        if isinstance(self.analysis, Failure):
            raise FailureError(self.analysis)
        return self.analysis


def furthest(attempts: tuple[Attempt, ...]) -> Attempt:
    """The first of those that passed the most steps. Its failure is the one worth telling."""
    return max(attempts, key=lambda attempt: _STEPS.index(attempt.failure.step))
