"""Searches for values, at the same sizes, that take the source's guards the other way."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch

from max_evol.capture import input_validity, tensors, values
from max_evol.capture.call import CallInputs
from max_evol.capture.input_validity import RejectedError, ValidityCheck
from max_evol.capture.reference import ReferenceRun
from max_evol.capture.ttir import guards
from max_evol.capture.ttir.guards import Side
from max_evol.capture.values import is_sorted, scattered
from max_evol.failure import FailureError

_MAX_FOUND = 4  # for integers, and as many for floats and for a model's parameters
_LARGEST_INTEGER = 1 << 24  # a port may hold an int64 in 32 bits, or convert it to a float
_SMALLEST_FLOAT = 1e-15  # its square is not subnormal, which hardware may flush
# Past this, `exp(x * s - max)` is 1 or infinite, by whether the two steps are fused.
_LARGEST_BEFORE_EXP = 1e4


@dataclass(frozen=True)
class _Candidate:
    inputs: CallInputs
    # If an integer is new to its tensor: the inputs with that integer throughout the tensor.
    filled: CallInputs | None = None
    finite: bool = True


class GuardSearch:
    """Changes the values of one run's inputs, and keeps the changes that reach a new side."""

    def __init__(self, base: ReferenceRun, reached: set[Side], steering: bool = True) -> None:
        """With `steering`, it also seeks both sides of each comparison, and equality."""
        self._base, self._reached = base, set(reached)
        sides = (side for guard in base.guards for side in guard.sides.values())
        self._reached |= {s for s in sides if s.guard == guards.COMPARISON and not steering}
        self._budget = max(input_validity.SEARCH_WORK, 4 * base.first.launches.work)
        self._tensors = [t for t in tensors.within(base.inputs.args) if t.numel()]
        self._tables = [t for t in self._tensors if not (t.is_floating_point() or t.is_complex())]

    def found(self) -> Iterator[ReferenceRun]:
        """Yield valid runs, each of which reaches a side that no earlier one did."""
        tries = input_validity.affordable_tries(self._base)
        for kind, candidates in (
            ("integer", self._integers),
            ("float", self._floats),
            ("float", self._parameters),
        ):
            pending = itertools.islice(candidates(), tries)
            yield from itertools.islice(self._valid(kind, pending), _MAX_FOUND)

    def emptied(self) -> ReferenceRun | None:
        """Return a valid run with zeros in the integer tables, whether or not a guard asks for it.

        They are lengths of 0, rows that are wholly masked, empty segments and repeated indices.
        """
        if self._base.budget is None or any(
            k.scales_fill for k in self._base.first.launches.kernels
        ):
            return None
        new = {table: _vacated(table) for table in self._tables if table.numel() > 1}
        choices = (
            [new, *({table: new[table]} for table in new)] if len(new) > 1 else [new] * len(new)
        )
        pending = itertools.islice(choices, input_validity.affordable_tries(self._base))
        return next(filter(None, (self._try(_Candidate(self._with(c)), ()) for c in pending)), None)

    def unlevelled(self) -> Iterator[ReferenceRun]:
        """Yield a valid run for each table that holds one number throughout, with others in it.

        A port may ignore offsets that are all 0, or lengths that are all the whole row's.
        """
        given = self._base.inputs.tensors()
        written = {given[at] for at in self._base.first.written}  # a lock must start as it does
        for table in (t for t in self._tables if self._base.budget and t not in written):
            wide = table.long()
            if int(wide.min()) == (level := int(wide.max())):
                numbers = (n for n in (level - 1, level + 1) if n >= 0 and _fits(n, table.dtype))
                changes = (self._candidate(table, scattered(wide, [n]), n) for n in numbers)
                runs = (self._try(each, input_validity.CHANGED) for each in changes)
                yield from itertools.islice(filter(None, runs), 1)

    def _candidate(self, table: torch.Tensor, new: torch.Tensor, number: int) -> _Candidate:
        """Return the change of a table to `new`, which holds a `number` that it did not."""
        filled = self._with({table: torch.full_like(new, number)})
        return _Candidate(self._with({table: new}), filled)

    def strays(self) -> Iterator[tuple[str, ReferenceRun]]:
        """Yield valid runs by name, in which an index leaves its dimension but not its array."""
        tables = [t for t in self._tables if t.numel() > 1 and not is_sorted(t)]
        extents = sorted({size for shape in self._base.inputs.shapes() for size in shape})

        def tries(below: bool) -> Iterator[ReferenceRun | None]:
            for table in tables if self._base.budget else ():
                wide = table.long()
                top = int(wide.max())
                above = dict.fromkeys((top + 1, *[size for size in extents if size > top][:2]))
                for number in (n for n in ((-2,) if below else above) if _fits(n, table.dtype)):
                    if not self._is_out_of_bounds(
                        self._with({table: torch.full_like(wide, number)})
                    ):
                        yield None
                        continue
                    new = wide.reshape(-1, wide.shape[-1] if wide.dim() > 1 else 1).clone()
                    new[-1 if below else 0, 0] = number
                    yield self._try(_Candidate(self._with({table: new.view(wide.shape)})), ())

        for name, below in (("stray_below", True), ("stray_above", False)):
            runs = itertools.islice(tries(below), input_validity.affordable_tries(self._base))
            if run := next(filter(None, runs), None):
                yield name, run

    def _valid(self, kind: str, candidates: Iterable[_Candidate]) -> Iterator[ReferenceRun]:
        """Try the candidates for as long as values of this kind could reach another side."""
        for candidate in candidates:
            if not self._missing(kind):
                return
            if run := self._try(candidate, (input_validity.reaching_beyond(self._reached),)):
                yield run

    def _missing(self, kind: str) -> list[Side]:
        """Return the sides not yet reached that loaded values of this kind decide."""
        decided = (guard for guard in self._base.guards if kind in guard.loads)
        return [s for guard in decided for s in guard.sides.values() if s not in self._reached]

    def _limits(self, kind: str) -> Iterator[float]:
        """Yield each limit once, unless its guard has meanwhile been reached on all sides."""
        limits, tried = self._base.coverage.limits, set[float]()
        for side in self._missing(kind):
            for limit in limits.get(side, ()):
                if side not in self._reached and limit not in tried and not math.isnan(limit):
                    tried.add(limit)
                    yield limit

    def _try(self, candidate: _Candidate, wanted: tuple[ValidityCheck, ...]) -> ReferenceRun | None:
        def leaves_dimension(base: ReferenceRun, variation: ReferenceRun) -> str | None:
            # An index past its row may land in the next one. In every place at once, it cannot.
            strays = candidate.filled and self._is_out_of_bounds(candidate.filled)
            return "an index leaves its dimension" if strays else None

        usual = input_validity.FOUND if candidate.finite else input_validity.FOUND_INFINITE
        checks = (*wanted, leaves_dimension, *usual)
        with contextlib.suppress(RejectedError):
            run = input_validity.admitted(self._base, candidate.inputs, checks, self._budget)
            self._reached |= run.coverage.reached
            return run
        return None

    def _is_out_of_bounds(self, inputs: CallInputs) -> bool:
        try:
            _ = ReferenceRun(self._base.loaded, inputs, self._budget).first
        except FailureError as error:
            return error.failure.kind == "out_of_bounds"
        return False

    def _integers(self) -> Iterator[_Candidate]:
        """Yield changes to one integer tensor at a time, the likeliest first."""
        tables, tried = self._tables, set[int]()
        for table in filter(is_sorted, tables):
            yield from (_Candidate(self._with({table: new})) for new in _other_segments(table))
        for limit in self._limits("integer"):
            for number in (limit, limit - 1, limit + 1) if math.isfinite(limit) else ():
                yield from () if number in tried else self._planted(tables, int(number))
                tried.add(int(number))
        # A count that must not be 0, say of the labels that are not ignored, needs all at once.
        decided = (guard for guard in self._base.guards if guards.UNEQUAL in guard.sides)
        limits = (self._base.coverage.limits.get(guard.sides["equal"], ()) for guard in decided)
        for limit in dict.fromkeys(x for some in limits for x in some if isinstance(x, int)):
            for table in (t for t in tables if _fits(limit, t.dtype) and not is_sorted(t)):
                yield _Candidate(self._with({table: torch.full_like(table.long(), limit)}))
        if any(side.name == guards.COLLISION for side in self._missing("integer")):
            for table in (table for table in tables if not is_sorted(table)):
                repeated = scattered(table.long(), [int(table.flatten()[0])])
                yield _Candidate(self._with({table: repeated}))
        for number in (number for number in (0, -1, 1) if number not in tried):
            yield from self._planted(tables, number)
        for table in (table for table in tables if not is_sorted(table)):
            yield _Candidate(self._with({table: scattered(table.long(), [table.long().max()])}))

    def _planted(self, tables: list[torch.Tensor], number: int) -> Iterator[_Candidate]:
        """Yield inputs with `number` in many places of a table, and then in one."""
        for table in tables:
            # A sorted table may hold offsets, which must stay in order. No offset is negative.
            if not _fits(number, table.dtype) or (is_sorted(table) and number >= 0):
                continue
            wide = table.long()
            known = int(wide.min()) <= number <= int(wide.max())
            filled = None if known else self._with({table: torch.full_like(wide, number)})
            once = wide.flatten().clone()
            once[0] = number
            placed = [scattered(wide, [number]), once.view(wide.shape)][: wide.numel()]
            if wide.dim() > 1 and len(wide) > 1:
                placed.append(torch.cat([torch.full_like(wide[:1], number), wide[1:]]))
            yield from (_Candidate(self._with({table: new}), filled) for new in placed)

    def _floats(self) -> Iterator[_Candidate]:
        """Yield each change to the first float tensor, to all of them, and to each other one."""
        data = [tensor for tensor in self._tensors if tensor.is_floating_point()]
        groups = [data[:1], data, *([tensor] for tensor in data[1:])] if data[1:] else [data]
        changes = []
        for change, finite in self._float_changes() if data else ():
            changes.append((change, finite))
            yield from self._changed(groups[:2], change, finite)
        for change, finite in changes:
            yield from self._changed(groups[2:], change, finite)

    def _parameters(self) -> Iterator[_Candidate]:
        """Yield each change to each of the model's float tensors, the small ones first."""
        held = (t for t in self._base.inputs.parameters.values() if t.is_floating_point())
        groups = [[tensor] for tensor in sorted(held, key=torch.numel) if tensor.numel()]
        for change, finite in self._float_changes() if groups else ():
            yield from self._changed(groups, change, finite)

    def _float_changes(self) -> Iterator[tuple[values.TensorTransform, bool]]:
        """Yield changes, each with whether it leaves the values finite."""
        has_exp = not self._base.operations.isdisjoint(("exp", "exp2"))
        largest = _LARGEST_BEFORE_EXP if has_exp else math.inf
        for limit in self._limits("float"):
            if math.isinf(limit):
                yield values.leading_run(limit), False
            elif limit == 0 or _SMALLEST_FLOAT <= abs(limit) <= largest:
                yield _around(limit), True
                yield values.in_some_rows(_constant(limit)), True
        yield values.in_some_rows(torch.zeros_like), True
        yield values.in_some_rows(lambda rows: rows * 1024), True
        yield torch.abs, True
        yield _growing, True
        yield values.in_some_rows(torch.neg), True

    def _changed(
        self, groups: list[list[torch.Tensor]], change: values.TensorTransform, finite: bool
    ) -> Iterator[_Candidate]:
        for group in groups:
            new = {tensor: change(tensor.detach().double()) for tensor in group}
            if not finite or all(v.abs().max() <= torch.finfo(t.dtype).max for t, v in new.items()):
                yield _Candidate(self._with(new), finite=finite)

    def _with(self, new: dict[torch.Tensor, torch.Tensor]) -> CallInputs:
        return self._base.inputs.replacing(new)


def _fits(number: int, dtype: torch.dtype) -> bool:
    if dtype == torch.bool:
        return number in (0, 1)
    limits = torch.iinfo(dtype)
    return limits.min <= number <= limits.max and abs(number) <= _LARGEST_INTEGER


def _other_segments(offsets: torch.Tensor) -> Iterator[torch.Tensor]:
    """Yield sorted offsets with the same ends: one segment empty, of length 1, or the whole."""
    wide = offsets.long()
    if wide.shape[-1] < 3:
        return
    for length in (0, 1):
        new = wide.clone()
        new[..., 1] = torch.minimum(wide[..., 0] + length, wide[..., 2])
        yield new
    yield torch.cat([wide[..., :1].expand_as(wide[..., :-1]), wide[..., -1:]], -1)


def _vacated(table: torch.Tensor) -> torch.Tensor:
    """Return a table with an empty first segment if it is sorted, and else with zeros in it."""
    wide = table.long()
    if is_sorted(table) and not wide[..., 0].any():
        return next(_other_segments(table), wide)
    if wide.dim() > 1 or is_sorted(table):
        return torch.cat([wide[:1].clamp(max=0), wide[1:]])
    return scattered(wide, [0])


def _around(limit: float) -> values.TensorTransform:
    """Plant a limit, and values on both sides of it."""
    step = 0.37 * abs(limit) or 0.37
    return lambda tensor: scattered(tensor, (limit, limit + step, limit - step))


def _constant(number: float) -> values.TensorTransform:
    return lambda tensor: torch.full_like(tensor, number)


def _growing(tensor: torch.Tensor) -> torch.Tensor:
    """Sort each row, so that every tile raises a running maximum."""
    return tensor.sort().values
