"""What goes into the ladder and what comes out. Standard library only."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from max_evol.tools.compiler.schedule import Target
from max_evol.tools.failure import Failure, FailureError, Step


@dataclass(frozen=True)
class Candidate:
    """A port's file, and the only bytes of it that a verdict speaks for."""

    path: str
    sha256: str

    @classmethod
    def at(cls, path: str | Path) -> Self:
        absolute = str(Path(path).resolve())
        return cls(absolute, hashlib.sha256(_read(absolute, "syntax")).hexdigest())

    def read(self, step: Step) -> bytes:
        text = _read(self.path, step)
        if hashlib.sha256(text).hexdigest() != self.sha256:
            message = "the file changed while it was being verified"
            raise FailureError(Failure(step, "unchecked", message, self.path))
        return text


@dataclass(frozen=True)
class Job:
    """What a candidate's worker is told about the candidate."""

    candidate: Candidate
    target: Target
    names: tuple[str, ...]  # the first of these that the module defines is called


@dataclass(frozen=True)
class Compiled:
    device: str  # the GPU's name, or "cpu" when the port was only lowered for the target
    sizes: tuple[str, ...]  # the arguments of each distinct call, such as "bfloat16[8,4096]"
    kernels: int  # launches in the call at benchmark size


@dataclass(frozen=True)
class Agreement:
    """How close one output of one case came."""

    case: str
    output: str
    run: Literal["device", "interpreter", "simulator"]
    error: float  # the largest absolute difference
    tolerance: float  # what was allowed at the element that came closest to failing
    used: float  # the largest share of any limit that was used: at most 1


@dataclass(frozen=True)
class Numerics:
    status: Literal["verified", "checked"]
    device: str
    sha256: str
    sizes: tuple[str, ...]
    agreements: tuple[Agreement, ...]
    notes: tuple[str, ...] = ()  # what was shown besides, and what could not be


def _read(path: str, step: Step) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        message = f"cannot read the candidate: {error.strerror}"
        raise FailureError(Failure(step, "usage", message, path)) from None
