"""Values for an argument that is None, so that a port cannot ignore a bias or a mask."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from max_evol.capture import compared_constants, input_validity, plain_arguments, tensors
from max_evol.capture.call import CallInputs
from max_evol.capture.examples import jittered
from max_evol.capture.input_validity import RejectedError, UnchangedError
from max_evol.capture.opaque import OpaqueValue
from max_evol.capture.plain_arguments import PlainArgument
from max_evol.capture.records import UNKNOWN
from max_evol.capture.reference import ReferenceRun, differences
from max_evol.capture.ttir.state import Mode
from max_evol.failure import FailureError

_TRIES = 3  # times as many as in other searches, since most end before a kernel has run
_REFUSALS = (AssertionError, NotImplementedError, ValueError)


def filled_in(base: ReferenceRun, argument: PlainArgument) -> ReferenceRun | CallInputs | None:
    """Return a valid run whose result changes because an argument is not None.

    If the source reads the argument but takes no guess, return the inputs with `UNKNOWN` for it.
    """
    probe = plain_arguments.changed(base, {argument: OpaqueValue()})
    try:
        run = ReferenceRun(base.loaded, probe, base.budget).run(Mode())
        if run.tree == base.first.tree and not differences(base.first, run, exact=True):
            return None
        refused = False
    except FailureError as error:
        refused = isinstance(error.__cause__, _REFUSALS)
    found, accepted = _search(base, argument, {})
    if not (found or accepted or refused):
        return plain_arguments.changed(base, {argument: UNKNOWN})
    turned = ({flag: True} for flag in _waiting_flags(base) if accepted)
    return found or next(filter(None, (_search(base, argument, t)[0] for t in turned)), None)


def _search(
    base: ReferenceRun, argument: PlainArgument, flags: dict[PlainArgument, Any]
) -> tuple[ReferenceRun | None, bool]:
    """Return the first valid run with another result, and whether the source took any guess."""
    budget = max(input_validity.SEARCH_WORK, 4 * base.first.launches.work)
    tries, accepted = _TRIES * input_validity.affordable_tries(base), False
    for guesses in _guesses(base, argument):
        for value in itertools.islice(guesses, tries):
            inputs = plain_arguments.changed(base, flags | {argument: value})
            try:
                run = input_validity.admitted(base, inputs, input_validity.FILLED_IN, budget)
                return _weighted(run, argument, value) or run, True
            except UnchangedError:
                accepted = True
                if isinstance(value, torch.Tensor):  # as `out`, where another dtype would be misuse
                    break
            except RejectedError:
                continue
    return None, accepted


def _weighted(run: ReferenceRun, argument: PlainArgument, value: Any) -> ReferenceRun | None:
    """Return the run with fractions for an array's ones, if the source takes it as numbers."""
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return None
    inputs = run.inputs.replacing({value: jittered(value)})
    is_mask = (
        "mask" in argument.name.lower()
    )  # a port may select by one that the source multiplies by
    return None if is_mask else input_validity.accepted(run, inputs, input_validity.FILLED_IN)


def _waiting_flags(base: ReferenceRun) -> Iterator[PlainArgument]:
    """Yield the flags that cannot be turned on alone, as `has_bias` cannot without a bias."""
    for flag in (each for each in plain_arguments.of(base) if each.value is False):
        try:
            input_validity.admitted(base, plain_arguments.changed(base, {flag: True}), ())
        except RejectedError:
            yield flag


def _guesses(base: ReferenceRun, argument: PlainArgument) -> list[Iterable[Any]]:
    """Return values of each annotated type, or else of the usual types.

    Nothing says what they mean, so numbers are whole and arrays hold 0 and 1. A right port may
    then take either as a count, an index, a mask or a float.
    """
    compared = compared_constants.by_name(base).get(argument.name.lower(), [])
    kinds: dict[str, Iterable[Any]] = {
        "str": dict.fromkeys(option for option in compared if type(option) is str),
        "int": (2, 1),
        "float": (2.0, 0.375),
        "Tensor": _arrays(base),
        "bool": (True, False),
    }
    annotated = [kind for kind in kinds if re.search(rf"{kind}\b", argument.annotation)]
    return [kinds[kind] for kind in annotated or ("str", "int", "Tensor")]


def _arrays(base: ReferenceRun) -> Iterator[torch.Tensor]:
    """Yield arrays with the axes of the inputs and outputs, the smallest first."""
    known = [*base.inputs.tensors(), *base.first.outputs.values()]
    runs = (
        tuple(tensor.shape[start:end])
        for tensor in known
        for start, end in itertools.combinations(range(tensor.dim() + 1), 2)
    )
    # An array that is too small is found out of bounds, but one too large may pass unseen.
    shapes = sorted(dict.fromkeys([*runs, (1,)]), key=lambda shape: torch.Size(shape).numel())
    floats = [tensor.dtype for tensor in known if tensor.is_floating_point()][:1]
    dtypes = dict.fromkeys([*floats, torch.int32, torch.float32, torch.bool])
    generator = torch.Generator().manual_seed(len(shapes))
    for dtype, shape in itertools.product(dtypes, shapes):
        bits = torch.randint(2, shape, generator=generator)
        if bits.numel():
            bits.view(-1)[0], bits.view(-1)[-1] = 0, 1 + (bits.numel() == 1)
            yield tensors.laid_out(bits.to(dtype), None)
