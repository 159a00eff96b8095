"""Runs rounds side by side. A round is one port, with a new candidate for each of its kernels."""

import ast
import functools
import statistics
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Protocol

from max_evol.compiler.schedule import Schedule
from max_evol.failure import Failure, FailureError
from max_evol.tools.search import genomes
from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.launches.kernel_search import KernelSearch
from max_evol.tools.search.launches.side_costs import assign_side_costs
from max_evol.tools.search.launches.space import named_in
from max_evol.tools.search.records import StopReason, sha256

type KernelGenomes = dict[KernelSearch, Genome]

_POLL_SECONDS = 0.05
_GRACE = 2  # times the budget, which the first candidates may take
_NEGLIGIBLE = 0.01  # a kernel with less of the whole time is not worth a failed round
_NOISE = 0.005  # of the whole time
_START_TIMINGS = 2  # the second finds it compiled
_LATEST = 90  # rounds, from which side costs are fitted
_PATIENCE = 150  # rounds in a row that may bring no gain
_BLANKS = 20  # tries in a row that may find nothing new to build


class KernelTimer(Protocol):
    """What tuning needs of the hardware."""

    @property
    def workers(self) -> int: ...

    def kernel_times(self, code: str, *, training: bool) -> dict[str, float]:
        """Return the milliseconds of each kernel, by name, or raise FailureError."""

    def interrupt(self) -> None: ...


@dataclass(frozen=True)
class _Round:
    genomes: KernelGenomes  # of every kernel
    new: tuple[KernelSearch, ...]  # those whose genome is on trial. None are in the first round
    code: str
    began: float


@dataclass(frozen=True)
class TimedRound:
    """A port that has run, with the milliseconds of each of its kernels."""

    schedule: Schedule
    sha256: str
    kernel_ms: Mapping[str, float]

    @property
    def ms(self) -> float:
        return sum(self.kernel_ms.values())


class Rounds:
    """Keeps a timer's workers busy with the searches' candidates. Nothing here checks a result."""

    def __init__(
        self,
        searches: Sequence[KernelSearch],
        start: Schedule,
        write: Callable[[Schedule], str],
        timer: KernelTimer,
        *,
        training: bool,
    ) -> None:
        self.searches = searches
        self.count = 0  # of the rounds that have ended
        self.results: list[TimedRound] = []
        self._start, self._write, self._timer, self._training = start, write, timer, training
        self._running: dict[Future[dict[str, float]], _Round] = {}
        self._retries: deque[KernelGenomes] = deque([{}])
        self._start_times = self._start_failures = 0
        self._assignments: list[KernelGenomes] = []
        self._rest_ms: list[float] = []  # outside the kernels
        self._durations: list[float] = []
        self._last_gain = self._blanks = 0

    @property
    def tried(self) -> dict[str, int]:
        """The kernels' candidates, by verdict."""
        return dict(sum((search.tried for search in self.searches), Counter[str]()))

    @property
    def best_ms(self) -> float:
        return min((each.ms for each in self.results), default=0.0)

    def schedule(self, chosen: Mapping[KernelSearch, Genome]) -> Schedule:
        values = dict(self._start.values)
        for search, genome in chosen.items():
            values |= genomes.to_values(search.space.knobs, genome)
        return replace(self._start, values=values)

    def run(self, seconds: float, progress: Callable[[], object]) -> StopReason:
        """Raise FailureError if the start cannot be timed, or the device is lost."""
        began = time.monotonic()
        with ThreadPoolExecutor(workers := self._timer.workers, "launch-tuning") as pool:
            try:
                while True:
                    self._collect(0 if len(self._running) < workers else _POLL_SECONDS, progress)
                    spent = time.monotonic() - began
                    if spent > seconds * (1 if self._can_compare() else _GRACE):
                        return "budget"
                    if reason := self._reason_to_begin_none(seconds - spent):
                        if not self._running:
                            return reason
                        wait(self._running, _POLL_SECONDS, FIRST_COMPLETED)
                    elif len(self._running) < workers:
                        self._begin(pool)
            finally:
                while wait(self._running, 0).not_done:
                    self._timer.interrupt()
                    wait(self._running, _POLL_SECONDS)

    @functools.cached_property
    def _start_code(self) -> str:
        return self._write(self.schedule({search: search.space.start for search in self.searches}))

    def _can_compare(self) -> bool:
        return bool(self._start_times and self.tried.get("timed"))

    def _reason_to_begin_none(self, seconds_left: float) -> StopReason | None:
        if self._retries and not self._retries[0]:
            return None
        if self._can_compare() and seconds_left < statistics.median(self._durations[-20:]):
            return "budget"
        if self.count - self._last_gain > _PATIENCE:
            return "stalled"
        if self._retries or any(search.retries for search in self.searches):
            return None
        return "exhausted" if self._blanks >= _BLANKS or not self._open_searches() else None

    def _open_searches(self) -> list[KernelSearch]:
        """Return those with candidates left, whose kernels take a share of the time."""
        least = _NEGLIGIBLE * self.best_ms
        running = (each for each in self.searches if each.own_ms or not self.results)
        worthy = [each for each in running if not each.exhausted and each.ms(each.best) >= least]
        return [search for search in self.searches if search.retries or search in worthy]

    def _begin(self, pool: ThreadPoolExecutor) -> None:
        if self._retries:
            new = self._retries.popleft()
        else:
            proposed = ((search, search.propose()) for search in self._open_searches())
            new = {search: genome for search, genome in proposed if genome is not None}
            self._blanks = 0 if new else self._blanks + 1
            if not new:
                return
        chosen = {search: search.best if new else search.space.start for search in self.searches}
        chosen |= new
        try:
            code = self._write(self.schedule(chosen)) if new else self._start_code
        except FailureError as error:
            self._fail(_Round(chosen, tuple(new), "", 0.0), error.failure)
            return
        job = pool.submit(self._timer.kernel_times, code, training=self._training)
        self._running[job] = _Round(chosen, tuple(new), code, time.monotonic())

    def _collect(self, seconds: float, progress: Callable[[], object]) -> None:
        done, _ = wait(self._running, seconds, FIRST_COMPLETED)
        for job in [job for job in self._running if job in done]:
            ended = self._running.pop(job)
            self.count += 1
            try:
                self._record(ended, job.result())
            except FailureError as error:
                self._fail(ended, error.failure)
            progress()

    def _record(self, ended: _Round, times: Mapping[str, float]) -> None:
        spaces, before = [s.space for s in self.searches], [s.best for s in self.searches]
        owners = {name: named_in(name, spaces) for name in times}
        for search, genome in ended.genomes.items():
            if own := sum(ms for name, ms in times.items() if search.space in owners[name]):
                search.timed(genome, own)
        if ended.new or not self._start_times:
            self._durations.append(time.monotonic() - ended.began)
        if not ended.new:
            # Every gain is judged against the start, so one disturbed timing of it is not enough.
            self._start_times += 1
            self._retries.extendleft([{}] * (self._start_times < _START_TIMINGS))
        self._rest_ms.append(sum(ms for name, ms in times.items() if not owners[name]))
        self._assignments.append(ended.genomes)
        self.results.append(TimedRound(self.schedule(ended.genomes), sha256(ended.code), times))
        latest = slice(-_LATEST, None)
        assign_side_costs(self._assignments[latest], self._rest_ms[latest], _NOISE * self.best_ms)
        for search, earlier in zip(self.searches, before, strict=True):
            if search.ms(search.best) * (1 + _NOISE) < search.ms(earlier):
                self._last_gain, self._blanks = self.count, 0

    def _fail(self, ended: _Round, failure: Failure) -> None:
        """Blame the kernel at fault, or halve the suspects. The others' candidates run again."""
        self._start_failures += not ended.new
        if failure.kind == "unavailable" or self._start_failures > 1:
            raise FailureError(failure)
        suspects = self._suspects(ended, failure)
        for search in ended.new:
            if search not in suspects:
                search.retries.append(ended.genomes[search])
        if len(suspects) == 1:
            suspects[0].failed(ended.genomes[suspects[0]], failure)
        elif suspects:
            halves = suspects[::2], suspects[1::2]
            self._retries += ({search: ended.genomes[search] for search in h} for h in halves)
        else:  # the start, which another process may have kept from the card's memory
            self._retries.appendleft({})

    def _suspects(self, ended: _Round, failure: Failure) -> list[KernelSearch]:
        named = named_in(_place(ended.code, failure), [search.space for search in self.searches])
        if suspects := [search for search in ended.new if search.space in named]:
            return suspects
        # An overflow names no kernel. A wrong guess costs one candidate, and halving many rounds.
        needs = {search: search.space.smem_bytes(ended.genomes[search]) for search in ended.new}
        if failure.kind == "on_chip_memory" and any(needs.values()):
            return [max(needs, key=needs.__getitem__)]
        return list(ended.new)


def _place(code: str, failure: Failure) -> str:
    """Return a failure's message, and the text of the port's function in which it arose."""
    line, lines = failure.line or 0, code.split("\n")
    spans = ((node.lineno, node.end_lineno or 0) for node in ast.parse(code).body) if line else ()
    inside = ("\n".join(lines[first - 1 : last]) for first, last in spans if first <= line <= last)
    return "\n".join([failure.message, *inside])
