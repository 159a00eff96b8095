"""The blocks of a cluster, which run at once, and signal and copy into one another."""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from max_evol.tools.verify.simulator.block import Barrier, Clock, SharedAccess, SharedBuffer
from max_evol.tools.verify.simulator.evaluate import HazardError
from max_evol.tools.verify.simulator.memory import GlobalBuffer

_PART_BYTES = 128  # each block's part of a collective copy must start on a multiple of this


@dataclass(frozen=True)
class CollectiveCopy:
    """One block's issue of a copy that several make together."""

    source: GlobalBuffer
    source_offsets: np.ndarray
    target: SharedBuffer
    target_offsets: np.ndarray
    tile: np.ndarray
    barrier: Barrier
    clock: Clock


class Cluster:
    """Blocks are known by their rank. A kernel with no cluster has clusters of one."""

    def __init__(self, names: Sequence[Hashable], shape: Sequence[int]) -> None:
        self._names = names
        self.ids = list(itertools.product(*map(range, shape)))
        self._counterparts: dict[Any, Sequence[Any]] = {}  # what has the same address, by rank
        self._issued: Counter[Hashable] = Counter()
        self._gathering: dict[Hashable, dict[int, CollectiveCopy]] = {}
        self._signalled: list[Clock] = [Counter() for _ in self.ids]  # by others: barriers' phases

    def peers(self, rank: int, axes: Any) -> tuple[int, ...]:
        """Return the blocks that differ from this one only along these axes, with itself."""
        axes = axes if isinstance(axes, tuple) else (axes,)
        fixed = [i for i, name in enumerate(self._names) if name not in axes]
        own = self.ids[rank]
        return tuple(n for n, ids in enumerate(self.ids) if all(ids[i] == own[i] for i in fixed))

    def link(self, memories: Sequence[Any]) -> None:
        """Note that these buffers, or lists of barriers, have one address in each block."""
        groups = zip(*memories, strict=True) if isinstance(memories[0], list) else [memories]
        for group in groups:
            self._counterparts |= dict.fromkeys(group, group)

    def _in_block[T](self, rank: int, memory: T) -> T:
        if memory not in self._counterparts:
            message = "between blocks, the simulator knows only the kernel's own `scratch_types`"
            raise HazardError("unchecked", message)
        return self._counterparts[memory][rank]

    def arrive(self, rank: int, barrier: Barrier, clock: Clock) -> None:
        """Arrive at a cluster barrier, in every block that shares it."""
        for peer in barrier.blocks:
            theirs = barrier if peer == rank else self._in_block(peer, barrier)
            if peer != rank:
                self._signalled[peer][theirs] = len(theirs.phases) + 1
            theirs.arrive(clock)

    def multicast(self, rank: int, peers: tuple[int, ...], copy: CollectiveCopy) -> None:
        """Issue a block's part of a copy. It lands in all of them once each has issued its own."""
        if copy.tile.nbytes % (len(peers) * _PART_BYTES):
            message = f"the simulator needs {_PART_BYTES} bytes or a multiple for each block's part"
            raise HazardError("unchecked", message)
        self._issued[peers, copy.barrier] += 1
        key = peers, self._in_block(peers[0], copy.barrier), self._issued[peers, copy.barrier]
        parts = self._gathering.setdefault(key, {})
        for peer, other in parts.items():
            if not self._is_same(other, peer, copy):
                message = f"blocks {peer} and {rank} of a cluster copy different tiles"
                raise HazardError("race", f"{message} in one collective copy from {copy.source}")
        parts[rank] = copy
        if len(parts) == len(peers):
            _land([*self._gathering.pop(key).values()])

    def _is_same(self, theirs: CollectiveCopy, peer: int, mine: CollectiveCopy) -> bool:
        return (
            theirs.source is mine.source
            and theirs.target is self._in_block(peer, mine.target)
            and np.array_equal(theirs.source_offsets, mine.source_offsets)
            and np.array_equal(theirs.target_offsets, mine.target_offsets)
        )

    def check_exit(self, rank: int, known: Clock) -> None:
        """Raise if another block may still reach into one that ends, having waited for `known`."""
        if any(rank in parts for parts in self._gathering.values()):
            message = f"block {rank} of a cluster issues a collective copy that another does not"
            raise HazardError("race", message)
        if not self._signalled[rank] <= known:
            message = f"block {rank} of a cluster ends while another may still signal its barrier"
            raise HazardError("race", f"{message}: a wait is missing")


def _land(parts: list[CollectiveCopy]) -> None:
    """Write every block's tile. Any of them may write any element, so all must have waited."""
    known_to_all = functools.reduce(operator.and_, (part.clock for part in parts))
    for part in parts:
        barrier, phase = part.barrier, len(part.barrier.phases)
        access = SharedAccess(barrier, phase + 1, "a collective copy", True, True)
        part.target.touch(part.target_offsets, access, known_to_all)
        if known_to_all[barrier] < phase:
            message = "a collective copy may count toward an earlier phase of a block's barrier"
            raise HazardError("race", f"{message}: a wait on a cluster barrier is missing")
        part.target.data[part.target_offsets] = part.tile
        barrier.arrive(part.clock)
