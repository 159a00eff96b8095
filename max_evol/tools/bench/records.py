"""What a benchmark reports. Standard library only: workers, kernel_db and the graph all read it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from max_evol.capture.records import Case

BANDWIDTH = "bandwidth"  # the one ceiling that is not named after a dtype


@dataclass(frozen=True)
class Card:
    """A GPU, as its driver describes it."""

    name: str
    uuid: str
    l2_bytes: int
    shared_memory: int  # the most bytes that one program may have
    driver: str  # the CUDA version that the driver supports


@dataclass(frozen=True)
class SourceFacts:
    """What running the source at benchmark size has shown."""

    written: tuple[str, ...]  # the keys of the inputs that the source changes in place
    configs: dict[str, str]  # the autotuner's choice, by kernel


@dataclass(frozen=True)
class PortJob:
    """All that a worker needs to time a candidate, so that a replaced worker can carry on."""

    path: str
    sha256: str
    names: tuple[str, ...]  # the first of these that the module defines is called
    case: Case
    written: tuple[str, ...]


@dataclass(frozen=True)
class Timing:
    """Device time of one call, over several rounds."""

    median_ms: float
    spread: float  # half the interquartile range of the rounds, as a share of the median
    rounds: int


@dataclass(frozen=True)
class Roofline:
    """Where a measured time stands against the least that the card needs for the work."""

    floor_ms: float  # the work at the card's measured ceilings
    bound: Literal["memory", "compute"]
    share: float  # the floor over the measured time
    flops: int
    bytes: int
    exact: bool  # False where the work depends on data that the analysis could not follow
    # The floor is the greater of these. Zero where there is no such work, or no ceiling for it.
    memory_ms: float = 0.0
    compute_ms: float = 0.0


@dataclass(frozen=True)
class Measurement:
    """A port and its source, timed in alternation."""

    sha256: str  # of the bytes that were timed
    device: str
    port: Timing
    source: Timing
    speedup: float  # the source's time over the port's
    roofline: Roofline | None = None  # None where the work is unknown
    source_configs: dict[str, str] = field(default_factory=dict)  # Triton's choice, by kernel


@dataclass(frozen=True)
class CallProfile:
    """Where one call of a port or of a source spends its time, and the memory that it needs."""

    kernels: dict[str, float]  # milliseconds by name, in the order they ran
    peak_bytes: int  # of arguments, results and temporaries


def kernel_in(name: str, kernels: Iterable[str]) -> str | None:
    """Return the source's kernel that a name in a profile or a port stands for.

    The name may have an ending, and one kernel's name may be a part of another's.
    """
    return max((each for each in kernels if each.strip("_") in name), key=len, default=None)
