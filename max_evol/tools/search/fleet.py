"""The devices and CPU workers that a search has on other machines."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

from max_evol.tools.bench.records import Measurement
from max_evol.tools.failure import Failure, FailureError
from max_evol.tools.search.remote_rig import RemoteRig
from max_evol.tools.search.rig import Member
from max_evol.tools.search.screen import Lowers, Screen
from max_evol.tools.verify.records import Numerics


class Fleet:
    def __init__(
        self, placed: Sequence[Member], device: str, first: str, lowerers: Sequence[Lowers] = ()
    ) -> None:
        """Each of `placed` is a Backlog. The first has timed `first`, on a `device`."""
        self._placed = placed
        self._device = device
        self._first = first
        self._screen = Screen(lowerers)
        self._left_out: list[Failure] = []
        self.rigs: dict[int, RemoteRig] = {}  # by their places in `placed`
        self.baselines: dict[int, Measurement] = {}  # of `first`, on each of the other devices

    def __enter__(self) -> Self:
        self._screen.start(self._first)
        pool = ThreadPoolExecutor(len(self._placed))
        try:
            found = list(pool.map(self._admit, range(len(self._placed))))
        finally:
            pool.shutdown(wait=False)
        self.rigs = {n: rig for n, rig in enumerate(found) if isinstance(rig, RemoteRig)}
        self._left_out = [failure for failure in found if isinstance(failure, Failure)]
        if not self.rigs:
            raise FailureError(self._left_out[0])
        return self

    def __exit__(self, *_: object) -> None:
        self._screen.close()
        with ThreadPoolExecutor(len(self._placed)) as pool:
            list(pool.map(lambda rig: rig.close(), self._placed))

    @property
    def notes(self) -> list[str]:
        lost = [rig.lost for rig in self.rigs.values() if rig.lost]
        return [
            *(f"A device was left out of the search: {each}" for each in self._left_out),
            *(f"A device was lost during the search: {each}" for each in lost),
            *dict.fromkeys(self._screen.notes),
        ]

    def report(self, module_sha256: str) -> Numerics | None:
        return next(filter(None, (rig.report(module_sha256) for rig in self.rigs.values())), None)

    def _admit(self, number: int) -> RemoteRig | Failure:
        placed = self._placed[number]
        try:
            rig = RemoteRig(placed, self._screen)
            if rig.card.name != self._device:
                message = f"times from a {rig.card.name} and a {self._device} cannot be compared"
                return Failure("evolve", "unavailable", message)
            placed.start()
            if number:
                self.baselines[number] = placed.time(self._first, math.inf)
            return rig
        except FailureError as error:
            return error.failure
