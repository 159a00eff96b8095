"""Other values at the same sizes. Only floats change, so index tables and lengths stay valid."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

import torch

from max_evol.capture import input_validity, tensors
from max_evol.capture.call import CallInputs
from max_evol.capture.examples import Args, jittered
from max_evol.capture.reference import ReferenceRun
from max_evol.capture.ttir.facts import SCALING, TtirKernel
from max_evol.capture.ttir.parse import walk

type TensorTransform = Callable[[torch.Tensor], torch.Tensor]

# On a tie, these turn a last-bit difference into a whole step.
_ROUNDS_TO_INTEGERS = {
    *("to_integer", "floor", "ceil", "trunc", "round", "rint", "nearbyint", "llrint", "llround"),
}
_HALVES = 7  # on each side of zero
_LARGEST_LEVEL = 1024  # of a quantised format, such as 127 or 448
_REGROUPED = {"scan", "reduce", "reduce_prod"}
_ALL, _FIRST, _LAST = slice(None), slice(1), slice(-1, None)
_LARGEST_EPSILON = 1e-4
_LEAST_SCALE = 2.0**-44  # of a row. Its squares are far from the subnormals, which hardware flushes


@dataclass(frozen=True)
class Variation:
    """A change to the values of the float inputs, and the checks that it must pass."""

    name: str
    purpose: Literal["magnitude", "special", "probe"]
    changes: tuple[TensorTransform, ...]  # the first that the source accepts is taken
    checks: tuple[input_validity.ValidityCheck, ...]
    chosen: slice = _ALL  # among the float tensors

    def candidates(self, inputs: CallInputs) -> Iterator[CallInputs]:
        for change in self.changes:
            yield _changed(inputs, change, self.chosen)


def variations(base: ReferenceRun) -> list[Variation]:
    """Return the changes of magnitude and the special values that suit the source's operations."""
    if not any(map(_is_data, tensors.within(base.inputs.args))):
        return []
    finite, not_finite = input_validity.OTHER_MAGNITUDE, input_validity.NOT_FINITE
    rescaled = (*finite, *input_validity.RESCALED)
    # In a dot, how far a NaN spreads from the second operand depends on which tiles are skipped.
    dots = _FIRST if "dot" in base.operations else _ALL
    inf, nan = math.inf, math.nan
    chosen = [
        Variation("large", "magnitude", tuple(map(_scaled, (128, 16, 4))), rescaled),
        Variation("tiny", "magnitude", tuple(map(_scaled, (2**-10, 2**-5))), rescaled),
        Variation("negative", "magnitude", _far_from_zero(base, -1), rescaled, _FIRST),
    ]
    if epsilons := [abs(c) for c in base.coverage.constants if 0 < abs(c) <= _LARGEST_EPSILON]:
        chosen.append(Variation("epsilon", "special", _near_epsilon(min(epsilons)), finite))
    if "reduce_index" not in base.operations:  # an argmax over NaN depends on the lanes' order
        chosen.append(Variation("nan", "special", (_sprinkled(nan),), not_finite, dots))
    # In a product, whether an infinity meets a zero first depends on how the terms are grouped.
    if "mul" not in base.operations or _REGROUPED.isdisjoint(base.operations):
        infinities = (_sprinkled(inf, -inf), _sprinkled(-inf))
        chosen.append(Variation("infinity", "special", infinities, not_finite, dots))
    if _ROUNDS_TO_INTEGERS.isdisjoint(base.operations):
        chosen.append(Variation("ties", "special", (_coarse,), finite))
    return chosen


def gradient_variations(base: ReferenceRun) -> list[Variation]:
    """Return the changes under which the backward pass is checked, given a run with one."""
    checks = input_validity.SPECIAL_GRADIENT
    finite = (v for v in variations(base) if v.name not in ("nan", "infinity"))
    rescaled = (*checks, *input_validity.RESCALED)
    chosen = [replace(v, checks=rescaled if v.purpose == "magnitude" else checks) for v in finite]
    zeros = Variation("zeros", "special", (in_some_rows(torch.zeros_like),), checks, _FIRST)
    return [zeros, *chosen] if chosen else []


def against_padding(base: ReferenceRun) -> list[Variation]:
    """Return values all of one sign, among which a padded 0 would win a maximum or a minimum."""
    if not any(map(_is_data, tensors.within(base.inputs.args))):
        return []
    signs = {"negative": (-1, "reduce_max"), "positive": (1, "reduce_min")}
    checks = input_validity.OTHER_MAGNITUDE
    return [
        Variation(f"ragged_{name}", "probe", _far_from_zero(base, sign), checks, _FIRST)
        for name, (sign, reduction) in signs.items()
        if not base.operations.isdisjoint((reduction, "reduce_index", "reduce"))
    ]


def left_padded(base: ReferenceRun) -> list[Variation]:
    """Return, for a softmax, rows that begin with -inf: a running maximum then starts at it."""
    if not (_is_softmax(base) and any(map(_is_data, tensors.within(base.inputs.args)))):
        return []
    masked = _LAST if "dot" in base.operations else _FIRST  # beside a dot, only a bias can be
    changes = (leading_run(-math.inf),)
    return [Variation("padded", "probe", changes, input_validity.PADDED, masked)]


def halves(base: ReferenceRun) -> Iterator[CallInputs]:
    """Yield, for a source that rounds, whole numbers and halves with scales of 1.

    Only they tell one rule of rounding from another. A scale that the source derives from a row's
    largest value is 1 if that value is the source's own largest level.
    """
    data = [tensor for tensor in tensors.within(base.inputs.args) if _is_data(tensor)]
    if not data or _ROUNDS_TO_INTEGERS.isdisjoint(base.operations):
        return
    places = torch.arange(data[0].numel(), device=data[0].device).view(data[0].shape)
    steps = (places * 4 % (2 * _HALVES + 1) - _HALVES) / 2
    levels = sorted(c for c in base.coverage.constants if _HALVES / 2 < c <= _LARGEST_LEVEL)

    def unit(tensor: torch.Tensor) -> torch.Tensor:
        is_scale = tensor.is_floating_point() and tensor is not data[0]
        return torch.ones_like(tensor) if is_scale else tensor

    args = [1.0 if type(a) is float and abs(a) > _LARGEST_EPSILON else a for a in base.inputs.args]
    unscaled = CallInputs(*tensors.mapped(unit, (tuple(args), base.inputs.parameters)))
    for planted in (*(torch.where(places % 8 == 0, c, steps) for c in levels[::-1][:2]), steps):
        yield unscaled.replacing({data[0]: planted})


def with_garbage(base: ReferenceRun) -> Iterator[CallInputs]:
    """Yield inputs with NaN wherever no kernel reads, as in a cache past each length."""
    given = base.inputs.tensors()
    partly = sorted(base.unread() - {*base.first.written}) if base.budget else ()
    new = {
        given[at]: given[at].double().masked_fill(base.unread_elements(at), math.nan)
        for at in partly
        if _is_data(given[at]) and given[at].is_contiguous()
    }
    yield from [base.inputs.replacing(new)] * bool(new)


def in_some_rows(change: TensorTransform) -> TensorTransform:
    """Apply a change to every third row, or to every third element of a vector."""

    def apply(values: torch.Tensor) -> torch.Tensor:
        rows = _rows(values).clone()
        rows[::3] = change(rows[::3])
        return rows.view(values.shape)

    return apply


def scattered(tensor: torch.Tensor, numbers: Iterable[object]) -> torch.Tensor:
    """Put the numbers in turn in every third place, and in the last."""
    flat, planted = tensor.flatten().clone(), tensor.new_tensor(list(numbers))
    places = torch.arange(0, len(flat), 3, device=flat.device)
    flat[places] = planted[places // 3 % len(planted)]
    if len(flat) > 2:
        flat[-1] = planted[0]
    return flat.view(tensor.shape)


def is_sorted(table: torch.Tensor) -> bool:
    """Say whether a table of integers rises along its rows, as offsets and positions do."""
    if not table.dim() or table.shape[-1] < 2 or table.dtype == torch.bool:
        return False
    steps = table.long().diff()
    return bool((steps >= 0).all() and steps.any())


def leading_run(number: float) -> TensorTransform:
    """Fill some rows up to their last element, as left padding does, which leaves whole tiles."""

    def change(rows: torch.Tensor) -> torch.Tensor:
        return torch.cat([torch.full_like(rows[:, :-1], number), rows[:, -1:]], 1)

    def apply(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.dim() > 1:
            return in_some_rows(change)(tensor)
        return change(tensor.reshape(1, -1)).view(tensor.shape)

    return apply


def uneven(inputs: CallInputs) -> CallInputs:
    """Return the inputs with noise in each constant float tensor, whose index nothing checks."""

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        level = _is_data(tensor) and bool((tensor.double() == tensor.flatten()[0].double()).all())
        return jittered(tensor) if level else tensor

    return CallInputs(*tensors.mapped(varied, (inputs.args, inputs.parameters)))


def reseeded(before: CallInputs, args: Args) -> CallInputs:
    """Return new inputs in which no float tensor stays as it was: weights of 1 hide faults."""
    earlier = iter(tensors.within(before.args))

    def fresh(tensor: torch.Tensor) -> torch.Tensor:
        old = next(earlier, None)
        return jittered(tensor) if old is not None and tensors.same_bits(old, tensor) else tensor

    return CallInputs(tensors.mapped(fresh, args), tensors.mapped(jittered, before.parameters))


def masked(base: ReferenceRun) -> list[CallInputs]:
    """Return, for a softmax, inputs whose rows hold the dtype's lowest number, as a mask does."""
    # Such a maximum swallows a log-sum-exp.
    if not (_is_softmax(base) and base.operations.isdisjoint(("log", "log2"))):
        return []
    data = [tensor for tensor in tensors.within(base.inputs.args) if _is_data(tensor)]
    # Once that number is scaled, `x * s - max` is 0 or huge, by whether the two steps are fused.
    on_host = not base.first.host_operations.isdisjoint(("mul", "div"))
    if on_host or any(map(_scales_before_exp, base.first.launches.kernels)):
        return []
    if not data or data[-1].dim() < 2 or data[-1].element_size() == 1:
        return []
    rows = data[-1].detach().reshape(-1, data[-1].shape[-1]).clone()
    rows[1::3] = torch.finfo(rows.dtype).min
    return [base.inputs.replacing({data[-1]: rows.view(data[-1].shape)})] if len(rows) > 1 else []


def _is_softmax(run: ReferenceRun) -> bool:
    return "reduce_max" in run.operations and not run.operations.isdisjoint(("exp", "exp2"))


def _scales_before_exp(kernel: TtirKernel) -> bool:
    own = (op.name for op in walk(kernel.body))
    called = (op.name for f in kernel.functions.values() if f is not kernel.body for op in walk(f))
    earlier = itertools.takewhile(lambda name: not name.startswith("math.exp"), own)
    return not SCALING.isdisjoint((*earlier, *called))


def _is_data(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_floating_point() and tensor.numel() > 1)


def _changed(inputs: CallInputs, change: TensorTransform, chosen: slice) -> CallInputs:
    data = [tensor for tensor in tensors.within(inputs.args) if _is_data(tensor)]

    def apply(tensor: torch.Tensor) -> torch.Tensor:
        if not any(tensor is each for each in data[chosen]):
            return tensor
        return tensors.like(tensor, change(tensor.detach().double()))

    return replace(inputs, args=tensors.mapped(apply, inputs.args))


def _scaled(factor: float) -> TensorTransform:
    return lambda values: values * factor


def _typical(values: torch.Tensor) -> torch.Tensor:
    return values.abs().nan_to_num(0, 0, 0).mean()


def _far_from_zero(base: ReferenceRun, sign: int) -> tuple[TensorTransform, ...]:
    """Move all values to one side of zero, where a masked lane that reads 0 is the extreme."""

    def moved(distance: float) -> TensorTransform:
        return lambda values: sign * (values.abs() + distance * _typical(values))

    # Far from zero, an 8-bit float would round every value to the same one.
    narrow = any(_is_data(t) and t.element_size() == 1 for t in base.inputs.tensors())
    return tuple(map(moved, (1,) if narrow else (128, 1)))


def _near_epsilon(epsilon: float) -> tuple[TensorTransform, ...]:
    """Scale rows so that their squares, or else their sizes, lie around a small constant."""

    def by_row(*scales: float) -> TensorTransform:
        def change(values: torch.Tensor) -> torch.Tensor:
            rows = _rows(values)
            cycle = rows.new_tensor([max(scale, _LEAST_SCALE) * bool(scale) for scale in scales])
            factors = cycle[torch.arange(len(rows), device=rows.device) % len(cycle), None]
            return (rows * factors).view(values.shape)

        return change

    root = math.sqrt(epsilon)
    return (
        by_row(root, epsilon / 16, 0, 1, root / 16, epsilon, 1),
        by_row(root, epsilon / 16, 1, root / 16, epsilon),
        by_row(root, 1, root / 16),
    )


def _rows(values: torch.Tensor) -> torch.Tensor:
    """Return a tensor as a matrix. Each element of a vector is a row."""
    return values.reshape(-1, values.shape[-1] if values.dim() > 1 else 1)


def _coarse(values: torch.Tensor) -> torch.Tensor:
    """Round to a few distinct values, zero among them."""
    step = 2 ** _typical(values).clamp(min=1e-30).log2().round()
    return (values / step).round() * step


def _sprinkled(*specials: float) -> TensorTransform:
    def change(values: torch.Tensor) -> torch.Tensor:
        flat = values.flatten().clone()
        flat[torch.randint(len(flat), (len(specials),))] = flat.new_tensor(specials)
        return flat.view(values.shape)

    return change
