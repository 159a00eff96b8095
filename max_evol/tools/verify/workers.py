"""The two processes behind a ladder: one runs the candidate, the other compares its outputs."""

import contextlib
import copy
import functools
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from max_evol.capture.records import Capture
from max_evol.failure import FailureError, Step
from max_evol.tools.executors.worker import Worker
from max_evol.tools.verify.records import CandidateJob, RecordedOutputs

_PACKAGE = "max_evol.tools.verify"
_MEMORY_WITHOUT_A_GPU = 3 << 30  # bytes: only the small cases are run


@dataclass(frozen=True)
class LadderTimeouts:
    """How many seconds a candidate may take at each stage."""

    importing: float = 20.0
    compiling: float = 120.0
    assembling: float = 600.0  # compiling to machine code with no card
    running: float = 300.0
    simulating: float = 120.0
    simulating_beside_a_gpu: float = 15.0  # there it only adds the search for hazards
    simulating_extents: float = 60.0  # all of them. What is left over is named as not checked


class LadderWorkers:
    """Calls this package's functions in either process, and keeps the answers from candidates."""

    def __init__(
        self, capture: Capture, candidate: Worker, workdir: Path, timeouts: LadderTimeouts
    ) -> None:
        self.timeouts = timeouts
        self._candidate, self._workdir = candidate, workdir
        files = [case.reference_file for case in (*capture.cases, capture.bench)]
        self._reference_folders = [Path(file).parent for file in files if file]
        # Its files hold the answers, so they lie where no ladder's candidates can see them.
        scratch = (self._reference_folders or [workdir])[0] / f"comparator-{uuid.uuid4().hex}"
        self._comparator = Worker("plain", scratch)
        self._hiding = False

    def start(self) -> None:
        self._candidate.start()
        self._comparator.start()

    def close(self) -> None:
        self._candidate.close()
        self._comparator.close()
        shutil.rmtree(self._comparator.scratch, ignore_errors=True)

    def helper(self, number: int) -> Self:
        """Return the same comparator with another process for candidates."""
        other, scratch = copy.copy(self), self._workdir / f"helper{number}"
        other._candidate = Worker("candidate", scratch, limits=self._candidate.limits)
        other._hiding = False
        return other

    def end_candidate(self) -> None:
        self._candidate.close()

    @property
    def candidate(self) -> Worker:
        """The candidates' process, from which the reference outputs are hidden."""
        if not self._hiding:
            self._candidate.hide(self._reference_folders)
            self._hiding = True
        return self._candidate

    def start_comparator(self) -> None:
        """Let the comparator import its libraries while the candidate's worker is busy."""
        self._comparator.start()

    @contextlib.contextmanager
    def running(self, job: CandidateJob, step: Step, *, on_hardware: bool) -> Iterator[None]:
        """Import a candidate for one step, and afterwards delete the outputs that it has saved.

        A failure in the block is given the candidate's file, which must not have changed.
        """
        if not on_hardware:
            self._candidate.restrict(_MEMORY_WITHOUT_A_GPU)
        self._candidate.refresh()
        try:
            self._import(job, step)
            yield
            job.candidate.read(step)
        except FailureError as error:
            raise FailureError(replace(error.failure, file=job.candidate.path)) from None
        finally:
            for file in self._candidate.scratch.glob("*.output"):
                with contextlib.suppress(OSError):
                    file.unlink()

    def on_candidate(
        self, function: str, result: Any, *args: object, step: Step, seconds: float | None = None
    ) -> Any:
        """Call "module:function" in the candidate's worker, in `seconds` or the step's limit."""
        timeouts = self.timeouts
        timeout = timeouts.compiling if step in ("compile", "shapes") else timeouts.running
        target = f"{_PACKAGE}.{function}"
        return self.candidate.call(target, result, *args, step=step, timeout=seconds or timeout)

    def on_comparator(self, function: str, result: Any, *args: object, step: Step) -> Any:
        """Call a function of `comparator`. If it fails, the candidate is unchecked, not wrong."""
        try:
            target = f"{_PACKAGE}.comparator:{function}"
            return self._comparator.call(target, result, *args, step=step)
        except FailureError as error:
            if error.failure.kind in ("unchecked", "unavailable"):
                raise
            message = f"the outputs could not be compared: {error.failure.message}"
            raise FailureError(replace(error.failure, kind="unchecked", message=message)) from None

    def located(self, run: RecordedOutputs) -> RecordedOutputs:
        """Fill in the folder of some outputs, for which a candidate's word is not taken."""
        return replace(run, folder=str(self._candidate.scratch))

    def _import(self, job: CandidateJob, step: Step) -> None:
        call = functools.partial(self.candidate.call, step=step)
        call(f"{_PACKAGE}.lowering:device", str, job.target, job.chip)  # not charged to the import
        try:
            call(f"{_PACKAGE}.lowering:import_module", None, job, timeout=self.timeouts.importing)
        except FailureError as error:
            message = f"while it was being imported: {error.failure.message}"
            raise FailureError(replace(error.failure, message=message)) from None
