"""The accesses of one block, whose threads are ordered by barriers alone."""

from dataclasses import dataclass, field

import numpy as np

from max_evol.tools.verify.simulator.evaluate import HazardError
from max_evol.tools.verify.simulator.memory import GlobalBuffer

_VERBS = {"reads": 1, "writes": 2, "updates": 3}


@dataclass(eq=False)
class SharedSlots:
    """An allocation in shared memory, whose first axis counts slots."""

    data: np.ndarray
    is_private: bool = False  # only the helper that it was allocated for has seen it


@dataclass
class BlockAccesses:
    """Finds what is out of bounds, and what two threads of a block may do in either order."""

    # Since the last barrier: the offsets in global memory, and the slots that products have read.
    _touched: list[tuple[GlobalBuffer, np.ndarray]] = field(default_factory=list)
    _verbs: dict[GlobalBuffer, np.ndarray] = field(default_factory=dict)  # by element, or 0
    _read: set[tuple[SharedSlots, int]] = field(default_factory=set)
    # The slots that each group of copies in flight fills. The last group is still open.
    _groups: list[set[tuple[SharedSlots, int]]] = field(default_factory=lambda: [set()])

    def barrier(self) -> None:
        for memory, at in self._touched:
            self._verbs[memory][at] = 0
        self._touched, self._read = [], set()

    def wait(self, pending: int) -> None:
        self._groups = [*self._groups[max(len(self._groups) - pending, 0) :], set()]
        self.barrier()

    def finish(self) -> None:
        if any(self._groups):
            raise HazardError("race", "the kernel ends with copies in flight: a `_wait` is missing")

    def read_slot(self, buffer: SharedSlots, slot: int) -> np.ndarray:
        self._settled(buffer, slot, "reads")
        self._read.add((buffer, slot))
        return buffer.data[slot]

    def write_slot(self, buffer: SharedSlots, slot: int, tile: np.ndarray, *, later: bool) -> None:
        self._settled(buffer, slot, "writes")
        if (buffer, slot) in self._read:
            raise HazardError("race", "overwrites a slot that another warp may still be reading")
        if (tile.shape, tile.dtype) != (buffer.data.shape[1:], buffer.data.dtype):
            raise HazardError("out_of_bounds", "puts a tile in a buffer of another shape or type")
        buffer.data[slot] = tile
        if later:
            self._groups[-1].add((buffer, slot))

    def _settled(self, buffer: SharedSlots, slot: int, verb: str) -> None:
        if not 0 <= slot < len(buffer.data):
            raise HazardError("out_of_bounds", f"{verb} slot {slot} of {len(buffer.data)}")
        if any((buffer, slot) in group for group in self._groups):
            raise HazardError("race", f"{verb} a slot while a copy fills it: a `_wait` is missing")

    def live(
        self, memory: GlobalBuffer, offsets: np.ndarray, mask: np.ndarray, run: int, verb: str
    ) -> np.ndarray:
        """Return the offsets of the live lanes, once the access is known to be legal."""
        run = min(run, 16 // memory.dtype.itemsize, *offsets.shape[-1:] or [1])
        if run > 1:
            check_runs(memory, offsets.reshape(-1, run), mask.reshape(-1, run), verb)
        at = offsets[mask].astype(np.int64)
        if at.size and (at.min() < 0 or at.max() >= memory.data.size):
            stray = at[(at < 0) | (at >= memory.data.size)][0]
            raise HazardError("out_of_bounds", f"{verb} element {stray}, which is outside {memory}")
        if memory.writable:
            self._touch(memory, at, verb)
        return at

    def _touch(self, memory: GlobalBuffer, at: np.ndarray, verb: str) -> None:
        if memory not in self._verbs:
            self._verbs[memory] = np.zeros(memory.data.size, np.uint8)
        earlier = self._verbs[memory][at]
        if earlier.any() and (verb == "writes" or (earlier[earlier > 0] != _VERBS[verb]).any()):
            reason = "another thread may not have finished with it: a `_sync()` is missing"
            raise HazardError("race", f"{verb} {memory}, but {reason}")
        self._verbs[memory][at] = _VERBS[verb]
        self._touched.append((memory, at))


def check_runs(memory: GlobalBuffer, offsets: np.ndarray, mask: np.ndarray, verb: str) -> None:
    """Raise unless each run is what its one instruction would move."""
    run, live = offsets.shape[1], offsets[mask[:, 0]]
    if (mask != mask[:, :1]).any():
        problem = "are not masked alike"
    elif (live != live[:, :1] + np.arange(run)).any():
        problem = "are not adjacent"
    elif (live[:, 0] % run).any():
        problem = "are not aligned"
    else:
        return
    raise HazardError("out_of_bounds", f"{verb} {memory} in runs of {run}, which {problem}")
