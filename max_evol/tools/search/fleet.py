"""Rigs on other machines, as one rig. A job goes to whichever has the most room."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

from max_evol.tools.bench.records import Card, Measurement
from max_evol.tools.failure import Failure, FailureError
from max_evol.tools.search.records import sha256
from max_evol.tools.search.rig import Rig
from max_evol.tools.verify.records import Numerics


class Member(Rig, Protocol):
    def start(self) -> object: ...

    def close(self) -> None: ...

    def report(self, module_sha256: str) -> Numerics | None: ...


@dataclass(eq=False)
class _Seat:
    rig: Member
    card: Card  # both kept here, because asking a remote rig costs a round trip
    lanes: int
    busy: int = 0


class Fleet:
    def __init__(self, rigs: Sequence[Member], device: str) -> None:
        """Only rigs with the kind of device that timed the first port take part."""
        self._rigs = rigs
        self._device = device
        self._seats: list[_Seat] = []
        self._room = threading.Condition()
        self._verified_on: dict[str, _Seat] = {}
        self.notes: list[str] = []  # on each device that was left out or lost

    def __enter__(self) -> "Fleet":
        pool = ThreadPoolExecutor(len(self._rigs))
        try:
            found = list(pool.map(self._seat, self._rigs))
        finally:
            pool.shutdown(wait=False)
        self._seats = [seat for seat in found if isinstance(seat, _Seat)]
        failures = [failure for failure in found if isinstance(failure, Failure)]
        if not self._seats:
            raise FailureError(failures[0])
        self.notes += [f"A device was left out of the search: {each}" for each in failures]
        self.card = self._seats[0].card
        return self

    def __exit__(self, *_: object) -> None:
        for rig in self._rigs:
            rig.close()

    @property
    def lanes(self) -> int:
        return sum(seat.lanes for seat in self._seats)

    def time(self, code: str, cutoff_ms: float) -> Measurement:
        return self._anywhere(lambda seat: seat.rig.time(code, cutoff_ms))

    def check(self, code: str) -> None:
        self._anywhere(lambda seat: seat.rig.check(code))

    def verify(self, code: str) -> None:
        def verify(seat: _Seat) -> None:
            seat.rig.verify(code)
            self._verified_on[sha256(code)] = seat

        self._anywhere(verify)

    def compare(self, codes: Sequence[str]) -> list[Measurement | Failure]:
        """On one device, for two cards of one kind still differ."""
        return self._anywhere(lambda seat: seat.rig.compare(codes))

    def report(self, module_sha256: str) -> Numerics | None:
        if (seat := self._verified_on.get(module_sha256)) in self._seats and seat:
            with contextlib.suppress(FailureError):
                return seat.rig.report(module_sha256)
        return None

    def interrupt(self) -> None:
        if busy := [seat.rig for seat in self._seats if seat.busy]:
            with ThreadPoolExecutor(len(busy)) as pool:
                list(pool.map(lambda rig: rig.interrupt(), busy))

    def _seat(self, rig: Member) -> _Seat | Failure:
        try:
            if (card := rig.card).name != self._device:
                message = f"times from a {card.name} and a {self._device} cannot be compared"
                return Failure("evolve", "unavailable", message)
            rig.start()
            return _Seat(rig, card, rig.lanes)
        except FailureError as error:
            return error.failure

    def _anywhere[T](self, job: Callable[[_Seat], T]) -> T:
        while True:
            with self._room:
                self._room.wait_for(lambda: any(seat.busy < seat.lanes for seat in self._seats))
                seat = min(self._seats, key=lambda seat: seat.busy / seat.lanes)
                seat.busy += 1
            try:
                return job(seat)
            except FailureError as error:
                if error.failure.kind != "unavailable" or not self._give_up(seat, error.failure):
                    raise
            finally:
                with self._room:
                    seat.busy -= 1
                    self._room.notify_all()

    def _give_up(self, seat: _Seat, failure: Failure) -> bool:
        """Its executor has already tried to replace it. Says whether another device is left."""
        with self._room:
            others = [other for other in self._seats if other is not seat]
            if others and seat in self._seats:
                self._seats = others
                self.notes.append(f"A device was lost during the search: {failure}")
            return bool(others)
