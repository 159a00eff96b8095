"""The calls that a port must reproduce, each written to disk with the source's answer."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from max_evol.capture import data, input_validity, keywords, tensors
from max_evol.capture.call import CallInputs
from max_evol.capture.input_validity import RejectedError, ValidityCheck
from max_evol.capture.records import Array, Case, Gradient, Group, GuardSide
from max_evol.capture.reference import ReferenceRun, compile_together
from max_evol.capture.spec import refusal
from max_evol.capture.ttir.guards import COMPARISON, Side
from max_evol.failure import FailureError

# NaN in an output hides what a guard did there, so the search does not count on these cases.
_NOT_FINITE = ("nan", "infinity")


def outline(name: str, purpose: Any, seed: int, inputs: CallInputs) -> tuple[Case, dict[str, Any]]:
    """Return a case without data or outputs, and its input tensors by key."""
    found: dict[str, torch.Tensor] = {}
    positional, by_name = keywords.split(inputs.args)
    args = tuple(tensors.tree_of(v, f"arg{i}", found, True) for i, v in enumerate(positional))
    named = inputs.parameters.items()
    kwargs = {key: tensors.tree_of(v, f"parameter_{key}", found, True) for key, v in named}
    for i, (key, value) in enumerate(by_name.items()):  # keyed by their place in `inputs.args`
        kwargs[key] = tensors.tree_of(value, f"arg{len(args)}_0_{i}", found, True)
    return Case(name, purpose, seed, args, kwargs, None, None, None), found


def store(folder: Path, name: str, purpose: Any, seed: int, reference: ReferenceRun) -> Case:
    """Write a run's inputs and reference outputs under `folder`, and return its case."""
    case, inputs = outline(name, purpose, seed, reference.inputs)
    case = reference.answer.host_values.added_to(case, inputs)
    inputs |= {f"cotangent_{key}": value for key, value in reference.answer.cotangents.items()}
    contents = {
        folder / "inputs" / f"{name}.npz": tensors.mapped(tensors.to_numpy, inputs),
        folder / "references" / f"{name}.npz": reference.arrays(),
    }
    for path, arrays in contents.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            data.save(path, arrays)
        except OSError as error:
            raise refusal("unavailable", f"cannot write {path}: {error.strerror}") from None
    inputs_file, reference_file = map(str, contents)
    return replace(
        case,
        outputs=reference.answer.tree,
        inputs_file=inputs_file,
        reference_file=reference_file,
        precision=reference.precision,
    )


def _operations(reference: ReferenceRun) -> tuple[tuple[str, ...], ...]:
    return tuple(sorted(reference.operations)), tuple(sorted(reference.first.host_operations))


def with_backward(inputs: CallInputs, forward: Case) -> CallInputs:
    """Return inputs that also ask for the backward pass of a call like `forward`."""
    return replace(inputs, result_keys=tuple(leaf.key for leaf in data.leaves(forward.outputs)))


def gradient_of(forward: Case, backward: Case) -> Gradient:
    """Describe what `backward` differentiates, given the same call without a backward pass."""
    assert forward.outputs and isinstance(backward.outputs, Group)
    names = backward.outputs.keys
    results = (leaf for leaf in data.leaves(forward.outputs) if leaf.key in names)
    return Gradient(
        forward.outputs,
        {a.key: Array(f"cotangent_{a.key}", a.shape, a.dtype) for a in results},
        tuple(name.removeprefix("grad_") for name in names if name.startswith("grad_")),
    )


class KeptCall(NamedTuple):
    """A stored case, with the run that it was made from."""

    case: Case
    run: ReferenceRun


@dataclass
class CaseSet:
    """The cases of one launcher, what they reach, and the reason for each that is dropped."""

    example: ReferenceRun
    folder: Path
    seed: int
    cases: list[Case] = field(default_factory=list)
    dropped: dict[str, str] = field(default_factory=dict)
    _reached_by: dict[Side, list[str]] = field(default_factory=dict)  # the cases, by name

    def keep(
        self,
        name: str,
        purpose: str,
        run: ReferenceRun,
        seed: int | None = None,
        forward: Case | None = None,
    ) -> KeptCall:
        """Store a run as a case. One with a backward pass is that of a call like `forward`."""
        name = self._unused(name)
        case = store(self.folder, name, purpose, self.next_seed() if seed is None else seed, run)
        if forward:
            case = replace(case, gradient=gradient_of(forward, case))
        elif _operations(run) != _operations(self.example):
            case = replace(case, operations=_operations(run))  # a launcher may divide the work anew
        self.cases.append(case)
        # Other arguments may turn on code that the port makes no claim to have.
        for guard in run.guards if purpose != "probe" else ():
            for side in guard.sides.values():
                self._reached_by.setdefault(side, [])
        for side in run.coverage.reached & self._reached_by.keys() if purpose != "stray" else ():
            self._reached_by[side].append(name)
        return KeptCall(case, run)

    def keep_first(
        self,
        name: str,
        purpose: str,
        base: ReferenceRun,
        candidates: Iterable[CallInputs],
        checks: tuple[ValidityCheck, ...],
        forward: Case | None = None,
    ) -> KeptCall | None:
        """Keep the first of `candidates` that passes `checks` as the case `name`."""
        budget = max(input_validity.MAX_VARIATION_WORK, 2 * base.first.launches.work)
        for inputs in candidates:
            with self.dropping(name):
                run = input_validity.admitted(base, inputs, checks, budget)
                kept = self.keep(name, purpose, run, forward=forward)
                self.dropped.pop(name, None)
                return kept
        if purpose == "probe":  # it was a guess at what the inputs mean
            self.dropped.pop(name, None)
        return None

    def keep_sizes(
        self, purpose: str, runs: Iterable[tuple[str, ReferenceRun]], seed: int
    ) -> list[KeptCall]:
        """Keep the named runs at invented sizes, less any that the GPU shows to be rounding."""
        named, kept = list(runs), []
        compile_together(run for _, run in named)
        for name, run in named:
            with self.dropping(name):
                input_validity.judged(self.example, run, input_validity.SIZE_ON_THE_GPU)
                kept.append(self.keep(name, purpose, run, seed))
        return kept

    def keep_unknown(self, name: str, inputs: CallInputs) -> None:
        """Add a call that has no answer, since no value is known for the argument `UNKNOWN`."""
        self.cases.append(outline(name, "unknown", self.seed, inputs)[0])

    def sides(self) -> tuple[GuardSide, ...]:
        """Return each side of each guard in the kernels that ran, with the cases that reach it."""
        counted = sorted(side for side in self._reached_by if side.guard != COMPARISON)
        return tuple(GuardSide(*side, tuple(self._reached_by[side])) for side in counted)

    def reached(self) -> set[Side]:
        """Return the sides that a case with finite inputs has reached."""
        return {side for side, names in self._reached_by.items() if set(names) - {*_NOT_FINITE}}

    def _unused(self, name: str) -> str:
        """Number a name that is taken, as when two sizes lengthen one axis. It names files too."""
        taken = {case.name for case in self.cases}
        names = (f"{name}_{number}" if number > 1 else name for number in itertools.count(1))
        return next(each for each in names if each not in taken)

    def next_seed(self) -> int:
        return self.seed + len(self.cases)

    @contextlib.contextmanager
    def dropping(self, name: str) -> Iterator[None]:
        """Note why the case `name` is left out, if the block finds that the source rejects it."""
        try:
            yield
        except (RejectedError, FailureError) as error:
            if isinstance(error, FailureError) and error.failure.kind == "unavailable":
                raise
            self.dropped[name] = str(error)
