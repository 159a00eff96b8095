"""A block's copies to global memory, until it has waited for them to land."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from max_evol.tools.verify.simulator.block import Clock
from max_evol.tools.verify.simulator.evaluate import HazardError
from max_evol.tools.verify.simulator.memory import GlobalBuffer

type _Verb = Literal["reads", "writes", "updates"]

THREADS = "threads"  # the agent of stores by lane. No wait orders those


@dataclass(frozen=True)
class _PendingCopy:
    buffer: GlobalBuffer
    offsets: np.ndarray  # those that it changes, in order
    agent: Hashable
    epoch: int
    adds: bool  # sums may land in any order among themselves


class PendingCopies:
    """The asynchronous stores of one block, which later accesses must wait for."""

    def __init__(self) -> None:
        self._pending: list[_PendingCopy] = []

    def add(
        self, buffer: GlobalBuffer, changed: np.ndarray, agent: Hashable, epoch: int, *, adds: bool
    ) -> None:
        if changed.size:
            self._pending.append(_PendingCopy(buffer, np.sort(changed), agent, epoch, adds))

    def require_landed(
        self, buffer: GlobalBuffer, offsets: np.ndarray, verb: _Verb, clock: Clock
    ) -> None:
        """Raise if a copy that `clock` has not waited for changes any of these elements."""
        if not (offsets.size and self._pending):
            return
        low, high = offsets.min(), offsets.max()
        for copy in self._pending:
            if copy.buffer is not buffer or clock[copy.agent] >= copy.epoch:
                continue
            if copy.adds and verb == "updates":
                continue
            near = copy.offsets[0] <= high and low <= copy.offsets[-1]
            if near and np.isin(offsets, copy.offsets).any():
                if copy.agent == THREADS:
                    message = (
                        f"a program {verb} {buffer}, which its `_store_lanes` may still be writing"
                    )
                    raise HazardError("race", message)
                message = (
                    f"a program {verb} {buffer}, which its own copy to GMEM may still be writing"
                )
                raise HazardError("race", f"{message}: a wait without wait_read_only is missing")
