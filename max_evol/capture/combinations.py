"""Puts together changes that other cases make alone, since a fault may need two at once.

Label smoothing that reaches an ignored row needs both a smoothing and an ignored label.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from max_evol.capture import input_validity, plain_arguments
from max_evol.capture.plain_arguments import PlainArgument
from max_evol.capture.reference import ReferenceRun

_MAX_PAIRS = 3
_MAX_ARGUMENTS = 6


class GuardChanges:
    """For each tensor of a run, the first values with which the search reached a guard."""

    def __init__(self, base: ReferenceRun, found: Sequence[ReferenceRun]) -> None:
        self._base = base
        self._new: dict[torch.Tensor, torch.Tensor] = {}
        for run in found:
            pairs = zip(base.inputs.tensors(), run.inputs.tensors(), strict=True)
            changed = {old: new for old, new in pairs if old is not new}
            if len(changed) == 1:
                self._new = changed | self._new

    def pairs(self) -> Iterator[ReferenceRun]:
        """Yield valid runs with two tensors changed. Their special values share the same rows."""
        in_order = [tensor for tensor in self._base.inputs.tensors() if tensor in self._new]
        pairs = itertools.combinations(sorted(in_order, key=torch.is_floating_point), 2)
        yield from filter(None, map(self._run, itertools.islice(pairs, _MAX_PAIRS)))

    def mixed(self) -> ReferenceRun:
        """Return a run whose tables have special integers among mostly ordinary ones, if any."""
        tables = [
            old
            for old, new in self._new.items()
            if not old.is_floating_point() and _is_partly_changed(old, new)
        ]
        choices = [tables, tables[-1:]][: len(tables)]
        return next(filter(None, map(self._run, choices)), self._base)

    def _run(self, chosen: Sequence[torch.Tensor]) -> ReferenceRun | None:
        inputs = self._base.inputs.replacing({old: self._new[old] for old in chosen})
        return input_validity.accepted(self._base, inputs, input_validity.FOUND_INFINITE)


def _is_partly_changed(old: torch.Tensor, new: torch.Tensor) -> bool:
    """Say whether about half of a table, or more, is as it was. The two may be on two devices."""
    changed = int((old.long().cpu() != new.long().cpu()).sum())
    return old.numel() > 1 and 2 * changed <= old.numel() + 1


def all_arguments(base: ReferenceRun, varied: Sequence[ReferenceRun]) -> ReferenceRun | None:
    """Return a run with as many of the arguments of `varied` as go together, if two do."""
    new: dict[PlainArgument, Any] = {}
    for run in varied:
        new |= {a: v for a, v in plain_arguments.differing(base, run).items() if a not in new}
    taken: dict[PlainArgument, Any] = {}
    last = base
    for argument in list(new)[:_MAX_ARGUMENTS] if len(new) > 1 else ():
        inputs = plain_arguments.changed(base, taken | {argument: new[argument]})
        if further := input_validity.accepted(last, inputs, input_validity.FURTHER_ARGUMENT):
            taken[argument], last = new[argument], further
    return last if len(taken) > 1 else None
