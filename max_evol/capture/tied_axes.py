"""Pulls apart axes that are equal in every case, and lengthens those that are always 1.

A square example hides a port that takes rows for columns, and a batch of one hides a port that
reads the first item for all. The inputs' builder ties them, so the tensors themselves are resized.
"""

import itertools
from collections.abc import Iterable, Iterator

import torch

from max_evol.capture import input_validity, plain_arguments, tensors, values
from max_evol.capture.call import CallInputs
from max_evol.capture.examples import jittered
from max_evol.capture.reference import ReferenceRun
from max_evol.capture.sizes import Shapes

type _Axis = tuple[int, int]  # a tensor's position among the arguments, and one of its axes


def untied(base: ReferenceRun, seen: Iterable[Shapes]) -> ReferenceRun | None:
    """Return a run in which each set of axes that the source lets differ has its own size."""
    if base.budget is None:
        return None
    groups, last, tries = _groups(base, seen), base, input_validity.affordable_tries(base)
    factors = itertools.cycle((2, 3))
    factor, moved = next(factors), set[_Axis]()
    subsets = sorted((s for group in groups for s in _subsets(*group)), key=len)
    for axes in itertools.islice((s for s in subsets if moved.isdisjoint(s)), tries):
        inputs = _lengthened(last.inputs, axes, factor)
        run = input_validity.accepted(base, inputs, input_validity.UNTIED)
        if run and _counts(run, axes):
            last, factor = run, next(factors)
            moved.update(axes)
    return None if last is base else last


def _groups(base: ReferenceRun, seen: Iterable[Shapes]) -> list[tuple[list[_Axis], bool]]:
    """Return the axes that have the same sizes in every case, with whether those are all 1."""
    given = tensors.within(base.inputs.args)
    alike = [s for s in seen if [*map(len, s)] == [tensor.dim() for tensor in given]]
    groups: dict[tuple[int, ...], list[_Axis]] = {}
    for at, tensor in enumerate(given):
        is_offsets = (
            not tensor.is_floating_point() and tensor.dim() == 1 and values.is_sorted(tensor)
        )
        resizable = tensor.numel() > 1 and tensor.is_contiguous() and not tensor.is_complex()
        # A cache that is only written takes rows of any length, at other places than were meant.
        resizable &= at not in base.first.written or not base.unread_elements(at).any()
        for axis in range(tensor.dim()) if resizable and not is_offsets else ():
            groups.setdefault(tuple(s[at][axis] for s in alike), []).append((at, axis))
    # A size that is passed as a number too would have to change with its axis.
    passed = {each.value for each in plain_arguments.of(base) if type(each.value) is int} - {1}
    free = {sizes: axes for sizes, axes in groups.items() if passed.isdisjoint(sizes)}
    return [(axes, set(sizes) == {1}) for sizes, axes in free.items()]


def _subsets(axes: list[_Axis], are_ones: bool) -> Iterator[tuple[_Axis, ...]]:
    """Yield each axis alone, two neighbouring tensors' together, and all the leading ones."""
    found: list[tuple[_Axis, ...]] = [(axis,) for axis in axes]
    found += [(a, b) for a, b in itertools.combinations(axes, 2) if b[0] == a[0] + 1]
    found += [tuple(axis for axis in axes if not axis[1]), tuple(axes)] * are_ones
    yield from (s for s in dict.fromkeys(found) if s and (are_ones or len(s) < len(axes)))


def _counts(run: ReferenceRun, axes: tuple[_Axis, ...]) -> bool:
    """Say whether the new floats change the result. They may meet only another tensor's padding."""
    given, new = tensors.within(run.inputs.args), {}
    for at, axis in ((at, axis) for at, axis in axes if given[at].is_floating_point()):
        new[given[at]] = given[at].double().clone()
        new[given[at]].select(axis, -1).mul_(0.5)
    inputs = run.inputs.replacing(new)
    return not new or bool(input_validity.accepted(run, inputs, input_validity.CHANGED))


def _lengthened(inputs: CallInputs, axes: tuple[_Axis, ...], factor: int) -> CallInputs:
    """Repeat the tensors along some axes. A whole factor keeps heads in whole groups."""
    places = itertools.count()

    def longer(tensor: torch.Tensor) -> torch.Tensor:
        at = next(places)
        repeats = [factor if (at, axis) in axes else 1 for axis in range(tensor.dim())]
        return jittered(tensor.repeat(repeats)) if factor in repeats else tensor

    return CallInputs(tensors.mapped(longer, inputs.args), inputs.parameters)
