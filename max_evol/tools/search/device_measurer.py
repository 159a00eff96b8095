"""Measures candidates on a GPU: warm workers compile side by side, and are timed in turn."""

import contextlib
import math
import os
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import psutil

from max_evol.capture import data
from max_evol.capture.records import Capture
from max_evol.compiler.analysis.cost import WorkCount
from max_evol.compiler.schedule import TargetName
from max_evol.failure import Failure, FailureError
from max_evol.tools.bench.records import Card, Measurement
from max_evol.tools.bench.session import SCREEN_ROUNDS, Bench, BenchTimeouts, Entry
from max_evol.tools.search.final_ranking import FINALISTS
from max_evol.tools.search.records import sha256
from max_evol.tools.verify.ladder import Ladder, LadderTimeouts
from max_evol.tools.verify.records import CandidateFile, Numerics

# With more workers than this, candidates only queue for the card.
_MOST_WORKERS = 12
_GIB = 1 << 30
# A compilation is given up at this many times the usual one, within these bounds in seconds.
_SLOW_COMPILE, _COMPILE_SECONDS = 8, (15.0, 120.0)
_LEAST_ROUND_SECONDS = 3.0
_PROFILE_SECONDS = 15.0
_LADDER_RUN_SECONDS = 90.0  # a hung check shares the card with the timings for this long


class DeviceMeasurer:
    """The `Measurer` for a GPU on this machine. Each worker has a ladder of its own."""

    card: Card
    workers: int

    def __init__(
        self,
        capture: Capture,
        target: TargetName,
        folder: Path,
        bench: Bench,
        work: WorkCount | None,
        workers: int | None = None,
        *,
        delivering: bool = True,
        checking: bool = True,
    ) -> None:
        """Without `checking`, no worker is set aside for checks."""
        self.card = bench.card
        self.workers = workers or _affordable_workers(capture, bench.free_memory())
        self._bench = bench
        self._work = work
        self._modules = folder / "modules"
        self._file_name = f"{capture.name}_pallas.py"
        # A ladder's first check takes seconds to load the references, so a few are kept for checks.
        checkers = min(FINALISTS, self.workers // 3) if checking else 0
        patience = LadderTimeouts(running=_LADDER_RUN_SECONDS)
        self._ladders = [
            Ladder(capture, target, folder / f"worker{n}", patience=patience, delivering=delivering)
            for n in range(self.workers + checkers)
        ]
        self._checkers = self._ladders[self.workers :]
        self._idle = list(self._ladders)
        self._lock = threading.Lock()
        self._timed_on: dict[str, Ladder] = {}
        self._reports: dict[str, Numerics] = {}
        self._durations: list[float] = []

    def __enter__(self) -> Self:
        return self.start()

    def start(self) -> Self:
        try:
            for ladder in self._ladders:
                (ladder if ladder in self._checkers else ladder.worker).start()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        for ladder in self._ladders:
            ladder.close()

    def time(self, code: str, cutoff_ms: float) -> Measurement:
        round_seconds = _LEAST_ROUND_SECONDS + 0.1 * cutoff_ms  # a hundred calls more
        seconds = self._compile_seconds()
        patience = BenchTimeouts(seconds, round_seconds, cutoff_ms, drops_spills=True)
        began = time.monotonic()
        with self._worker_slot(code, checking=False) as (ladder, module):
            (result,) = self._bench.compare([self._entry(module, ladder)], SCREEN_ROUNDS, patience)
        if isinstance(result, Failure):
            raise FailureError(result)
        self._durations.append(time.monotonic() - began)
        self._timed_on[module.sha256] = ladder
        return result

    def kernel_times(self, code: str, *, training: bool) -> dict[str, float]:
        """Return the milliseconds of each kernel in a training step, or else in `forward`."""
        patience = BenchTimeouts(self._compile_seconds(), _PROFILE_SECONDS)
        began = time.monotonic()
        with self._worker_slot(code, checking=False) as (ladder, module):
            times = self._bench.kernel_times(
                Path(module.path),
                sha256=module.sha256,
                training=training,
                worker=ladder.worker,
                patience=patience,
            )
        if module.sha256 not in self._timed_on:  # or it needed no compiling
            self._durations.append(time.monotonic() - began)
        self._timed_on[module.sha256] = ladder
        return times

    def check(self, code: str) -> None:
        with self._worker_slot(code, checking=True) as (ladder, module):
            ladder.syntax(module)
            ladder.lint(module)
            ladder.compile(module, quick=True)
            ladder.recheck(module)

    def verify(self, code: str) -> None:
        with self._worker_slot(code, checking=True) as (ladder, module):
            small, large = ladder.verify(module), ladder.recheck(module)
        self._reports[module.sha256] = small.joined(large)

    def report(self, module_sha256: str) -> Numerics | None:
        """Return what the ladder found, for a module that was verified here."""
        return self._reports.get(module_sha256)

    def compare(self, codes: Sequence[str]) -> list[Measurement | Failure]:
        # Warm workers first: one that was interrupted would have to start its process again.
        free = sorted(self._ladders, key=lambda ladder: ladder.worker.pid is None)
        entries = []
        for module in map(self._save, codes):
            home = self._timed_on.get(module.sha256)
            ladder = home if home in free and home.worker.pid else (free or self._ladders)[0]
            free = [other for other in free if other is not ladder]
            entries.append(self._entry(module, ladder))
        return self._bench.compare(entries)

    def interrupt(self) -> None:
        with self._lock:
            busy = [ladder for ladder in self._ladders if ladder not in self._idle]
        for ladder in busy:
            ladder.close()

    def _compile_seconds(self) -> float:
        least, most = _COMPILE_SECONDS
        usual = statistics.median(self._durations[-50:] or [most])
        return min(max(_SLOW_COMPILE * usual, least), most)

    @contextlib.contextmanager
    def _worker_slot(self, code: str, *, checking: bool) -> Iterator[tuple[Ladder, CandidateFile]]:
        module = self._save(code)
        with self._lock:
            suited = (one for one in reversed(self._idle) if (one in self._checkers) == checking)
            ladder = next(suited, self._idle[-1])  # the last to be used is the warmest
            if not checking and (home := self._timed_on.get(module.sha256)) in self._idle:
                ladder = home or ladder  # which has compiled it already
            self._idle.remove(ladder)
        try:
            yield ladder, module
        except FailureError as error:
            # The file is deleted with the run, and the code is in kernel_db.
            raise FailureError(replace(error.failure, file=None)) from None
        finally:
            with self._lock:
                self._idle.append(ladder)

    def _entry(self, module: CandidateFile, ladder: Ladder) -> Entry:
        return Entry(Path(module.path), module.sha256, self._work, ladder.worker)

    def _save(self, code: str) -> CandidateFile:
        digest = sha256(code)
        path = self._modules / digest[:16] / self._file_name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(code.encode())
        except OSError as error:
            message = f"cannot write {path}: {error.strerror}. Free space, then `max-evol resume`"
            raise FailureError(Failure("evolve", "unavailable", message)) from error
        return CandidateFile(str(path.resolve()), digest)


def _affordable_workers(capture: Capture, free_on_card: int) -> int:
    """Return how many workers the cores, the host's memory and the card's can hold.

    Each has a CUDA context and its own copies of the benchmark's inputs and outputs.
    """
    case = capture.bench
    arrays = data.leaves([*case.args, *case.kwargs.values()]) + data.leaves(case.outputs)
    size = sum(math.prod(array.shape) * data.dtype_named(array.dtype).itemsize for array in arrays)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    on_card = free_on_card // 2 // (_GIB + 4 * size)
    on_host = psutil.virtual_memory().available // 2 // (2 * _GIB + 3 * size)
    return max(1, min(_MOST_WORKERS, (cores or 1) * 3 // 4, on_card, on_host))
