"""What the agents are shown, and what they hand back."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, get_args

from pydantic import BaseModel, ConfigDict

from max_evol.capture.records import Capture
from max_evol.compiler.ir.program import Program
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Schedule, TargetName
from max_evol.failure import Failure, FailureError, Step
from max_evol.settings import KnownTarget

if TYPE_CHECKING:
    from max_evol.knowledge.library import Library
    from max_evol.knowledge.passages import Passage

_STEPS = get_args(Step.__value__)


class Record(BaseModel):
    """The base of what agents return: frozen, and validated whenever it is passed on."""

    model_config = ConfigDict(frozen=True, extra="forbid", revalidate_instances="always")


class Plan(Record):
    """The target, who writes the port, and what to start from."""

    target: KnownTarget
    schedules: tuple[Schedule, ...] = ()  # plain ones, the most promising first
    for_speed: dict[str, Number] = {}  # values that are tried before those, and may be taken back
    by_compiler: bool = True  # otherwise a model writes the port
    refusal: Failure | None = None  # why the compiler has no draft
    notes: tuple[str, ...] = ()  # fallbacks, as sentences for the user
    author: str | None = None  # the model that wrote the rest
    approach: str = ""
    risks: tuple[str, ...] = ()
    ideas: tuple[str, ...] = ()  # for the optimizer

    @property
    def starting_points(self) -> tuple[Schedule, ...]:
        """The schedules in the order in which the compiler tries them."""
        if not (self.schedules and self.for_speed):
            return self.schedules
        plain = self.schedules[0]
        return replace(plain, values=plain.values | self.for_speed), *self.schedules


class Draft(Record):
    """A module that no tool has judged yet."""

    code: str
    schedule: Schedule | None  # None for a module that the compiler did not write
    mutation: str  # what sets it apart from its parent, in a few words
    author: str | None = None  # the model that wrote or last changed it


class PortModule(Record):
    """A draft on disk. Every step holds the file to its hash."""

    path: Path
    sha256: str
    target: KnownTarget
    schedule: Schedule | None
    mutation: str
    parent: str | None = None  # a key in kernel_db
    author: str | None = None


class Attempt(Record):
    """A try at a first passing port that failed."""

    module: PortModule
    fingerprint: str  # of its code
    failure: Failure


@dataclass(frozen=True)
class Briefing:
    """All that is known so far. Every policy, by rule or by model, decides from this."""

    capture: Capture
    analysis: Program | Failure  # the failure says what the compiler could not follow
    attempts: tuple[Attempt, ...] = ()  # on the present target, the oldest first
    target: TargetName | None = None
    plan: Plan | None = None
    advice: str = ""  # the user's
    warning: str = ""  # the loop that the guard has just seen
    lead: int = 0  # how often the guard has called for another model

    @property
    def program(self) -> Program:
        if isinstance(self.analysis, Failure):
            raise FailureError(self.analysis)
        return self.analysis


class Toolbox(Protocol):
    """What a model-driven agent may consult."""

    @property
    def source(self) -> str:
        """The text of the launchers and kernels."""

    @property
    def library(self) -> "Library": ...

    def background(self, topic: str, target: TargetName) -> "list[Passage]":
        """Return a few passages to put in a prompt."""

    def program(self) -> Program | None:
        """Return as much as the compiler can follow. A kernel that it cannot has an empty body."""

    def check(self, draft: Draft, target: TargetName) -> Failure | None:
        """Run steps 5 to 9 on a draft, and return its failure, if any.

        The run keeps the proof of a draft that passes, and does not check it again.
        """


def furthest(attempts: tuple[Attempt, ...]) -> Attempt:
    """Return the first attempt that passed the most steps: its failure is worth reporting."""
    return max(attempts, key=lambda attempt: _STEPS.index(attempt.failure.step))
