"""Integers that no guard asks for, and that an example's tidy tables leave out."""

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
    for table in (t for t in _tables(base) if t.dim() == 1 and values.is_sorted(t)):
        before, last = table[-2:].tolist()
        if _is_extent(base, last) and last - before > 1:
            new = table.long().clone()
            new[-1] = (before + last) // 2
            yield base.inputs.replacing({table: new})


def shuffled(base: ReferenceRun) -> Iterator[CallInputs]:
    """Yield inputs in which a table that only counts up, as `arange` does, is out of order."""
    for table in _tables(base):
        flat = table.long().flatten()
        counts = len(flat) > 2 and bool((flat.diff() == 1).all())
        # Offsets of segments that are one long count up too, and end with their array.
        if counts and not (int(flat[-1]) == len(flat) - 1 and _is_extent(base, len(flat) - 1)):
            order = torch.cat([flat[1::2].flip(0), flat[::2]])
            yield base.inputs.replacing({table: order.view(table.shape)})


def accumulating(base: ReferenceRun) -> Iterator[ReferenceRun]:
    """Yield, for each table of zeros that the source only adds to, a run that starts higher.

    A lock or a counter of arrivals must start at 0, and there other results would change too.
    """
    if any(kernel.waits for kernel in base.first.launches.kernels):
        return
    given = base.inputs.tensors()
    written = {given[at] for at in base.first.written}
    for table in (t for t in _tables(base) if t in written and not t.long().any()):
        start = values.scattered(table.long(), (1, 2))
        run = input_validity.accepted(base, base.inputs.replacing({table: start}), ())
        if not run or run.first.tree != base.first.tree:
            continue
        changed = differences(base.first, run.first, exact=True)
        gains = [run.first.outputs[k].double() - base.first.outputs[k].double() for k in changed]
        if [gain.flatten().tolist() for gain in gains] == [start.flatten().tolist()]:
            yield run


def _is_extent(base: ReferenceRun, size: int) -> bool:
    return any(size in shape for shape in base.inputs.shapes())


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
