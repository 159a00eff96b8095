"""Searches for other sizes that the source accepts."""

import contextlib
import functools
import itertools
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from max_evol.capture import input_validity, launcher_branches, tensors
from max_evol.capture.call import CallInputs
from max_evol.capture.examples import Args, InputFamily, build, shapes_only
from max_evol.capture.host import SizeLimit
from max_evol.capture.input_validity import RejectedError, ValidityCheck
from max_evol.capture.reference import ReferenceRun
from max_evol.capture.ttir.guards import PASSES, Side
from max_evol.capture.values import uneven
from max_evol.failure import FailureError

_MAX_SIZES = 16
_MAX_ELEMENTS = 1 << 22
_LIGHT_ELEMENTS = 1 << 19
_LONGEST = 8192
_LONG = (1357, 1408, 1536)  # ragged, or else whole tiles of up to 128 or 512
_LONG_ELEMENTS = 5 << 18
_SHORT = (16,)  # one tile of a loop
_LONGER = (8704, 70144)  # more than one tile of up to 8,192, and of the 65,536 that libraries allow
_EXTENT_ELEMENTS = 1 << 18
_EXTENT_WORK = 2 * 10**8
_SMALL = (2, 32, 64, 128, 256)  # for the other sizes, beside a long one
_MAX_EXTENTS = 6
_MAX_THRESHOLDS, _MAX_TRIES = 2, 8

type Shapes = tuple[tuple[int, ...], ...]
# By a size's index among a family's integers: the values to try, the most wanted first.
type SizeChoices = dict[int, list[int]]


@dataclass(frozen=True)
class AcceptedSizes:
    """A family's integers at which the source is valid, and its run there."""

    values: list[int]
    reference: ReferenceRun


class SizeSearch:
    """Varies those of a family's integers that are sizes, and keeps what the source accepts."""

    def __init__(
        self, example: ReferenceRun, family: InputFamily, seed: int, seen: set[Shapes]
    ) -> None:
        self.example, self.family, self.seed = example, family, seed
        self.base = list(family.values)
        self.reasons: dict[str, str] = {}
        self._random = random.Random(seed)
        self._seen = seen
        self._least_values: dict[int, int] = {}
        # For each integer that is a size, the (tensor, axis) pairs that follow it.
        probed = (
            (index, self._probe(index)) for index in range(min(len(self.base), 4 * _MAX_SIZES))
        )
        self.axes = dict([(index, axes) for index, axes in probed if axes][:_MAX_SIZES])

    def lighter(self) -> ReferenceRun | None:
        """Shrink a heavy example, and make that the start of every later search."""
        values = list(self.base)
        while self._elements(values) > _LIGHT_ELEMENTS and any(values[k] > 64 for k in self.axes):
            values[max(self.axes, key=values.__getitem__)] //= 2
        plan = {k: [values[k], 2 * values[k]] for k in self.axes if values[k] != self.base[k]}
        found = self._search("lighter", plan)
        if found:
            self.base = found.values
        return found.reference if found else None

    def others(self, bench: Args | None) -> Iterator[tuple[str, ReferenceRun]]:
        """Yield runs at other sizes by name: ragged, aligned and long ones, where valid."""
        plans = {
            "larger": self._each(self._larger),
            "smaller": self._each(self._smaller),
            "aligned": self._aligned(bench),
            "doubled": self._each(lambda size: [2 * size]),
            "tripled": self._each(lambda size: [3 * size, 4 * size]),
        }
        count = 0
        for name, plan in plans.items():
            if count >= 2 and name != "aligned":
                break
            if found := self._search(name, plan):
                count += 1
                yield name, found.reference
        # Tiles are often grouped in eights, and a pipeline only refills in a loop of several steps.
        rows = [index for index, axes in self.axes.items() if (0, 0) in axes][:1]
        largest = sorted(self.axes, key=self.base.__getitem__)[-1:]
        for name, indices, most in (
            ("long", largest, _LONG_ELEMENTS),
            ("tall", rows, _LIGHT_ELEMENTS),
        ):
            for index in indices:
                if found := self._search(name, {index: self._long(index, most)}):
                    yield name, found.reference

    def extents(self, bench: Args) -> Iterator[tuple[str, ReferenceRun]]:
        """Yield runs that reach the benchmark's extent along one axis each, with the others small.

        Where that is too costly or invalid, a shorter run is tried.
        """
        shapes, real = _shapes(self.example.inputs.args), _shapes(bench)
        if list(map(len, shapes)) != list(map(len, real)):
            return
        for index, axes in list(self.axes.items())[:_MAX_EXTENTS]:
            i, n = max(
                sorted(axes), key=lambda at: real[at[0]][at[1]] / (shapes[at[0]][at[1]] or 1)
            )
            name, extent = f"extent{i}_{n}", real[i][n]
            whole = -(-self.family.values[index] * extent // (shapes[i][n] or 1))
            for share in (1, 4, 16):
                if self._longest(i, n) >= extent // share:
                    break
                if found := self._alone(name, index, whole // share, input_validity.EXTENT):
                    yield name, found
                    break

    def for_guards(self, reached: set[Side]) -> Iterator[tuple[str, ReferenceRun]]:
        """Yield runs for sides that no case has reached: one pass of a loop, many, a size of 1."""
        missing = {s for guard in self.example.guards for s in guard.sides.values()} - reached
        decided = (guard for guard in self.example.guards if guard.loads)
        by_size = missing - {side for guard in decided for side in guard.sides.values()}
        for name, sizes, wanted in (
            ("short", _SHORT, {side for side in missing if side.name == PASSES[1]}),
            ("longer", _LONGER, {side for side in missing if side.name == PASSES[2]}),
            ("single", (1,), {side for side in by_size if side.guard not in ("loop", "mask")}),
        ):
            if not wanted:
                continue

            def misses(
                _: ReferenceRun, run: ReferenceRun, wanted: set[Side] = wanted
            ) -> str | None:
                return None if wanted & run.coverage.reached else "it reaches nothing new"

            runs = (
                self._alone(name, k, size, (misses, *input_validity.EXTENT))
                for size in sizes
                for k in list(self.axes)[-_MAX_EXTENTS:][::-1]  # loops mostly run along rows
                if (self.base[k] > size) == (sizes is not _LONGER)
            )
            found = next(filter(None, runs), None)
            if found:
                yield name, found

    def one_row(self) -> ReferenceRun | None:
        """Return a run whose first tensor has one row, an axis that a `squeeze` would lose."""
        rows = [index for index, axes in self.axes.items() if (0, 0) in axes]
        if not rows or any(shapes[0][:1] == (1,) for shapes in self._seen if shapes):
            return None
        values = [1 if index == rows[0] else value for index, value in enumerate(self.base)]
        found = self._try("one_row", values, input_validity.ONE_ROW, _EXTENT_WORK)
        return found.reference if found else None

    def past_thresholds(self) -> Iterator[ReferenceRun]:
        """Yield runs just past a number that the source compares with, where its launcher turns."""
        limits = launcher_branches.thresholds(self.example)
        tries = [
            (index, limit)
            for limit in limits
            for index in list(self.axes)[-_MAX_EXTENTS:][::-1]
            if max(self._longest(*axis) for axis in self.axes[index]) <= limit
        ]
        taken = functools.partial(launcher_branches.taken, self.example)
        known = taken(self.example.inputs) if tries else set()

        def turns(inputs: CallInputs) -> bool:
            return any(launcher_branches.names(jump, limits) for jump in taken(inputs) - known)

        def past(index: int, limit: int) -> ReferenceRun | None:
            run = self._alone("threshold", index, limit + 1, input_validity.EXTENT, turns)
            known.update(taken(run.inputs) if run else ())
            return run

        runs = itertools.starmap(past, tries[:_MAX_TRIES])
        yield from itertools.islice(filter(None, runs), _MAX_THRESHOLDS)

    def _alone(
        self,
        name: str,
        index: int,
        size: int,
        checks: tuple[ValidityCheck, ...],
        is_wanted: Callable[[CallInputs], bool] = bool,
    ) -> ReferenceRun | None:
        """Try one size with the others as they are if that is cheap, and then with them small."""

        def options() -> Iterator[list[int]]:
            usual = [size if k == index else value for k, value in enumerate(self.base)]
            if self._elements(usual) <= _EXTENT_ELEMENTS:
                yield usual
            small = [size if k == index else self._least(k) for k in range(len(usual))]
            yield small
            yield [1 if v == 2 and k in self.axes else v for k, v in enumerate(small)]

        tried: list[list[int]] = []
        for values in (values for values in options() if values not in tried):
            tried.append(values)
            if found := self._try(name, values, checks, _EXTENT_WORK, is_wanted):
                self._seen.add(_shapes(found.reference.inputs.args))
                return found.reference
        return None

    def _least(self, index: int) -> int:
        """Return a small value of one integer that the source runs on. Rows keep some length."""
        if index not in self._least_values:
            shapes, usual = _shapes(self.example.inputs.args), self.base[index]
            axes = self.axes.get(index, set())
            is_row = any(0 < n == len(shapes[i]) - 1 for i, n in axes)
            sizes = (size for size in _SMALL[is_row:] if axes and size < usual)
            valid = (
                size
                for size in sizes
                if self._runs([*self.base[:index], size, *self.base[index + 1 :]])
            )
            self._least_values[index] = next(valid, usual)
        return self._least_values[index]

    def _runs(self, values: list[int]) -> bool:
        with contextlib.suppress(RejectedError, FailureError):
            return bool(
                input_validity.admitted(self.example, self._inputs(values), (), _EXTENT_WORK)
            )
        return False

    def _inputs(self, values: list[int]) -> CallInputs:
        args = build(self.builder(values), self.seed, self.example.loaded.file, SizeLimit())
        return uneven(CallInputs(args, self.example.inputs.parameters))

    def _longest(self, tensor: int, axis: int) -> int:
        """Return the largest extent that a case has along one axis of one tensor."""
        shapes = (s[tensor] for s in self._seen if len(s) > tensor)
        return max((shape[axis] for shape in shapes if len(shape) > axis), default=0)

    def _long(self, index: int, most: int) -> list[int]:
        """Return sizes of over ten large tiles, if no case has one yet and they are cheap."""
        if max(self._longest(*axis) for axis in self.axes[index]) >= _LONG[0]:
            return []
        sized = ((size, [*self.base[:index], size, *self.base[index + 1 :]]) for size in _LONG)
        return [size for size, values in sized if self._elements(values) <= most]

    def _each(self, options: Callable[[int], list[int]]) -> SizeChoices:
        plan: SizeChoices = {}
        for index in self.axes:
            wanted = plan[index] = options(self.base[index])
            # Equal sizes would hide a swapped axis.
            while wanted and wanted[0] % 2 and sum(wanted[:1] == o[:1] for o in plan.values()) > 1:
                wanted[0] += 2
        return plan

    def _larger(self, size: int) -> list[int]:
        ragged = max(size + 1, int(size * self._random.uniform(1.15, 1.6))) | 1
        step = size & -size
        return [ragged, size + (step if step < size else size // 2), 2 * size]

    def _smaller(self, size: int) -> list[int]:
        ragged = int(size * self._random.uniform(0.4, 0.8)) | 1
        step = size & -size
        options = (ragged, size - (step if step < size else size // 4), size // 2)
        return [option for option in options if option > 1]

    def _aligned(self, bench: Args | None) -> SizeChoices:
        """Plan sizes like real ones: whole tiles, and rows as long as the benchmark's."""
        plan = self._each(lambda size: [_whole_tiles(size)])
        shapes, real = _shapes(self.example.inputs.args), _shapes(bench or ())
        last = (0, len(shapes[0]) - 1) if shapes else None
        for index in (index for index, axes in self.axes.items() if last in axes):
            longer = 4 * _whole_tiles(self.base[index])
            if real and real[0]:
                longer = self.family.values[index] * real[0][-1] // max(shapes[0][-1], 1)
            options = (min(longer // share, _LONGEST) for share in (1, 2))
            plan[index][:0] = [option for option in options if option > self.base[index]]
        return plan

    def _search(self, name: str, plan: SizeChoices) -> AcceptedSizes | None:
        """Change all the planned sizes at once, or else one by one as the source accepts them."""
        plan = {
            index: kept
            for index, options in plan.items()
            if (kept := [v for v in dict.fromkeys(options) if v != self.base[index]])
        }
        wanted = [plan.get(index, [value])[0] for index, value in enumerate(self.base)]
        found = (self._try(name, wanted) if len(plan) > 1 else None) or self._in_turn(name, plan)
        if found:
            self.reasons.pop(name, None)
            self._seen.add(_shapes(found.reference.inputs.args))
        return found

    def _in_turn(self, name: str, plan: SizeChoices) -> AcceptedSizes | None:
        found = None
        for index, options in plan.items():
            start = found.values if found else self.base
            tries = (self._try(name, [*start[:index], v, *start[index + 1 :]]) for v in options)
            found = next(filter(None, tries), found)
        # Sizes in a fixed ratio, such as a head and its half, can only move together.
        start = found.values if found else self.base
        stuck = {k: options[-1] for k, options in plan.items() if start[k] == self.base[k]}
        if len(stuck) > 1:
            return self._try(name, [stuck.get(k, value) for k, value in enumerate(start)]) or found
        return found

    def _try(
        self,
        name: str,
        values: list[int],
        checks: tuple[ValidityCheck, ...] = input_validity.OTHER_SIZE,
        budget: int = input_validity.MAX_VARIATION_WORK,
        is_wanted: Callable[[CallInputs], bool] = bool,
    ) -> AcceptedSizes | None:
        try:
            if self._elements(values) > _MAX_ELEMENTS:
                raise RejectedError("too large to check")
            inputs = self._inputs(values)
            if _shapes(inputs.args) in self._seen or not is_wanted(inputs):
                return None
            return AcceptedSizes(
                values, input_validity.admitted(self.example, inputs, checks, budget)
            )
        except (RejectedError, FailureError) as error:
            self.reasons.setdefault(name, str(error))
            return None

    def builder(self, values: list[int]) -> Callable[[], object]:
        """Return the builder of the inputs at these values."""
        return lambda: self.family.builder(values)()

    def _outline(self, values: list[int]) -> Shapes:
        return _shapes(shapes_only(self.builder(values), self.seed, self.example.loaded.file))

    def _elements(self, values: list[int]) -> int:
        """Return the inputs' size. A huge one is estimated, since even an outline may allocate."""
        sizes = [float(math.prod(shape)) for shape in _shapes(self.example.inputs.args)]
        for index, axes in self.axes.items():
            for tensor in (tensor for tensor, _ in axes if tensor < len(sizes)):
                sizes[tensor] *= values[index] / (self.family.values[index] or 1)
        if sum(sizes) > 4 * _MAX_ELEMENTS:
            return int(sum(sizes))
        try:
            return sum(math.prod(shape) for shape in self._outline(values))
        except FailureError:
            return 0

    def _probe(self, index: int) -> set[tuple[int, int]]:
        """Return the (tensor, axis) pairs that follow one of the integers."""
        for value in (2 * self.base[index], self.base[index] // 2):
            with contextlib.suppress(FailureError):
                before = self._outline(self.base)
                after = self._outline([*self.base[:index], value, *self.base[index + 1 :]])
                if list(map(len, before)) != list(map(len, after)):
                    break  # it counts arguments or axes, which a port is specialised on
                pairs = enumerate(zip(before, after, strict=True))
                return {(i, n) for i, (a, b) in pairs for n in range(len(a)) if a[n] != b[n]}
        return set()


def _shapes(args: Args) -> Shapes:
    return tuple(tuple(tensor.shape) for tensor in tensors.within(args))


def _whole_tiles(size: int) -> int:
    return -(-size // 128) * 128 if size > 64 else 1 << (size - 1).bit_length()
