"""The ladder's numerics: where each case runs, and which disagreements count."""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from max_evol.capture.records import Capture, Case
from max_evol.compiler.targets import targets
from max_evol.failure import Failure, FailureError, Step
from max_evol.tools.verify import hazard_cases, outputs
from max_evol.tools.verify.outputs import without_answers
from max_evol.tools.verify.pool import WorkerPool
from max_evol.tools.verify.records import (
    Agreement,
    CandidateJob,
    Numerics,
    OutputComparison,
    RecordedOutputs,
    Simulation,
    SourceOperations,
)
from max_evol.tools.verify.workers import LadderWorkers

_GPU_ALONE = "inline assembly runs on a GPU alone"
_GRACE, _HANG = 5.0, 20.0  # seconds

type _Run = Literal["device", "interpreter", "simulator"]
type _Check = Callable[[NumericsCheck], object]


@contextlib.contextmanager
def _under_small_tiles() -> Iterator[None]:
    try:
        yield
    except FailureError as error:
        message = f"under SMALL_TILES, {error.failure.message}"
        raise FailureError(replace(error.failure, message=message)) from None


class NumericsCheck:
    """One comparison of an imported candidate with its source. A mismatch raises FailureError."""

    def __init__(
        self,
        workers: LadderWorkers,
        job: CandidateJob,
        capture: Capture,
        claimed: Capture,
        device: str,
        declined: dict[str, str],
        settled: Collection[str] = (),
    ) -> None:
        """`claimed` is `capture`, less the cases that the candidate makes no claim on.

        `declined` has its reason for each case that it refuses, by name. The `settled` cases have
        passed already, and only lend their tolerances.
        """
        self._workers, self._job, self._capture, self._claimed = workers, job, capture, claimed
        self._device, self._on_hardware = device, device != "cpu"
        self._declined = declined
        skipped = {*declined, *settled}
        self._cases = {c.name: c for c in outputs.checked_cases(claimed) if c.name not in skipped}
        # A device runs the long cases like any other. A simulator takes them last, as time allows.
        self._small = [case for case in self._cases.values() if not case.held_out]
        self._named = {case.name: case for case in outputs.bench_cases(claimed)} | self._cases
        self._unreached: set[int] = set()
        self._operations = SourceOperations(capture.operations, capture.host_operations)
        self._agreements: list[Agreement] = []
        self._notes: list[str] = []

    def on_cases(self, pool: WorkerPool, *, delivering: bool) -> None:
        """Run the small cases on the device if there is one, in the simulator and on a CPU."""
        self._notes += outputs.unclaimed(self._capture, self._claimed)
        self._notes += [
            f"{outputs.NOT_CHECKED} the case {case.name} ({outputs.sizes(case)}), which the port"
            f" refuses: {self._declined[case.name].rstrip('.')}."
            for case in outputs.checked_cases(self._claimed)
            if case.name in self._declined
            and not (case.gradient and case.name.removeprefix("gradient_") in self._declined)
        ]
        self._unknown_arguments()
        self._notes += self._on_comparator("prepare", list[str])
        small_tiles = self._workers.on_candidate(
            "lowering:has_small_tiles", bool, self._job, step="numerics"
        )
        if self._on_hardware:
            self._beside_a_gpu(pool, small_tiles=small_tiles, delivering=delivering)
        else:
            self._without_a_gpu(small_tiles=small_tiles, delivering=delivering)

    def at_bench_size(self) -> None:
        """Run the benchmark's case on the device, and then its backward pass."""
        step: Step = "benchmark"
        for case in outputs.bench_cases(self._claimed):
            arguments = self._job, without_answers([case]), step
            (run,) = self._run("on_device", list[RecordedOutputs], *arguments, step=step)
            run = self._workers.located(replace(run, case=case.name))
            found = self._on_comparator("at_bench_size", list[OutputComparison], run, step=step)
            self._agreements += self._require(found, "device", step)

    def report(self) -> Numerics:
        """Describe a check that has passed, with the sizes of the cases that were compared."""
        versions = self._workers.on_candidate("lowering:versions", dict[str, str], step="numerics")
        return Numerics(
            status="verified" if self._on_hardware else "checked",
            device=self._device,
            sha256=self._job.candidate.sha256,
            sizes=tuple(dict.fromkeys(map(outputs.sizes, self._compared_cases()))),
            agreements=tuple(self._agreements),
            notes=tuple(self._notes),
            versions=versions,
        )

    def _beside_a_gpu(self, pool: WorkerPool, *, small_tiles: bool, delivering: bool) -> None:
        """Run each size where it was compiled, and give each further check another worker."""
        shares = pool.shares(self._claimed, [*self._cases.values()])
        checks: list[tuple[int, _Check]] = [
            (number, functools.partial(NumericsCheck._on_device, cases=share))
            for number, share in shares.items()
        ]
        further: list[_Check] = [NumericsCheck._simulate]
        if small_tiles:
            further += [NumericsCheck._simulate_small_tiles, NumericsCheck._run_small_tiles]
        further.append(lambda part: part._interpret((), delivering))
        checks += enumerate(further)
        tasks = [(number, functools.partial(self._part, check)) for number, check in checks]
        for part in pool.run(self._job, self._claimed, "numerics", tasks):
            self._agreements += part._agreements
            self._notes += part._notes

    def _part(self, check: _Check, workers: LadderWorkers) -> Self:
        """Return a copy that has made one check on these workers, and holds only its findings."""
        part = copy.copy(self)
        part._workers, part._agreements, part._notes = workers, [], []
        check(part)
        return part

    def _without_a_gpu(self, *, small_tiles: bool, delivering: bool) -> None:
        began = time.monotonic()
        too_long = self._simulate()
        simulated_in = time.monotonic() - began
        if small_tiles:
            self._simulate_small_tiles()
        self._interpret(too_long, delivering)
        held_out = [case for case in self._cases.values() if case.held_out]
        self._simulate_held_out(self._job, held_out, max(_HANG, 2 * simulated_in))
        self._notes += outputs.short_of(self._capture.bench, self._compared_cases())
        if lines := ", ".join(map(str, sorted(self._unreached))):
            self._notes.append(
                f"No small case reaches the code at line {lines}, so it was not checked on them."
                " Inputs that do can be given in get_check_inputs()."
            )

    def _on_device(self, cases: list[Case]) -> None:
        arguments = self._job, without_answers(cases), "numerics"
        runs = self._run("on_device", list[RecordedOutputs], *arguments)
        self._agreements += self._require(self._compared(runs, len(cases)), "device")

    def _compared_cases(self) -> list[Case]:
        compared = {agreement.case for agreement in self._agreements}
        return [case for case in self._named.values() if case.name in compared]

    def _unknown_arguments(self) -> None:
        """Refuse a port that ignores an argument for which no value was found."""
        for case in (case for case in self._claimed.extents if case.purpose == "unknown"):
            if self._run("ignores_unknown", bool, self._job, case):
                message = (
                    f"the source reads `{case.name}`, and the port takes it and ignores it: use it,"
                    " or raise unless it is None"
                )
                raise FailureError(Failure("numerics", "mismatch", message))
            self._notes.append(
                f"{outputs.NOT_CHECKED} `{case.name}` other than None, for which no valid value was"
                " found. To check it, give one among the inputs."
            )

    def _simulate(self) -> tuple[str, ...]:
        """Run the small cases in the simulator, and return those that are too long to interpret."""
        timeouts = self._workers.timeouts
        cases, seconds, sides = self._small, timeouts.simulating, self._capture.sides
        if self._on_hardware:
            cases, seconds = hazard_cases.chosen(cases, sides), timeouts.simulating_beside_a_gpu
        arguments = self._job, without_answers(cases), self._operations, seconds
        simulation = self._run("in_simulator", Simulation, *arguments)
        gap = simulation.gap if self._on_hardware else ""
        findings = self._compared(simulation.runs, len(simulation.runs if gap else cases))
        if self._on_hardware:
            done = cases[: len(simulation.runs)]
            self._notes.append(hazard_cases.note(done, self._small, sides, gap))
        else:
            self._unreached = set(simulation.unreached)
        # The device has the last word on rounding. It cannot show the use of undefined memory.
        counted = [found for found in findings if found.poisoned] if self._on_hardware else findings
        self._agreements += self._require(counted, "simulator")
        noisy = (found for run in simulation.with_noise for found in self._compared([run], 1))
        if (simulation.with_noise or not gap) and not any(found.problem for found in noisy):
            message = "the outputs stay right when the kernels' results are replaced with noise"
            raise FailureError(Failure("numerics", "structure", message))
        return simulation.too_long

    def _simulate_held_out(self, job: CandidateJob, cases: list[Case], ample: float) -> None:
        """Simulate the held-out cases, the cheapest first, and name those that cannot be.

        One that is no larger than a small case, and does not end in `ample` seconds, hangs.
        """
        largest = max(map(hazard_cases.cost, self._small))
        seconds = self._workers.timeouts.simulating_extents
        deadline = time.monotonic() + seconds
        for case in sorted(cases, key=hazard_cases.cost):
            why, left = f"{seconds:g} s are too few to simulate it", deadline - time.monotonic()
            try:
                if left > 0:
                    self._simulate_one(job, case, left)
                    continue
            except FailureError as error:
                failure, hangs = error.failure, left >= ample and hazard_cases.cost(case) <= largest
                if failure.kind in ("memory", "unchecked"):
                    why = failure.message
                elif failure.kind == "exception" and (refusal := self._refusal(job, case)):
                    why = f"the port refuses it: {refusal.rstrip('.')}"
                elif failure.kind != "timeout" or hangs:
                    raise
            tiles = " under SMALL_TILES" if job.small_tiles else ""
            self._notes.append(
                f"{outputs.NOT_CHECKED} the case {case.name} ({outputs.sizes(case)}){tiles}: {why}."
            )

    def _refusal(self, job: CandidateJob, case: Case) -> str | None:
        """Return why the port refuses a held-out case, as it may under `SMALL_TILES` alone."""
        return self._run("declined", dict[str, str], job, without_answers([case])).get(case.name)

    def _simulate_one(self, job: CandidateJob, case: Case, seconds: float) -> None:
        arguments = job, without_answers([case]), None, seconds
        # A TPU's interpreter keeps no deadline, so the worker has one too.
        simulation = self._workers.on_candidate(
            "running:in_simulator",
            Simulation,
            *arguments,
            step="numerics",
            seconds=seconds + _GRACE,
        )
        agreements = self._require(self._compared(simulation.runs, 1), "simulator")
        if not job.small_tiles:
            self._agreements += agreements
            self._unreached -= set(simulation.entered)

    @_under_small_tiles()
    def _simulate_small_tiles(self) -> None:
        """Simulate each pass at each size under the port's `SMALL_TILES`.

        A tuned tile may hold a whole small input, which leaves the edges of blocks untried.
        Held-out cases count too if they are no larger than a small one, or are its backward pass.
        """
        by_size: dict[tuple[object, ...], Case] = {}
        sizes, most = {*map(outputs.sizes, self._small)}, max(map(hazard_cases.cost, self._small))
        for case in (*self._small, *self._cases.values()):
            if outputs.sizes(case) in sizes or hazard_cases.cost(case) <= most:
                by_size.setdefault(hazard_cases.call_of(case), case)
        job = replace(self._job, small_tiles=True)
        cases = without_answers(case for case in by_size.values() if not case.held_out)
        arguments = job, cases, self._operations, self._workers.timeouts.simulating
        runs = self._run("in_simulator", Simulation, *arguments).runs
        count = len(runs) if self._on_hardware else len(cases)
        self._require(self._compared(runs, count), "simulator")
        self._simulate_held_out(job, [case for case in by_size.values() if case.held_out], math.inf)

    @_under_small_tiles()
    def _run_small_tiles(self) -> None:
        """Run each pass once on the device, under the port's `SMALL_TILES`."""
        passes = {(case.entry, bool(case.gradient)): case for case in reversed(self._small)}
        if cases := without_answers(passes.values()):
            job = replace(self._job, small_tiles=True)
            runs = self._run("on_device", list[RecordedOutputs], job, cases, "numerics")
            self._require(self._compared(runs, len(cases)), "device")

    def _interpret(self, too_long: Sequence[str], delivering: bool) -> None:
        """Run the port as a user would on a CPU, with jit and without."""
        job = self._job
        cases, eager = self._small, outputs.eager_cases(self._claimed)
        if self._on_hardware:
            cases, eager = cases[:1], []
        elif targets()[job.target].platform == "tpu":  # its simulator is the same interpreter
            # It does not launch an empty grid, and the delivered test will.
            cases = [case for case in cases if case.purpose in ("example", "given")]
        elif left := [case.name for case in cases[1:] if case.name in too_long]:
            cases = [case for case in cases if case.name not in left]
            self._notes.append(
                f"Too long for Pallas's interpreter, so only simulated: {', '.join(left)}."
            )

        def run(jitted: list[Case], plain: list[Case]) -> None:
            arguments = job, without_answers(jitted), without_answers(plain)
            runs = self._run("in_interpreter", list[RecordedOutputs], *arguments)
            found = self._compared(runs, len(jitted) + len(plain))
            self._agreements += self._require(found, "interpreter")

        try:
            run(cases, [])
        except FailureError as error:
            failure = error.failure
            if self._on_hardware and _GPU_ALONE in failure.message:
                self._notes.append(f"The port cannot run on a CPU: its {_GPU_ALONE}.")
                return
            doubtful = not delivering and failure.kind in ("mismatch", "exception")
            if not (doubtful and self._run("is_same_on_cpu", bool, job, without_answers(cases))):
                raise
            self._notes.append(f"It is right as a GPU runs it, but not on a CPU: {failure.message}")
            return
        run([], eager)

    def _compared(self, runs: Sequence[RecordedOutputs], count: int) -> list[OutputComparison]:
        """Compare the outputs of `count` distinct calls."""
        if len({(run.case, run.jit) for run in runs}) != count:
            raise FailureError(Failure("numerics", "unchecked", "some cases were not run"))
        located = [self._workers.located(run) for run in runs]
        return self._on_comparator("under_pytest", list[OutputComparison], located) if runs else []

    def _require(
        self, found: list[OutputComparison], run: _Run, step: Step = "numerics"
    ) -> list[Agreement]:
        """Raise for the first output that differs, or return how close each came under jit."""
        for finding in (finding for finding in found if finding.problem):
            where = f"on the {self._device}" if run == "device" else f"in the {run}"
            where += "" if finding.jit else ", without jit"
            message = f"{where}, {finding.output} {finding.problem}"
            evidence = {
                "run": run,
                "error": f"{finding.error:.3g}",
                "tolerance": f"{finding.allowed:.3g}",
                "failing cases": ", ".join(dict.fromkeys(f.case for f in found if f.problem)),
            }
            with outputs.naming(self._named[finding.case]):
                raise FailureError(Failure(step, "mismatch", message, evidence=evidence))
        return [
            Agreement(f.case, f.output, run, f.error, f.allowed, f.used) for f in found if f.jit
        ]

    def _run(self, function: str, result: Any, *args: object, step: Step = "numerics") -> Any:
        return self._workers.on_candidate(f"running:{function}", result, *args, step=step)

    def _on_comparator(
        self, function: str, result: Any, *args: object, step: Step = "numerics"
    ) -> Any:
        return self._workers.on_comparator(function, result, self._claimed, *args, step=step)
