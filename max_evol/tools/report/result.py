"""The outcome of a run, as result.json holds it and the Python API returns it."""

import json
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict

from max_evol.failure import Failure
from max_evol.tools.bench.records import Measurement
from max_evol.tools.bench.tpu_records import TpuReport
from max_evol.tools.verify.records import KernelResources

FORMAT_VERSION = 1

type Command = Literal["port", "verify", "optimize"]
# "error" is not a verdict: the run could not begin, or could not go on.
type Status = Literal["verified", "checked", "unchecked", "failed", "unsupported", "error"]
# Where the guard sends a run. "replan" keeps the target, and "plan" gives it up.
type Action = Literal["remind", "translate", "replan", "change_model", "plan", "ask", "deliver"]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class DoomLoop(_Record):
    """One intervention of the guard."""

    pattern: Literal["repeat", "cycle", "recurring_error", "stalled", "limit"]
    attempt: int
    action: Action
    detail: str
    target: str = ""


class OutputCheck(_Record):
    """How close one output of one call came to the source's."""

    case: str
    output: str
    run: str  # "device", "interpreter" or "simulator"
    # JSON has no infinity, so one is written as null.
    error: float | None  # the largest absolute difference
    tolerance: float | None  # what was allowed at the element that came closest to failing
    used: float  # the largest share of any limit that was used


class UnreachedSide(_Record):
    """A way that a guard in the source can go, and that no case took."""

    file: str
    line: int
    guard: str  # "branch", "where", "mask", "minimum", "maximum", "clamp", "loop" or "atomic"
    side: str  # "true", "second operand", "above", "no pass", "collision" and so on


class Coverage(_Record):
    """How many sides of the source's guards the cases that were compared reach."""

    sides: int
    reached: int
    unreached: tuple[UnreachedSide, ...]


class PropertyCheck(_Record):
    """Whether the port works under one of JAX's transformations, or for one more kind of call."""

    name: str  # such as "vmap", "float16" or "causal=False"
    holds: bool | None  # None if that could not be checked
    detail: str = ""  # why not


class Repair(_Record):
    """A module that failed on the way to the result."""

    target: str
    mutation: str
    failure: Failure


class SearchSummary(_Record):
    """How a search went."""

    tried: dict[str, int]  # candidates, by verdict
    stopped: str
    seconds: float
    first_ms: float | None  # the port that the search began from
    tie: bool  # nothing beat that port by more than the noise


class LaunchTime(_Record):
    """The milliseconds that a call spends in one kernel, in the source and in the port."""

    training: bool  # the call is a training step, and not `forward`
    kernel: str | None  # None for all else: fills, copies and library calls
    source_ms: float
    port_ms: float


class BenchmarkSize(_Record):
    """One of several sizes that the source gives to tune for."""

    name: str
    shapes: tuple[tuple[int, ...], ...]  # of the arrays among its arguments
    run_id: str | None = None  # the run that ported or checked it, if there was one
    timing: Measurement | None = None
    problem: str = ""  # why the module has no port for it


class DesignReport(_Record):
    """One rewrite of a kernel by a model, and how it fared."""

    number: int
    kernel: str
    idea: str  # in the model's words
    author: str
    parents: tuple[int, ...]  # the design that it rewrote, then any crossed in. 0 is the tuned port
    verdict: Literal["delivered", "passed", "slow", "failed", "unusable"]
    why: str  # it failed, or was unusable
    repairs: int
    ms: float | None  # after tuning
    untuned_ms: float | None
    start_ms: float  # of the tuned port
    estimated: bool  # no figure here was timed
    training_ms: float | None = None  # of a training step, where the port has one that is timed
    start_training_ms: float | None = None


class Usage(_Record):
    """What one agent took from one model."""

    agent: str
    model: str
    requests: int
    input_tokens: int
    output_tokens: int
    estimated: bool  # the provider did not count some of them
    cost: float | None  # None where no price is set


class StepTime(_Record):
    """One visit to a step."""

    step: str
    seconds: float
    passed: bool


class Result(_Record):
    """What a run found, and where its files are."""

    format_version: int = FORMAT_VERSION
    status: Status
    command: Command | Literal["explain"]  # the latter only in a RunError
    run_id: str | None = None  # None when the request was refused before a run began
    source: str
    name: str | None = None
    target: str | None = None
    module: Path | None = None
    sha256: str | None = None  # of the bytes that were checked, timed and delivered
    tests: Path | None = None
    report: Path | None = None
    failure: Failure | None = None
    reference_device: str | None = None  # where the source ran
    device: str | None = None  # where the port ran
    card: str | None = None  # the GPU that `--chip` named
    only_lowered: bool = False  # no machine code was made, for want of the `cuda` extra
    kernels: tuple[KernelResources, ...] = ()  # of Mosaic GPU, where ptxas compiled them
    seed: int | None = None
    sizes: tuple[str, ...] = ()
    checks: tuple[OutputCheck, ...] = ()
    coverage: Coverage | None = None  # None if the kernels have no guard, or ran on a GPU alone
    properties: tuple[PropertyCheck, ...] = ()
    verifier_notes: tuple[str, ...] = ()  # what else it showed, and what it could not
    dropped: dict[str, str] = {}  # variations of the input that the source did not accept
    timing: Measurement | None = None
    benchmarks: tuple[BenchmarkSize, ...] = ()  # if there are several. `timing` is the first's
    launches: tuple[LaunchTime, ...] = ()
    not_timed: str | None = None  # why a passing port has no timing
    search: SearchSummary | None = None
    tpu: TpuReport | None = None  # for the tpu target, in place of the four above
    designs: tuple[DesignReport, ...] = ()
    repairs: tuple[Repair, ...] = ()
    doom_loops: tuple[DoomLoop, ...] = ()
    usage: tuple[Usage, ...] = ()
    notes: tuple[str, ...] = ()
    steps: tuple[StepTime, ...] = ()
    versions: dict[str, str] = {}

    @property
    def exit_code(self) -> int:
        if self.status != "error" or self.failure is None:
            return 0 if self.status in ("verified", "checked") else 1
        if self.failure.kind == "unavailable":
            return 3
        return 2 if self.failure.kind == "usage" or self.failure.step == "capture" else 1

    def to_json(self) -> str:
        # Pydantic's own writer refuses the surrogates of a file name that is not UTF-8.
        loose = json.dumps(self.model_dump(), default=str)
        return json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2) + "\n"
