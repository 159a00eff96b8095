"""Integers that no guard asks for: large ones, and offsets that stop short of their array."""

import itertools
from collections.abc import Iterator

import torch

from max_evol.capture import input_validity, values
from max_evol.capture.call import CallInputs
from max_evol.capture.reference import ReferenceRun, differences

_MAX_TABLES = 3
# Past the whole numbers of float32, of float16 and int16, and of bfloat16 and 8-bit integers. None
# is near a power of two, which as an index could wrap around into its array.
_LARGE = (17_000_003, 40_001, 1_001)


def wide(base: ReferenceRun) -> Iterator[ReferenceRun]:
    """Yield, for each table that the source computes with, a valid run with large numbers in it.

    An example's positions or counts are small, and fit any type that a port holds them in.
    """
    if base.first.host_values.found:  # the launcher may count up to one
        return
    for table in itertools.islice((t for t in _tables(base) if t.long().max() > 1), _MAX_TABLES):
        runs = (_with_large(base, table, number) for number in _large_for(table))
        yield from itertools.islice(filter(None, runs), 1)


def with_slack(base: ReferenceRun) -> Iterator[CallInputs]:
    """Yield inputs whose last segment ends before its array does, as in a padded batch."""
    extents = {size for shape in base.inputs.shapes() for size in shape}
    for table in (t for t in _tables(base) if t.dim() == 1 and values.is_sorted(t)):
        before, last = table[-2:].tolist()
        if last in extents and last - before > 1:
            new = table.long().clone()
            new[-1] = (before + last) // 2
            yield base.inputs.replacing({table: new})


def _tables(base: ReferenceRun) -> list[torch.Tensor]:
    integers = (t for t in base.inputs.tensors() if not (t.is_floating_point() or t.is_complex()))
    return [t for t in integers if t.numel() and t.dtype != torch.bool] if base.budget else []


def _large_for(table: torch.Tensor) -> list[int]:
    limit, present = torch.iinfo(table.dtype).max, int(table.long().abs().max())
    if table.element_size() < 4:
        return [limit] * (2 * present < limit)
    # A port may hold an int64 in 32 bits, where the square of the first would not fit.
    return [number for number in _LARGE[table.element_size() > 4 :] if 2 * present < number]


def _with_large(base: ReferenceRun, table: torch.Tensor, number: int) -> ReferenceRun | None:
    def planted(number: int) -> CallInputs:
        old = table.long()
        if values.is_sorted(table):
            return base.inputs.replacing({table: old + (number - old.max())})
        numbers = (number, -number) if old.min() < -1 else (number,)
        return base.inputs.replacing({table: values.scattered(old, numbers)})

    def is_only_compared(_: ReferenceRun, run: ReferenceRun) -> str | None:
        half = input_validity.accepted(base, planted(number // 2 + 2), ())
        counts = half and half.first.tree == run.first.tree
        if half and counts and differences(half.first, run.first, exact=True):
            return None
        return "the size of the number makes no difference"

    # An index may land in a later row of its array. In every place at once, it cannot.
    filled = base.inputs.replacing({table: torch.full_like(table.long(), number)})
    if not (values.is_sorted(table) or input_validity.accepted(base, filled, ())):
        return None
    checks = (*input_validity.WIDE, is_only_compared, *input_validity.FOUND)
    return input_validity.accepted(base, planted(number), checks)
