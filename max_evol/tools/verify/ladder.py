"""The validation ladder's steps, in order: syntax, lint, compile, shapes and numerics."""

import collections
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Self

from max_evol.capture.records import Capture, Case
from max_evol.compiler.targets import targets
from max_evol.failure import Failure, FailureError, Step
from max_evol.tools.executors.worker import Limits, Worker
from max_evol.tools.verify import lint, outputs, pool
from max_evol.tools.verify.cards import CARDS
from max_evol.tools.verify.numerics import NumericsCheck
from max_evol.tools.verify.outputs import bench_cases, without_answers
from max_evol.tools.verify.properties import PropertyFinding, check_properties
from max_evol.tools.verify.records import (
    CandidateFile,
    CandidateJob,
    Compiled,
    KernelResources,
    Numerics,
    SourceOperations,
)
from max_evol.tools.verify.tpu.chips import DEFAULT_CHIP
from max_evol.tools.verify.workers import LadderTimeouts, LadderWorkers

_TIMEOUTS_BY_PLATFORM = {
    "cuda": LadderTimeouts(),
    # A TPU's whole compiler runs here, and its interpreter is Python callbacks.
    "tpu": LadderTimeouts(compiling=600.0, simulating=600.0, running=700.0),
}
# How many sizes are compiled at once. Without a GPU, a worker has less memory.
_THREADS_BESIDE_A_GPU, _THREADS_WITHOUT = 8, 3


class Ladder:
    """Checks candidate ports of one source for one target.

    It runs in the orchestrator, and a candidate only ever in a worker. Each step raises
    FailureError, and needs nothing that an earlier one left in memory.
    """

    def __init__(
        self,
        capture: Capture,
        target: str,
        workdir: Path,
        *,
        worker: Worker | None = None,
        limits: Limits | None = None,
        patience: LadderTimeouts | None = None,
        delivering: bool = True,
        chip: str | None = None,
        most_workers: int | None = 1,
    ) -> None:
        """Without `delivering`, a port is excused for faults of Pallas's interpreter alone.

        Beside a GPU, up to `most_workers` processes share the sizes. None leaves it to the pool.
        """
        self._capture, self._target, self._delivering = capture, target, delivering
        self._workdir = workdir
        self._platform = targets()[target].platform
        self.chip = chip or DEFAULT_CHIP
        if self._platform == "tpu" and chip in CARDS:  # one setting serves every target
            self.chip = DEFAULT_CHIP
        timeouts = patience or _TIMEOUTS_BY_PLATFORM[self._platform]
        worker = worker or Worker("candidate", workdir / "candidate", limits=limits)
        self._workers = LadderWorkers(capture, worker, workdir, timeouts)
        is_shared = most_workers != 1 and self._platform == "cuda" and capture.device != "cpu"
        size = pool.affordable_workers(most_workers) if is_shared else 1
        self._pool = pool.WorkerPool(self._workers, size)
        # For each case that a candidate has been asked about, why it refuses it, if it does.
        self._refusals: dict[CandidateJob, dict[str, str | None]] = collections.defaultdict(dict)
        self._settled: dict[CandidateJob, set[str]] = collections.defaultdict(set)
        self._resources: dict[CandidateJob, tuple[KernelResources, ...]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def start(self) -> Self:
        """Begin importing the libraries, and return at once."""
        self._workers.start()
        return self

    def close(self) -> None:
        """End whatever is running, from any thread. A later step starts again."""
        self._pool.close()
        self._workers.close()

    @property
    def worker(self) -> Worker:
        """The candidates' process, from which the reference outputs are hidden."""
        return self._workers.candidate

    @functools.cached_property
    def device(self) -> str:
        """The name of the device that runs this target's ports, or "cpu" if there is none."""
        arguments = self._target, self.chip
        return self._workers.on_candidate("lowering:device", str, *arguments, step="compile")

    @property
    def on_hardware(self) -> bool:
        return self.device != "cpu"

    def job(self, candidate: CandidateFile) -> CandidateJob:
        """Describe a candidate to its worker."""
        names = ("forward", *self._capture.launchers)
        return CandidateJob(candidate, names, self._target, self.chip)

    def verify(self, candidate: CandidateFile) -> Numerics:
        """Run every step, from the syntax to the numerics."""
        self.syntax(candidate)
        self.lint(candidate)
        self.compile(candidate)
        self.shapes(candidate)
        return self.numerics(candidate)

    def syntax(self, candidate: CandidateFile) -> None:
        lint.syntax(candidate)

    def lint(self, candidate: CandidateFile) -> None:
        lint.lint(candidate)

    def compile(self, candidate: CandidateFile, *, quick: bool = False) -> Compiled:
        """Compile for the target at every size, or with `quick` at the benchmark's alone."""
        with self._importing(candidate, "compile") as (job, claimed):
            cases = [*bench_cases(claimed), *(() if quick else self._unsettled(job, claimed))]
            tasks = [
                (number, functools.partial(self._compile_share, job, claimed, share))
                for number, share in self._pool.shares(claimed, cases).items()
            ]
            at_bench, *others = filter(None, self._pool.run(job, claimed, "compile", tasks))
        self._resources[job] = at_bench.resources
        sizes = (size for compiled in (at_bench, *others) for size in compiled.sizes)
        return replace(at_bench, sizes=tuple(dict.fromkeys(sizes)))

    def shapes(self, candidate: CandidateFile) -> None:
        """Check the structure, shapes and dtypes of the outputs at every size."""
        with self._importing(candidate, "shapes") as (job, claimed):
            small = [case for case in self._unsettled(job, claimed) if case in claimed.cases]
            declined = self._declined(job, claimed, small, self._workers)
            accepted = [case for case in small if case.name not in declined]
            cases = without_answers([*accepted, *bench_cases(claimed)])
            self._workers.on_candidate("lowering:check_shapes", None, job, cases, step="shapes")

    def numerics(self, candidate: CandidateFile) -> Numerics:
        """Compare the outputs with the source's on the small cases, and look for hazards."""
        with self._importing(candidate, "numerics") as (job, claimed):
            declined = self._declined(job, claimed, self._unsettled(job, claimed), self._workers)
            skipped = declined, self._settled[job]
            check = NumericsCheck(self._workers, job, self._capture, claimed, self.device, *skipped)
            check.on_cases(self._pool, delivering=self._delivering)
        self._pool.close()
        only_lowered = self._platform == "cuda" and not (self.on_hardware or self._assembles)
        resources = self._resources.get(job, ())
        return replace(check.report(), only_lowered=only_lowered, resources=resources)

    def recheck(self, candidate: CandidateFile) -> Numerics:
        """Compare the outputs with the source's on the device, at the benchmark's size."""
        bench = self._capture.bench
        if not (self.on_hardware and bench.reference_file):
            message = f"no GPU here runs both the source and a {self._target} port"
            raise FailureError(Failure("benchmark", "unavailable", message))
        with self._importing(candidate, "benchmark") as (job, claimed):
            check = NumericsCheck(self._workers, job, self._capture, claimed, self.device, {})
            check.at_bench_size()
        return check.report()

    def settle(self, passed: CandidateFile, candidate: CandidateFile, names: list[str]) -> bool:
        """Spare a candidate each named case that it lowers just as the module `passed` does.

        The example is still run. Return whether the two are alike in the benchmark too.
        """
        with self._importing(passed, "compile") as (job, claimed):
            bench, new = bench_cases(claimed), self.job(candidate)
            cases = [*bench, *(c for c in outputs.checked_cases(claimed) if c.name in names)]
            alike = self._workers.on_candidate(
                "lowering:lowered_alike",
                list[str],
                job,
                new,
                without_answers(cases),
                step="compile",
                seconds=self._workers.timeouts.running,
            )
        self._settled[new] = {*alike} - {case.name for case in outputs.eager_cases(claimed)}
        return all(case.name in alike for case in bench)

    def properties(self, candidate: CandidateFile, checked: list[str]) -> list[PropertyFinding]:
        """Run one of the `checked` cases under each transformation, on four CPU devices."""
        return check_properties(self._capture, self.job(candidate), checked, self._workdir)

    @functools.cached_property
    def _assembles(self) -> bool:
        """Whether ports become a GPU's machine code here, although no GPU here can run them."""
        if self._platform != "cuda" or self.on_hardware:
            return False
        return self._workers.on_candidate("lowering:can_assemble", bool, self.chip, step="compile")

    def _compile_share(
        self, job: CandidateJob, claimed: Capture, share: list[Case], workers: LadderWorkers
    ) -> Compiled | None:
        """Compile the cases that the port accepts. To ask about a held-out one compiles that."""
        declined = self._declined(job, claimed, share, workers)
        cases = [c for c in share if c.name not in declined and c not in claimed.extents]
        if not cases:
            return None
        compile_all = functools.partial(
            workers.on_candidate,
            "lowering:compile_all",
            Compiled,
            job,
            without_answers(cases),
            SourceOperations(self._capture.operations, self._capture.host_operations),
            step="compile",
            seconds=workers.timeouts.assembling if self._assembles else None,
        )
        try:
            return compile_all(_THREADS_BESIDE_A_GPU if self.on_hardware else _THREADS_WITHOUT)
        except FailureError as error:
            if error.failure.kind != "crash":
                raise
            return compile_all(1)  # in a new process. Compilers in threads can collide

    def _unsettled(self, job: CandidateJob, claimed: Capture) -> list[Case]:
        cases = (*claimed.cases, *claimed.extents)
        return [case for case in cases if case.outputs and case.name not in self._settled[job]]

    def _declined(
        self, job: CandidateJob, claimed: Capture, cases: list[Case], workers: LadderWorkers
    ) -> dict[str, str]:
        """Return those at invented sizes that the port refuses, by name, with its reason."""
        known, invented = self._refusals[job], outputs.invented(claimed)

        def ask(asked: list[Case]) -> None:
            found = workers.on_candidate(
                "running:declined", dict[str, str], job, without_answers(asked), step="compile"
            )
            known.update({case.name: found.get(case.name) for case in asked})

        new = [case for case in cases if case.name not in known and case in invented]
        if small := [case for case in new if case in claimed.cases]:
            ask(small)
        for case in (case for case in new if case in claimed.extents):
            try:
                ask([case])
            except FailureError as error:  # a huge tile may take a GPU's compiler minutes
                if error.failure.kind not in ("timeout", "memory"):
                    raise
                known[case.name] = error.failure.message
        return {case.name: why for case in cases if (why := known.get(case.name)) is not None}

    @contextlib.contextmanager
    def _importing(
        self, candidate: CandidateFile, step: Step
    ) -> Iterator[tuple[CandidateJob, Capture]]:
        """Import a candidate, and yield its job and the part of the capture that it is held to."""
        job, claimed = self.job(candidate), outputs.claimed_by(self._capture, candidate.read(step))
        self._workers.start_comparator()
        with self._workers.running(job, step, on_hardware=self.on_hardware):
            yield job, claimed
