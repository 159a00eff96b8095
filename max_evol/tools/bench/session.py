"""Times candidates beside their source. It runs in the orchestrator, and drives both workers."""

import contextlib
import functools
import math
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from max_evol.capture.records import Capture, Case
from max_evol.compiler.analysis.cost import WorkCount
from max_evol.failure import Failure, FailureError
from max_evol.tools.bench import lock, roofline
from max_evol.tools.bench.alternation import alternate
from max_evol.tools.bench.records import (
    CallProfile,
    Card,
    Measurement,
    PortJob,
    SourceFacts,
    Timing,
)
from max_evol.tools.bench.roofline import CeilingCache, Ceilings
from max_evol.tools.bench.training import training_case
from max_evol.tools.executors.worker import Worker

SCREEN_ROUNDS = 3
MEASURE_ROUNDS = 8
COMPARE_ROUNDS = 24

_PROFILED_CALLS = 8
_PROFILE_MS = 32.0  # a slow candidate gets fewer calls, for others wait for the card
_BEATEN = 1.1  # the share of the roofline past which the ceilings are measured again
_MOST_REMEASUREMENTS = 3
_MOST_SPILLED = 1024  # bytes of a thread. The fastest kernels often spill a few hundred
_Spills = dict[str, int]

_PACKAGE = "max_evol.tools.bench"


class HasWorker(Protocol):
    """A ladder, as far as timing needs one."""

    @property
    def worker(self) -> Worker: ...


@dataclass(frozen=True)
class Entry:
    """A candidate to time."""

    path: Path
    sha256: str  # of the bytes that were verified: no others are timed
    work: WorkCount | None
    worker: Worker | None = None  # where it runs, if not in the ladder's worker


@dataclass(frozen=True)
class BenchTimeouts:
    """How long a candidate may take before it is given up."""

    compile_seconds: float = 120.0
    round_seconds: float = 60.0  # a hung kernel keeps the card from everyone for this long
    cutoff_ms: float = math.inf  # a first call that is slower than this is the only one
    drops_spills: bool = False  # one that spills far more than the first port is not timed


class Bench:
    """Times candidates on a GPU, in alternation with their source."""

    def __init__(
        self, capture: Capture, ladder: HasWorker, source_worker: Worker, cache: Path
    ) -> None:
        self._capture = capture
        self._ladder = ladder
        self._source_worker = source_worker
        self._cache = cache
        self._remeasured = 0
        self._first_spills: dict[str, int] = {}  # in bytes, by kernel

    @functools.cached_property
    def card(self) -> Card:
        return self._on_source("driver:card", Card)

    def free_memory(self) -> int:
        return self._on_source("driver:free_memory", int)

    def shared_memory(self) -> int:
        return self.card.shared_memory

    def warm_up(self) -> None:
        """Begin compiling the source's configs, and return at once. A timing meets any error."""

        def prepare() -> None:
            with contextlib.suppress(FailureError):
                self._on_source("source_worker:prepare", None, *self._source_job)

        threading.Thread(target=prepare, daemon=True).start()

    def source_configs(self) -> dict[str, str]:
        """Return the configs that Triton's autotuner chooses for the benchmark, by kernel."""
        return self._source_facts.configs

    def measure(self, path: Path, work: WorkCount | None, *, sha256: str) -> Measurement:
        """Time one candidate, or raise FailureError."""
        (result,) = self.compare([Entry(Path(path), sha256, work)], MEASURE_ROUNDS)
        if isinstance(result, Failure):
            raise FailureError(result)
        return result

    def compare(
        self,
        entries: Sequence[Entry],
        rounds: int = COMPARE_ROUNDS,
        patience: BenchTimeouts | None = None,
    ) -> list[Measurement | Failure]:
        """Time all in alternation with the source. Raise only if nothing can be timed here.

        Threads may call it at once, each with a worker of its own. They compile side by side.
        """
        timeouts = patience or BenchTimeouts()
        ports = [
            _PortTimer(entry.worker or self._ladder.worker, self._job(entry), timeouts)
            for entry in entries
        ]
        if len({port.worker for port in ports}) > 1:
            with ThreadPoolExecutor(len(ports)) as pool:
                list(pool.map(_PortTimer.prepare, ports))
        else:  # on this thread, so that Ctrl-C reaches it
            for port in ports:
                port.prepare()
        for port in ports:
            self._judge_spills(port)
        if all(port.failure for port in ports):
            return [port.failure for port in ports if port.failure]
        with lock.exclusive(self.card):
            # A source worker that was replaced has forgotten the autotuner's choice.
            self._on_source("source_worker:autotune", SourceFacts, *self._source_job)
            timers = [*(port.time_round for port in ports), self._source_round]
            *timings, source = alternate(timers, rounds, timeouts.cutoff_ms)
            assert source is not None
            ceilings = [
                self._ceilings(entry.work, min(source.median_ms, (timing or source).median_ms))
                for entry, timing in zip(entries, timings, strict=True)
            ]
        return [
            port.failure or self._measurement(entry, timing, source, rates)
            for entry, port, timing, rates in zip(entries, ports, timings, ceilings, strict=True)
        ]

    def _judge_spills(self, port: "_PortTimer") -> None:
        """Fail it as an overflow, from which a search learns to avoid larger tiles."""
        for name, size in port.spills.items():
            most = max(_MOST_SPILLED, 2 * self._first_spills.setdefault(name, size))
            if port.timeouts.drops_spills and size > most:
                message = f"{name} spills {size:,} bytes of each thread's registers"
                port.failure = Failure("benchmark", "on_chip_memory", message)

    def profile(self, entry: Entry, *, training: bool = False) -> tuple[CallProfile, CallProfile]:
        """Return the profiles of a candidate and of the source, or raise FailureError."""
        job, worker = self._job(entry, training=training), entry.worker or self._ladder.worker
        source = (self._capture.source, self._training_case) if training else self._source_job
        call = functools.partial(worker.call, step="benchmark")
        call(f"{_PACKAGE}.port_worker:prepare", _Spills, job)
        self._on_source("source_worker:prepare", None, *source)
        with lock.exclusive(self.card):
            self._on_source("source_worker:autotune", SourceFacts, *source)
            port = call(f"{_PACKAGE}.port_worker:profile", CallProfile, job, _PROFILED_CALLS)
            theirs = self._on_source("source_worker:profile", CallProfile, *source, _PROFILED_CALLS)
        return port, theirs

    def kernel_times(
        self,
        path: Path,
        *,
        sha256: str,
        training: bool,
        worker: Worker | None = None,
        patience: BenchTimeouts | None = None,
    ) -> dict[str, float]:
        """Return the milliseconds of each kernel in a candidate alone, or raise FailureError.

        Threads may call it at once, each with a worker of its own. They compile side by side.
        """
        job = self._job(Entry(Path(path), sha256, None), training=training)
        timeouts = patience or BenchTimeouts()
        call = functools.partial((worker or self._ladder.worker).call, step="benchmark")
        target = f"{_PACKAGE}.port_worker"

        def profile(calls: int) -> dict[str, float]:
            seconds = timeouts.round_seconds
            return call(f"{target}:profile", CallProfile, job, calls, timeout=seconds).kernels

        call(f"{target}:prepare", _Spills, job, timeout=timeouts.compile_seconds)
        with lock.exclusive(self.card):
            first_ms = sum(profile(1).values())  # this also loads the kernels
            calls = int(_PROFILE_MS / max(first_ms, _PROFILE_MS / _PROFILED_CALLS))
            # Any run may be disturbed by another process.
            runs = [profile(max(calls, 1)) for _ in range(SCREEN_ROUNDS if calls else 1)]
        return {name: min(run.get(name, ms) for run in runs) for name, ms in runs[-1].items()}

    def training_configs(self) -> dict[str, str]:
        """Return the configs that Triton's autotuner chooses in a training step, by kernel."""
        job = self._capture.source, self._training_case
        self._on_source("source_worker:prepare", None, *job)
        with lock.exclusive(self.card):
            facts: SourceFacts = self._on_source("source_worker:autotune", SourceFacts, *job)
        return facts.configs

    @functools.cached_property
    def _training_case(self) -> Case:
        if case := training_case(self._capture):
            return case
        raise FailureError(Failure("benchmark", "unavailable", "the source has no gradients"))

    def _job(self, entry: Entry, *, training: bool = False) -> PortJob:
        names = ("forward", *self._capture.launchers)
        case = replace(
            self._training_case if training else self._capture.bench, reference_file=None
        )
        written = self._source_facts.written
        # A training step keeps its arguments, whatever the source's backward pass does to them.
        return PortJob(str(entry.path), entry.sha256, names, case, () if case.gradient else written)

    @functools.cached_property
    def _source_facts(self) -> SourceFacts:
        if self._capture.bench.inputs_file is None:
            message = "nothing can be timed: the source was captured without a GPU"
            raise FailureError(Failure("benchmark", "unavailable", message))
        self._on_source("source_worker:prepare", None, *self._source_job)
        with lock.exclusive(self.card):
            return self._on_source("source_worker:autotune", SourceFacts, *self._source_job)

    @property
    def _source_job(self) -> tuple[object, ...]:
        return self._capture.source, self._capture.bench

    @functools.cached_property
    def _ceiling_cache(self) -> CeilingCache:
        return CeilingCache(self._cache, self.card, self._capture.versions)

    def _ceilings(self, work: WorkCount | None, fastest_ms: float) -> Ceilings:
        """Return the card's ceilings for this work.

        One that is well beaten may have been measured on a busy card, and is measured again.
        """
        if not work:
            return {}
        measure = functools.partial(self._on_source, "ceilings:measure", float | None)
        ceilings = self._ceiling_cache.get(work, measure)
        beaten = work.exact and roofline.position(work, ceilings, fastest_ms).share > _BEATEN
        if not beaten or self._remeasured >= _MOST_REMEASUREMENTS:
            return ceilings
        self._remeasured += 1
        return self._ceiling_cache.get(work, measure, again=True)

    def _source_round(self, calls: int) -> list[float]:
        return self._on_source("source_worker:time_round", list[float], *self._source_job, calls)

    def _on_source(self, function: str, result: Any, *args: object) -> Any:
        try:
            return self._source_worker.call(
                f"{_PACKAGE}.{function}", result, *args, step="benchmark"
            )
        except FailureError as error:
            failure = error.failure
            if failure.kind != "unavailable":  # no repair of a candidate would mend it
                message = f"the source could not be timed: {failure.message}"
                failure = replace(failure, kind="unavailable", message=message)
            raise FailureError(failure) from None

    def _measurement(
        self, entry: Entry, port: Timing | None, source: Timing, ceilings: Ceilings
    ) -> Measurement | Failure:
        assert port is not None
        position = None
        if entry.work:
            least = roofline.least_possible_ms(entry.work, ceilings, self.card, source.median_ms)
            position = roofline.position(entry.work, ceilings, port.median_ms)
            if port.median_ms < least:
                message = (
                    f"timed at {port.median_ms:.4g} ms, but this card needs about"
                    f" {position.floor_ms:.4g} ms for the source's work, so it cannot have done it"
                )
                evidence = {"flops": str(position.flops), "bytes": str(position.bytes)}
                return Failure("benchmark", "too_fast", message, str(entry.path), None, evidence)
        return Measurement(
            sha256=entry.sha256,
            device=self.card.name,
            port=port,
            source=source,
            speedup=source.median_ms / port.median_ms,
            roofline=position,
            source_configs=self._source_facts.configs,
        )


@dataclass
class _PortTimer:
    """Times one candidate of a comparison. After a failure it drops out, and the rest go on."""

    worker: Worker
    job: PortJob
    timeouts: BenchTimeouts
    failure: Failure | None = None
    spills: dict[str, int] = field(default_factory=dict)
    _pid: int | None = None

    def prepare(self) -> None:
        self.spills = self._call("prepare", _Spills, timeout=self.timeouts.compile_seconds) or {}
        self._pid = self.worker.pid

    def time_round(self, calls: int) -> list[float] | None:
        if self.worker.pid != self._pid:  # another candidate has brought the worker down
            self.prepare()
        times = self._call("time_round", list[float], calls, timeout=self.timeouts.round_seconds)
        if not self.failure and not (times and all(0 < time < math.inf for time in times)):
            self.failure = Failure("benchmark", "too_fast", f"gave impossible times: {times[:4]}")
        return None if self.failure else times

    def _call(self, function: str, result: Any, *args: object, timeout: float) -> Any:
        if self.failure:
            return None
        target = f"{_PACKAGE}.port_worker:{function}"
        try:
            return self.worker.call(
                target, result, self.job, *args, step="benchmark", timeout=timeout
            )
        except FailureError as error:
            if error.failure.kind == "unavailable":
                raise
            self.failure = error.failure
            return None
