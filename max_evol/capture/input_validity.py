"""Decides whether the source gives a variation of its inputs a meaning."""

from collections.abc import Callable

import numpy as np
import torch

from max_evol.capture import tensors
from max_evol.capture.call import CallInputs, CallResult
from max_evol.capture.records import Array, Group
from max_evol.capture.reference import ReferenceRun, differences
from max_evol.capture.ttir.guards import Side
from max_evol.capture.ttir.parse import walk
from max_evol.capture.ttir.state import Mode
from max_evol.failure import FailureError

MAX_VARIATION_WORK = 10**9
SEARCH_WORK = 10**8  # of all the tries in one search
MAX_PROGRAMS = 4096  # in a case at the benchmark's extent. A port's are simulated one by one

_TILE_ALWAYS_ALLOWED = 1 << 14
_NOISE = 0.05  # of the output's size: past this, the source's answer is mostly rounding
_MOSTLY = 0.25  # of an output's elements: far more than ever fall on a tie
_VANISHED = 2.0**-12  # of an output's usual size
_BEYOND_ROUNDING = 16  # times the source's own error
_AS_MUCH = 0.9
_MASKED_GROWTH = 16
_MIN_TRIES, _MAX_TRIES = 4, 32
# A change of this share of an element's size is far above any rounding, in 16 bits and in 32.
_VISIBLE, _VISIBLE_IN_FLOAT32 = 1 / 32, 1 / 1024
_STEP = 1 / 256  # this share is less than a step of 1 among small integers
# What a kernel may newly do in a variation without putting the whole port at risk.
_ARITHMETIC = (
    *("arith.", "math.", "scf.if", "scf.yield", "tt.extern_elementwise", "tt.precise_"),
    *("tt.splat", "tt.broadcast", "tt.expand_dims", "tt.reduce", "tt.call", "tt.return"),
)

# Says what is wrong with a variation, given the example and the variation.
type ValidityCheck = Callable[[ReferenceRun, ReferenceRun], str | None]


class RejectedError(Exception):
    """The reason why a variation is left out."""


class UnchangedError(RejectedError):
    """The source accepts the variation, and gives the same result."""


def admitted(
    example: ReferenceRun,
    inputs: CallInputs,
    checks: tuple[ValidityCheck, ...],
    budget: int = MAX_VARIATION_WORK,
) -> ReferenceRun:
    """Run the source on a variation, and raise RejectedError unless it passes every check."""
    return judged(example, variation_of(example, inputs, budget), checks)


def variation_of(
    example: ReferenceRun, inputs: CallInputs, budget: int = MAX_VARIATION_WORK
) -> ReferenceRun:
    # Where the example could not be evaluated, neither can another of its size.
    alike = example.budget is None and inputs.shapes() == example.inputs.shapes()
    return ReferenceRun(example.loaded, inputs, None if alike else budget)


def judged(
    example: ReferenceRun, variation: ReferenceRun, checks: tuple[ValidityCheck, ...]
) -> ReferenceRun:
    """Return the variation, or raise RejectedError unless it passes every check."""
    try:
        for check in (_launches_nothing, _breaks_an_assumption, *checks):
            if reason := check(example, variation):
                raise (UnchangedError if check is _changes_no_bit else RejectedError)(reason)
    except FailureError as error:
        failure = error.failure
        line = f" (line {failure.line})" if failure.line else ""
        too_slow = failure.kind == "limit"
        raise RejectedError("too slow to check" if too_slow else failure.message + line) from None
    return variation


def accepted(
    example: ReferenceRun, inputs: CallInputs, checks: tuple[ValidityCheck, ...]
) -> ReferenceRun | None:
    """Return the run on a guess, if it is about as cheap as the example and passes every check."""
    try:
        return admitted(example, inputs, checks, max(SEARCH_WORK, 4 * example.first.launches.work))
    except RejectedError:
        return None


def affordable_tries(base: ReferenceRun) -> int:
    """Return how many variations of a run a search may try."""
    if base.budget is None:
        return _MIN_TRIES
    return min(max(SEARCH_WORK // max(base.first.launches.work, 1), _MIN_TRIES), _MAX_TRIES)


def reaching_beyond(reached: set[Side]) -> ValidityCheck:
    """Return a check that rejects a variation unless it reaches a side that is not among these."""

    def check(example: ReferenceRun, variation: ReferenceRun) -> str | None:
        return "it reaches nothing new" if variation.coverage.reached <= reached else None

    return check


def _launches_nothing(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    return None if variation.first.launches.kernels else "the source launches no kernel"


def _breaks_an_assumption(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    broken = variation.coverage.false_assumptions - example.coverage.false_assumptions
    return "a `tl.assume` of the source is false" if broken else None


def _disputed(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    if variation.disputed() and not example.disputed():
        return "the source's output depends on the order of the GPU's arithmetic"
    return None


def _cancels(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject a size at which an output's terms cancel, and fused products decide it."""
    if variation.disputed() > _MOSTLY >= example.disputed():
        return "an output is nothing but the rounding of the GPU's arithmetic"
    return None


def _undefined(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    if variation.undefined.keys() - example.undefined.keys():
        return "the source leaves part of its output undefined"
    return _nothing_to_compare(example, variation)


def _more_undefined(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject a variation of the same sizes that leaves any further element undefined."""
    before = example.undefined
    for key, mask in variation.undefined.items():
        if key not in before or mask.shape != before[key].shape or (mask & ~before[key]).any():
            return "the source leaves more of its output undefined"
    return _nothing_to_compare(example, variation)


def _races(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    return "the source's programs race" if variation.races - example.races else None


def _other_shapes(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    same = variation.first.tree == example.first.tree
    return None if same else "the source returns other shapes or numbers"


def _other_writes(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    same = variation.first.written == example.first.written
    return None if same else "the source writes to other arguments"


def _changes_nothing(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject a variation whose results, or gradients if it has any, are nearly the example's."""
    if variation.first.tree != example.first.tree:
        return None
    narrow = (
        t.is_floating_point() and t.element_size() < 4 for t in example.first.outputs.values()
    )
    wide = example.precision in ("float32", "float64") and not any(narrow)
    share = _VISIBLE_IN_FLOAT32 if wide else _VISIBLE
    changed = differences(example.first, variation.first, exact=False, share=share)
    wanted = (
        key
        for key in changed
        if key in _gradient_keys(example.first) or not example.inputs.result_keys
    )
    return None if any(wanted) else "the result stays the same"


def _changes_no_bit(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    before, after = example.first, variation.first
    same = before.tree == after.tree and not differences(before, after, exact=True)
    return "the result stays the same" if same else None


def _changes_a_bit(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    return None if _changes_no_bit(example, variation) else "the result changes"


def _gradient_keys(result: CallResult) -> set[str]:
    tree = result.tree
    named = zip(tree.keys, tree.items, strict=False) if isinstance(tree, Group) else ()
    return {
        leaf.key for name, leaf in named if name.startswith("grad_") and isinstance(leaf, Array)
    }


def _makes_nan(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    before, after = (
        {key for key in run.first.outputs if np.isnan(_defined(run, key)).any()}
        for run in (example, variation)
    )
    return "the source's output has NaN" if after - before else None


def _too_many_programs(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    many = variation.first.launches.programs > max(MAX_PROGRAMS, example.first.launches.programs)
    return f"it takes more than {MAX_PROGRAMS:,} programs" if many else None


def _nothing_to_compare(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    values = (_defined(variation, key) for key in variation.first.outputs)
    return None if any(np.isfinite(v).any() for v in values) else "no output is a finite number"


def _overflows(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    before, after = (
        {key for key in run.first.outputs if not np.isfinite(_defined(run, key)).all()}
        for run in (example, variation)
    )
    return "the source's output is no longer finite" if after - before else None


def _is_noise(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    for key in variation.precise:
        if _error(variation, key) > max(_NOISE, 2 * _error(example, key)):
            return "rounding, underflow or overflow decides the source's output"
    return None


def _saturates(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject a scale at which an output is all but gone, because equal terms cancel.

    A softmax of one 1 has the gradient `g - g * 1`. That is 0 in float64 too, so the source seems
    exact, but a compiler that forms `g` twice may round it in two ways.
    """

    def size(run: ReferenceRun, key: str) -> float:
        values = np.abs(_defined(run, key))
        return float(np.nan_to_num(values, posinf=0).mean()) if values.size else 0.0

    shared = variation.precise.keys() & example.first.outputs.keys()
    gone = [key for key in shared if size(variation, key) < _VANISHED * size(example, key)]
    nudged = variation.run(Mode(nudged=True)) if gone else variation.first
    for key in gone if nudged.tree == variation.first.tree else ():
        other = _defined(variation, key, tensors.to_numpy(nudged.outputs[key].double()))
        moved = np.abs(other - _defined(variation, key)).mean()
        if moved > (_VANISHED + _BEYOND_ROUNDING * _error(variation, key)) * size(variation, key):
            return "an output is only what is left of terms that cancel"
    return None


def _hinges_on_subnormals(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject a scale at which an exponential is subnormal, if the source asks whether it is 0."""
    if {"exp", "exp2"}.isdisjoint(variation.operations) or variation.budget is None:
        return None
    first, flushed = variation.first, variation.run(Mode(flushed=True))
    if flushed.tree == first.tree and differences(first, flushed, exact=False, share=_STEP):
        return "a subnormal number, which hardware may take for 0, decides the source's output"
    return None


def _is_inexact(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject values on a tie, unless every way to do the arithmetic puts them there."""
    first = variation.first
    for run in (variation.answer, *map(variation.run, (Mode(precise=True), Mode(reciprocal=True)))):
        masks = (
            differences(first, run, exact=False, share=_STEP) if run.tree == first.tree else None
        )
        if masks is None or masks.keys() - variation.undefined.keys():
            return "the last bit of a quotient or a product decides the source's output"
    return None


def _larger_tiles(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    before, after = example.first.launches.kernels, variation.first.launches.kernels
    # A port is compiled at every checked size, so these would limit its tiles at the real ones.
    if max(k.dot_operands for k in after) > max(k.dot_operands for k in before):
        return "its dots need more shared memory than the example's"
    if max(k.tile for k in after) > max(_TILE_ALWAYS_ALLOWED, *(k.tile for k in before)):
        return "its tiles are much larger than the example's"
    return None


def _ignores_input(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    indexed = any(not tensor.is_floating_point() for tensor in example.inputs.tensors())
    if indexed or example.budget is None or not variation.unread() - example.unread():
        return None
    return "the source ignores part of its input"


def _ignores_more(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject sizes at which the kernels pass over the new part of a buffer."""
    before, after = example.shares_read(), variation.shares_read()
    pairs = zip(before, after, strict=False)
    if len(before) != len(after) or any(new < _AS_MUCH * old for old, new in pairs):
        return "the source ignores part of its input"
    return None


def _needs_64_bits(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    def fit(run: ReferenceRun) -> bool:
        keys = (key for key, t in run.first.outputs.items() if t.dtype == torch.int64)
        return all(np.abs(_defined(run, key)).max(initial=0) < 2**31 for key in keys)

    return "an output no longer fits in 32 bits" if fit(example) and not fit(variation) else None


def _reads_in_part(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject a new array that is too large, unless it is a vector that an index may pick from."""
    indexed = any(not tensor.is_floating_point() for tensor in example.inputs.tensors())

    def count(run: ReferenceRun) -> int:
        return sum(len(run.inputs.shapes()[at]) > indexed for at in run.unread())

    return "the source reads only a part of it" if count(variation) > count(example) else None


def _other_path(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    """Reject a variation that does other work than the example.

    Every case is traced, so such a one could cost the port that was asked for.
    """
    before, after = example.first, variation.first
    kernels = [[kernel.name for kernel in run.launches.kernels] for run in (before, after)]
    new = _instructions(variation) - _instructions(example)
    same = kernels[0] == kernels[1] and after.host_operations <= before.host_operations
    if same and all(name.startswith(_ARITHMETIC) for name in new):
        return None
    return "the source then does other work: to check it, add such inputs to get_check_inputs()"


def _instructions(reference: ReferenceRun) -> set[str]:
    regions = (r for kernel in reference.first.launches.kernels for r in kernel.functions.values())
    return {op.name for region in regions for op in walk(region)}


def _is_no_mask(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    before, after = (
        max(
            np.abs(np.nan_to_num(_defined(run, key), nan=0, neginf=0, posinf=0)).max(initial=0)
            for key in run.first.outputs
        )
        for run in (example, variation)
    )
    return "the lowest number reaches the output" if after > _MASKED_GROWTH * before else None


def _depends_on_config(example: ReferenceRun, variation: ReferenceRun) -> str | None:
    reason = _disagreement(variation)
    return reason if reason and not (example.budget and _disagreement(example)) else None


def _disagreement(reference: ReferenceRun) -> str | None:
    for choice in range(1, reference.first.launches.choices):
        try:
            other = reference.run(Mode(), choice)
        except FailureError as error:
            return f"with another autotune config, {error.failure.message}"
        if other.tree != reference.first.tree or differences(reference.first, other, exact=False):
            return "the source's autotune configs disagree"
    return None


def _defined(reference: ReferenceRun, key: str, values: np.ndarray | None = None) -> np.ndarray:
    if values is None:
        output = reference.first.outputs[key]
        values = tensors.to_numpy(
            (output.abs() if output.is_complex() else output).to(torch.float64)
        )
    mask = reference.undefined.get(key)
    return values if mask is None else values[~tensors.to_numpy(mask)]


def _error(reference: ReferenceRun, key: str) -> float:
    """Return the source's error against its precise run, relative to the size of the output."""
    if key not in reference.precise:
        return 0.0
    values, exact = _defined(reference, key), _defined(reference, key, reference.precise[key])
    finite = np.isfinite(values)
    if (finite != np.isfinite(exact)).any():
        return float("inf")
    values, exact = values[finite], exact[finite].astype(np.float64)
    return float(np.abs(values - exact).sum() / (np.abs(exact).sum() or 1))


RESCALED: tuple[ValidityCheck, ...] = (_saturates, _hinges_on_subnormals)  # after its pass's own
OTHER_VALUES: tuple[ValidityCheck, ...] = (_undefined,)
OTHER_MAGNITUDE: tuple[ValidityCheck, ...] = (_undefined, _overflows, _is_noise, _disputed)
TURNED_ON: tuple[ValidityCheck, ...] = (_other_path, *OTHER_MAGNITUDE)
MASKED: tuple[ValidityCheck, ...] = (_is_no_mask, *OTHER_MAGNITUDE)
NOT_FINITE: tuple[ValidityCheck, ...] = (_nothing_to_compare, _is_noise, _disputed)
_ANY_SIZE: tuple[ValidityCheck, ...] = (_undefined, _overflows, _ignores_input, _depends_on_config)
# Triton must compile a size for this one, so it comes last, once several have compiled together.
SIZE_ON_THE_GPU: tuple[ValidityCheck, ...] = (_cancels,)
OTHER_SIZE: tuple[ValidityCheck, ...] = (_larger_tiles, *_ANY_SIZE)
# Its tiles may be of any size, since a port need not compile for it.
EXTENT: tuple[ValidityCheck, ...] = (_too_many_programs, *_ANY_SIZE)
ONE_ROW: tuple[ValidityCheck, ...] = (*EXTENT, _cancels, _is_noise, _saturates)
UNTIED: tuple[ValidityCheck, ...] = (_ignores_more, _other_writes, *EXTENT, _cancels, _races)
WIDE: tuple[ValidityCheck, ...] = (_needs_64_bits,)
_FOUND: tuple[ValidityCheck, ...] = (
    _more_undefined,
    _races,
    _is_noise,
    _disputed,
    _depends_on_config,
)
FOUND: tuple[ValidityCheck, ...] = (_other_path, _other_shapes, _overflows, *_FOUND)
FOUND_INFINITE: tuple[ValidityCheck, ...] = (_other_path, _other_shapes, _makes_nan, *_FOUND)
EXACT: tuple[ValidityCheck, ...] = (*FOUND, _is_inexact)
PADDED: tuple[ValidityCheck, ...] = (_makes_nan, _more_undefined, _is_noise, _disputed)
OTHER_ARGUMENT: tuple[ValidityCheck, ...] = (
    *(_other_writes, _changes_nothing, _overflows, _ignores_input),
    *_FOUND,
)
FURTHER_ARGUMENT: tuple[ValidityCheck, ...] = (
    *(_other_writes, _changes_no_bit, _overflows, _ignores_input),
    *(_undefined, _races, _is_noise, _disputed, _depends_on_config),
)
OTHER_GRADIENT_ARGUMENT: tuple[ValidityCheck, ...] = (_other_shapes, *OTHER_ARGUMENT)
CHANGED: tuple[ValidityCheck, ...] = (_changes_no_bit,)
UNCHANGED: tuple[ValidityCheck, ...] = (_changes_a_bit, _disputed)
FILLED_IN: tuple[ValidityCheck, ...] = (_changes_no_bit, _overflows, *_FOUND, _reads_in_part)
OTHER_GRADIENT: tuple[ValidityCheck, ...] = (
    _larger_tiles,
    _undefined,
    _overflows,
    _is_noise,
    _cancels,
)
TURNED_ON_GRADIENT: tuple[ValidityCheck, ...] = (_other_path, *OTHER_GRADIENT)
SPECIAL_GRADIENT: tuple[ValidityCheck, ...] = (*TURNED_ON_GRADIENT, _disputed)
EXTENT_GRADIENT: tuple[ValidityCheck, ...] = (
    _too_many_programs,
    _undefined,
    _overflows,
    _is_noise,
    _cancels,
)
PROBE_GRADIENT: tuple[ValidityCheck, ...] = (*EXTENT_GRADIENT, _disputed)
STRAY_GRADIENT: tuple[ValidityCheck, ...] = (*SPECIAL_GRADIENT, _races)
