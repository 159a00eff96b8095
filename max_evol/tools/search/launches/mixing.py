"""Chooses a back end for each kernel, from the times of a port on each."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from max_evol.compiler.ir.program import Program, launches
from max_evol.compiler.schedule import Schedule
from max_evol.compiler.targets import Mix
from max_evol.tools.bench.records import kernel_in
from max_evol.tools.search.launches.space import prefix_of

_CLEARLY = 1.05  # times as fast as on the main back end
_NOISE = 0.005  # of a call's time


@dataclass(frozen=True)
class TimedPort:
    """A schedule with a value for every knob, and its kernels' milliseconds in each call."""

    schedule: Schedule
    calls: Sequence[Mapping[str, float]]


def mixed_schedule(
    program: Program, mix: Mix, main: TimedPort, other: TimedPort
) -> Schedule | None:
    """Return `main` with the kernels that are clearly faster in `other`, if only some of them are.

    Each call counts alike, so a short forward pass is not lost in a long training step.
    """
    prefixes = {launch.kernel.name: launch.prefix for launch in launches(program)}
    ours, theirs = Counter[str](), Counter[str]()
    for own, rival in zip(main.calls, other.calls, strict=True):
        whole = sum(own.values()) * len(main.calls)
        for times, shares in ((own, ours), (rival, theirs)) if own and rival else ():
            for name, ms in times.items():
                if kernel := kernel_in(name, prefixes):
                    shares.update({prefixes[kernel]: ms / whole})
    moved = [
        prefix
        for prefix, share in ours.items()
        if 0 < theirs[prefix] < min(share / _CLEARLY, share - _NOISE)
    ]
    if not 0 < len(moved) < len(ours):
        return None

    def is_moved(knob: str) -> bool:
        return prefix_of(knob, prefixes.values()) in moved

    values = {knob: value for knob, value in main.schedule.values.items() if not is_moved(knob)}
    values |= {knob: value for knob, value in other.schedule.values.items() if is_moved(knob)}
    return replace(main.schedule, values=values | {prefix + mix.knob: True for prefix in moved})
