"""More workers for one candidate, so that its sizes are traced and compiled side by side."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

import psutil

from max_evol.capture.records import Capture, Case
from max_evol.failure import FailureError, Step
from max_evol.tools.executors.worker import Limits
from max_evol.tools.verify import outputs
from max_evol.tools.verify.hazard_cases import call_of
from max_evol.tools.verify.records import CandidateJob
from max_evol.tools.verify.workers import LadderWorkers

type _Task[T] = tuple[int, Callable[[LadderWorkers], T]]  # with the number of its worker
type _Queue[T] = list[tuple[Callable[[LadderWorkers], T], Future[T]]]

_MOST_WORKERS = 8
_BYTES_EACH = 3 << 30
_BACKWARD_COST = 3  # a forward pass is 1
_SAMPLE_SECONDS, _POLL_SECONDS = 0.2, 0.05
_UNFIT = ("memory", "unavailable")  # failures that say more about a helper than about its port


def affordable_workers(most: int | None) -> int:
    """Return how many workers the idle cores and the free memory allow. Each also has threads."""
    busy = psutil.cpu_percent(_SAMPLE_SECONDS) / 100
    cores = len(os.sched_getaffinity(0)) * (1 - busy)
    memory = min(psutil.virtual_memory().available, Limits().memory)
    limits = most or _MOST_WORKERS, _MOST_WORKERS, int(cores * 2 / 3), memory // _BYTES_EACH
    return max(1, min(limits))


class WorkerPool:
    """The ladder's own worker, which has the number 0, and its helpers."""

    def __init__(self, lead: LadderWorkers, size: int) -> None:
        self._lead = lead
        self._helpers = {number: lead.helper(number) for number in range(1, size)}
        self._size = size

    def close(self) -> None:
        """End the helpers, which hold memory on the card. A later task starts its own again."""
        for helper in self._helpers.values():
            helper.end_candidate()

    def shares(self, claimed: Capture, cases: Sequence[Case]) -> dict[int, list[Case]]:
        """Return the cases by worker. One size always goes to the worker that has compiled it."""
        owners, found = _owners(claimed, self._size), dict[int, list[Case]]()
        for case in cases:
            found.setdefault(owners.get(call_of(case), 0), []).append(case)
        return found

    def run[T](
        self, job: CandidateJob, claimed: Capture, step: Step, tasks: Sequence[_Task[T]]
    ) -> list[T]:
        """Return the tasks' results, or raise the failure of the earliest.

        The lead must have imported `job`. It also takes what a helper was unfit for.
        """
        futures: list[Future[T]] = [Future() for _ in tasks]
        queues: dict[int, _Queue[T]] = {}
        for (number, task), future in zip(tasks, futures, strict=True):
            queues.setdefault(number % self._size, []).append((task, future))
        own, device = queues.pop(0, []), _device(self._lead, job, step)

        def assist(helper: LadderWorkers, queue: _Queue[T]) -> None:
            try:
                with helper.running(job, step, on_hardware=device != "cpu"):
                    if _device(helper, job, step) == device:
                        # A port that keeps something from its first call must show that here too.
                        first = outputs.without_answers(claimed.cases[:1])
                        helper.on_candidate("lowering:check_shapes", None, job, first, step=step)
                        _work_off(helper, queue, leaving=_UNFIT)
            except FailureError:
                helper.end_candidate()

        with ThreadPoolExecutor(_MOST_WORKERS) as threads:
            helping = [threads.submit(assist, self._helpers[n], q) for n, q in queues.items()]
            try:
                _work_off(self._lead, own)  # on this thread, so that Ctrl-C reaches it
                for each in helping:
                    each.result()
            except BaseException:
                while wait(helping, _POLL_SECONDS).not_done:  # a task may start its helper again
                    self.close()
                raise
        return [
            future.result() if future.done() else task(self._lead)
            for (_, task), future in zip(tasks, futures, strict=True)
        ]


def _device(workers: LadderWorkers, job: CandidateJob, step: Step) -> str:
    return workers.on_candidate("lowering:device", str, job.target, job.chip, step=step)


def _work_off[T](workers: LadderWorkers, queue: _Queue[T], leaving: Sequence[str] = ()) -> None:
    for task, future in queue:
        try:
            future.set_result(task(workers))
        except FailureError as error:
            if error.failure.kind not in leaving:
                future.set_exception(error)
            return


def _owners(capture: Capture, size: int) -> dict[tuple[object, ...], int]:
    """Give each size and pass to the worker with the least work. The lead has the benchmark's."""
    loads, owners = [0] * size, dict[tuple[object, ...], int]()
    bench = outputs.bench_cases(capture)
    backward_first = sorted(outputs.checked_cases(capture), key=lambda case: not case.gradient)
    for at, case in enumerate((*bench, *backward_first)):
        if call_of(case) not in owners:
            owner = owners[call_of(case)] = 0 if at < len(bench) else loads.index(min(loads))
            loads[owner] += _BACKWARD_COST if case.gradient else 1
    return owners
