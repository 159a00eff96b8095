"""Tunes every kernel of a port at once, and says which schedules are worth checking."""

import contextlib
import functools
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from max_evol.compiler import build
from max_evol.compiler.ir.program import Program, launches
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Schedule, TargetName
from max_evol.failure import FailureError
from max_evol.tools.search.launches.kernel_search import KernelSearch
from max_evol.tools.search.launches.rounds import KernelGenomes, KernelTimer, Rounds, TimedRound
from max_evol.tools.search.launches.space import KernelSpace, written
from max_evol.tools.search.records import StopReason


@dataclass(frozen=True)
class LaunchOptions:
    """What the tuning of one port is given."""

    seconds: float
    training: bool  # whether a training step is timed, and not `forward`
    cases: Sequence[str]  # a schedule must fit on chip in each, and the last is the one timed
    shared_memory: int
    autotuned: Collection[str] = ()  # the prefixes that start from the best of the source's configs
    recalled: Sequence[Mapping[str, Number]] = ()  # the winners of earlier runs
    seed: int = 0


@dataclass(frozen=True)
class TunedLaunches:
    """The outcome of tuning. No schedule in it has been checked."""

    combined: Schedule  # each kernel's best, which may never have run together
    # Each has some of those changes, and all have every one: one is right if one kernel is wrong.
    parts: tuple[Schedule, ...]
    timed: tuple[TimedRound, ...]
    tried: dict[str, int]  # the kernels' candidates, by verdict
    stopped: StopReason | Literal["failed"]
    problems: tuple[str, ...]  # what cut it short, or kept a schedule from being tried


def has_several_kernels(program: Program) -> bool:
    return len({launch.prefix for launch in launches(program)}) > 1


def prefixes_run_in(program: Program, case: str) -> list[str]:
    """Return the prefixes of the kernels that a traced call launches."""
    return list(dict.fromkeys(each.prefix for each in launches(program) if case in each.hints))


def tune_launches(
    program: Program,
    target: TargetName,
    start: Schedule,
    timer: KernelTimer,
    options: LaunchOptions,
    progress: Callable[[str], object] = str,
) -> TunedLaunches:
    """Search from `start`. After Ctrl-C or the loss of the device, return what has been found."""
    began = time.monotonic()
    start = replace(start, values=start.values | build.completed(program, start, target).values)
    seeds, searches = build.backend(target).seeds(program), list[KernelSearch]()
    for prefix in prefixes_run_in(program, options.cases[-1]):
        space = KernelSpace(program, target, start, prefix, options.cases, options.shared_memory)
        own = [] if prefix in options.autotuned else seeds
        searches.append(KernelSearch(space, options.recalled, own, options.seed + len(searches)))
    write = functools.partial(written, program, target=target)
    rounds = Rounds(searches, start, write, timer, training=options.training)

    def report() -> None:
        progress(f"round {rounds.count} of tuning each kernel, best {rounds.best_ms:.4g} ms")

    stopped: StopReason | Literal["failed"] = "interrupted"
    problems = []
    try:
        with contextlib.suppress(KeyboardInterrupt):
            stopped = rounds.run(options.seconds - (time.monotonic() - began), report)
    except FailureError as error:
        stopped = "failed"
        problems.append(error.failure.message)
    best = {search: search.best for search in searches if search.best != search.space.start}
    return TunedLaunches(
        rounds.schedule(best),
        tuple(map(rounds.schedule, _parts(best))),
        tuple(rounds.results),
        rounds.tried,
        stopped,
        (*problems, *(min(search.problems) for search in searches if search.problems)),
    )


def _parts(best: KernelGenomes) -> list[KernelGenomes]:
    """Split the changes into the one that saves most, and the rest."""
    if len(best) < 2:
        return []
    most = max(best, key=lambda search: search.ms(search.space.start) - search.ms(best[search]))
    return [{most: best[most]}, {search: best[search] for search in best if search is not most}]
