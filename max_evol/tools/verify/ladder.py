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
from max_evol.tools.verify import lint, outputs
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
    ) -> None:
        """Without `delivering`, a port is excused for faults of Pallas's interpreter alone."""
        self._capture, self._target, self._delivering = capture, target, delivering
        self._workdir = workdir
        self._platform = targets()[target].platform
        self.chip = chip or DEFAULT_CHIP
        if self._platform == "tpu" and chip in CARDS:  # one setting serves every target
            self.chip = DEFAULT_CHIP
        timeouts = patience or _TIMEOUTS_BY_PLATFORM[self._platform]
        worker = worker or Worker("candidate", workdir / "candidate", limits=limits)
        self._workers = LadderWorkers(capture, worker, workdir, timeouts)
        self._declined_by: dict[CandidateJob, dict[str, str]] = {}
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
        capture = self._capture
        with self._importing(candidate, "compile") as (job, claimed):
            small = () if quick else self._accepted(job, claimed)
            cases = without_answers([*bench_cases(claimed), *small])
            operations = SourceOperations(capture.operations, capture.host_operations)
            compile_all = functools.partial(
                self._workers.on_candidate,
                "lowering:compile_all",
                Compiled,
                job,
                cases,
                operations,
                step="compile",
                seconds=self._workers.timeouts.assembling if self._assembles else None,
            )
            try:
                compiled = compile_all(
                    _THREADS_BESIDE_A_GPU if self.on_hardware else _THREADS_WITHOUT
                )
            except FailureError as error:
                if error.failure.kind != "crash":
                    raise
                compiled = compile_all(1)  # in a new process. Compilers in threads can collide
        self._resources[job] = compiled.resources
        return compiled

    def shapes(self, candidate: CandidateFile) -> None:
        """Check the structure, shapes and dtypes of the outputs at every size."""
        with self._importing(candidate, "shapes") as (job, claimed):
            cases = without_answers([*self._accepted(job, claimed), *bench_cases(claimed)])
            self._workers.on_candidate("lowering:check_shapes", None, job, cases, step="shapes")

    def numerics(self, candidate: CandidateFile) -> Numerics:
        """Compare the outputs with the source's on the small cases, and look for hazards."""
        with self._importing(candidate, "numerics") as (job, claimed):
            skipped = self._declined(job, claimed), self._settled[job]
            check = NumericsCheck(self._workers, job, self._capture, claimed, self.device, *skipped)
            check.on_cases(delivering=self._delivering)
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

    def _accepted(self, job: CandidateJob, claimed: Capture) -> list[Case]:
        """Return the small cases that the port must compile for."""
        skipped = {*self._declined(job, claimed), *self._settled[job]}
        return [case for case in claimed.cases if case.outputs and case.name not in skipped]

    def _declined(self, job: CandidateJob, claimed: Capture) -> dict[str, str]:
        """Return the cases at invented sizes that the port refuses, by name, with its reason."""
        if job not in self._declined_by:
            invented = [c for c in outputs.invented(claimed) if c.name not in self._settled[job]]
            found = self._refusals(job, [case for case in invented if case in claimed.cases])
            for case in (case for case in invented if case in claimed.extents):
                try:
                    found |= self._refusals(job, [case])
                except FailureError as error:  # a huge tile may take a GPU's compiler minutes
                    if error.failure.kind not in ("timeout", "memory"):
                        raise
                    found[case.name] = error.failure.message
            self._declined_by[job] = found
        return self._declined_by[job]

    def _refusals(self, job: CandidateJob, cases: list[Case]) -> dict[str, str]:
        found = self._workers.on_candidate(
            "running:declined", dict[str, str], job, without_answers(cases), step="compile"
        )
        return {case.name: found[case.name] for case in cases if case.name in found}

    @contextlib.contextmanager
    def _importing(
        self, candidate: CandidateFile, step: Step
    ) -> Iterator[tuple[CandidateJob, Capture]]:
        """Import a candidate, and yield its job and the part of the capture that it is held to."""
        job, claimed = self.job(candidate), outputs.claimed_by(self._capture, candidate.read(step))
        self._workers.start_comparator()
        with self._workers.running(job, step, on_hardware=self.on_hardware):
            yield job, claimed
