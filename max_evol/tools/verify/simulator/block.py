"""One block of a Mosaic GPU kernel: its warpgroups, barriers and shared memory.

Asynchronous work is done at once. Vector clocks then tell whether the program has waited for it,
so a missing wait is found whichever way the hardware would have ordered things.
"""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import numpy as np

from max_evol.tools.verify.simulator.evaluate import HazardError

# For each agent (a warpgroup, one of its queues, or a barrier), how much of its work is known done.
type Clock = Counter[Hashable]


@dataclass
class SharedAccess:
    """A read or a write of shared memory, and who makes it at what point of their work."""

    agent: Hashable
    epoch: int
    what: str  # such as "a wgmma"
    writes: bool
    asynchronous: bool
    footprint: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    fenced: bool = False  # by commit_smem


class SharedBuffer:
    """An allocation in shared memory."""

    def __init__(self, array: np.ndarray) -> None:
        self.data, self.shape, self.dtype = array.flatten(), array.shape, array.dtype
        self.history: list[SharedAccess] = []

    def __str__(self) -> str:
        return f"shared memory ({self.dtype.name}{list(self.shape)})"

    def touch(self, offsets: np.ndarray, access: SharedAccess, clock: Clock) -> None:
        """Record an access, or raise if it is not ordered after an earlier one that conflicts."""
        access.footprint = np.zeros(self.data.size, bool)
        access.footprint[offsets] = True
        verb = "writes" if access.writes else "reads"
        for earlier in self.history:
            if not (earlier.footprint & access.footprint).any():
                continue
            if (earlier.writes or access.writes) and clock[earlier.agent] < earlier.epoch:
                doing = "writing" if earlier.writes else "reading"
                message = f"{access.what} {verb} {self}, which {earlier.what} may still be {doing}"
                raise HazardError("race", f"{message}: a wait is missing")
            unfenced = earlier.writes and not (earlier.asynchronous or earlier.fenced)
            if unfenced and access.asynchronous and not access.writes:
                message = f"{access.what} reads {self} with no commit_smem since it was written"
                raise HazardError("race", message)
            if access.writes or (earlier.agent == access.agent and not earlier.writes):
                earlier.footprint &= ~access.footprint
        self.history = [*(earlier for earlier in self.history if earlier.footprint.any()), access]


class ReductionScratch(SharedBuffer):
    def __init__(self) -> None:
        super().__init__(np.zeros(1))

    def __str__(self) -> str:
        return "Mosaic's one scratch buffer for reductions across warps"


class RegisterBuffer(SharedBuffer):
    """A warpgroup's own registers. Only a wgmma, whose accumulator they are, can race for them."""

    def __init__(self, array: np.ndarray) -> None:
        super().__init__(array)
        self._queue: Hashable = None
        self._last_wgmma = np.zeros(self.data.size, int)

    def __str__(self) -> str:
        return f"an accumulator ({self.dtype.name}{list(self.shape)})"

    def touch(self, offsets: np.ndarray, access: SharedAccess, clock: Clock) -> None:
        if access.asynchronous:
            self._queue, self._last_wgmma[offsets] = access.agent, access.epoch
        elif (self._last_wgmma[offsets] > clock[self._queue]).any():
            verb = "writes" if access.writes else "reads"
            message = f"{access.what} {verb} {self}, which a wgmma may still be writing"
            raise HazardError("race", f"{message}: a wait is missing")


@dataclass(eq=False)
class Barrier:
    """An mbarrier. Each completed phase holds the joined clocks of those who arrived."""

    arrivals: int
    blocks: tuple[int, ...] = ()  # of a cluster barrier: the ranks at which an arrival counts
    pending: int = 0
    gathering: Clock = field(default_factory=Counter)
    phases: list[Clock] = field(default_factory=list)
    awaited: Counter[int] = field(default_factory=Counter)  # phases, by warpgroup

    def arrive(self, clock: Clock) -> None:
        self.gathering |= clock
        self.pending += 1
        if self.pending == self.arrivals:
            self.gathering[self] = len(self.phases) + 1
            self.phases.append(self.gathering)
            self.gathering, self.pending = Counter(), 0


class Scheduler:
    """Runs one of a cluster's warpgroups at a time, and changes only when that one has to wait."""

    def __init__(self, names: Sequence[str], on_switch: Callable[[int], None]) -> None:
        self._names, self._on_switch = names, on_switch
        self._turn = threading.Condition()
        self._running = 0
        self._can_run: dict[int, Callable[[], bool]] = dict.fromkeys(
            range(len(names)), lambda: True
        )
        self._error: BaseException | None = None

    def run(self, body: Callable[[int], None]) -> None:
        """Run `body(number)` for each warpgroup, and raise the first error of any."""
        others = [threading.Thread(target=self._main, args=(i, body)) for i in self._can_run if i]
        for thread in others:
            thread.start()
        self._main(0, body)
        for thread in others:
            thread.join()
        if self._error:
            raise self._error

    def wait(self, me: int, ready: Callable[[], bool]) -> None:
        """Let the other warpgroups run until `ready()` holds."""
        if not ready():
            self._can_run[me] = ready
            self._hand_over()
            self._sleep(me)

    def _main(self, me: int, body: Callable[[int], None]) -> None:
        with self._turn, np.errstate(all="ignore"):
            try:
                self._sleep(me)
                body(me)
                del self._can_run[me]
                self._hand_over()
            except BaseException as error:
                self._error = self._error or error
                self._turn.notify_all()

    def _sleep(self, me: int) -> None:
        self._turn.wait_for(lambda: self._running == me or self._error)
        if self._error:
            raise InterruptedError
        self._on_switch(me)

    def _hand_over(self) -> None:
        ready = [number for number, can_run in self._can_run.items() if can_run()]
        if self._can_run and not ready:
            message = f"{self._names[min(self._can_run)]} waits on a barrier that never completes"
            raise HazardError("race", f"{message}: on a GPU the kernel hangs")
        self._running = ready[0] if ready else -1
        self._turn.notify_all()
