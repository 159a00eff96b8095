"""Tolerances, from the dtype, the output's scale and the source's own error."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from max_evol.capture import data
from max_evol.capture.records import Case
from max_evol.tools.verify import outputs
from max_evol.tools.verify.compare import Reference, Tolerance, as_real, is_float

# What another order of summation, or another library's exp, may cost.
_FLOAT32_SLACK = 64 * 2.0**-23
_FLOAT64_SLACK = 2.0**-40
_ULPS = 2
# A port errs as much as the source but in other places, so it gets a multiple of that error.
_MARGIN = 4.0
_SPREAD_MARGIN = 2.5
# Extreme inputs put all of the error in a few ill-conditioned elements: too few to measure well.
_EXTREME_MARGIN = 16.0
_EXTREME = ("magnitude", "special", "probe", "stray")
_ENOUGH_ELEMENTS = 256
_OUTLIER = 32  # times the 95th percentile
# Sums are longer at benchmark size, where there is no higher-precision run.
_LONGER_SUMS = 16


@dataclass(frozen=True)
class ExpectedOutput:
    """One output of one case, with its reference and its tolerance."""

    case: Case
    label: str
    key: str
    reference: Reference
    defined: np.ndarray | None
    tolerance: Tolerance
    measured: bool  # the tolerance rests on a higher-precision run of this very case


def expectations(
    cases: Sequence[Case], others: Sequence[ExpectedOutput] = ()
) -> list[ExpectedOutput]:
    """Return every output of these cases.

    One with no higher-precision run borrows from the rest.
    """
    found = [item for case in cases for item in _of_case(case)]
    # The error of a very long sum must not widen another case's tolerance.
    unusual = (*_EXTREME, "extent")
    ordinary = [e for e in (*found, *others) if e.measured and e.case.purpose not in unusual]
    return [_with_peers(item, [e for e in ordinary if _kind(e) == _kind(item)]) for item in found]


def _kind(item: ExpectedOutput) -> tuple[object, ...]:
    """Return what two outputs must share for one to lend the other its tolerance."""
    return item.label, item.reference.want.dtype, item.case.precision


def rounding_only(dtype: np.dtype, precision: str) -> Tolerance:
    """Return the tolerance for a source that makes no error beyond rounding its result."""
    if not is_float(dtype):
        return Tolerance()
    info = ml_dtypes.finfo(dtype)
    slack = _FLOAT64_SLACK if dtype.name == precision == "float64" else _FLOAT32_SLACK
    # Hardware may flush float32's subnormals to zero, while narrower formats round into theirs.
    least = max(_ULPS * float(info.smallest_subnormal), 2.0**-126 if dtype.itemsize < 8 else 0.0)
    return Tolerance(max(_ULPS * float(info.eps), slack), slack, least)


def _of_case(case: Case) -> list[ExpectedOutput]:
    arrays = outputs.references(case)
    return [_of_output(case, name, a.key, arrays) for name, a in outputs.labelled(case).items()]


def _of_output(
    case: Case, label: str, key: str, arrays: Mapping[str, np.ndarray]
) -> ExpectedOutput:
    want, precise, defined = arrays[key], arrays.get(f"{key}.precise"), arrays.get(f"{key}.defined")
    if want.dtype.kind == "c":
        want, defined = as_real(want), defined if defined is None else np.stack([defined] * 2, -1)
    tolerance = rounding_only(want.dtype, case.precision)
    if precise is None or not is_float(want.dtype):
        return ExpectedOutput(case, label, key, Reference(want, defined), defined, tolerance, False)
    with np.errstate(all="ignore"):
        # Where the source overflowed on its way to a result that fits, it defines no answer.
        lost = ~np.isfinite(want) & np.isfinite(precise.astype(want.dtype))
        if lost.any():
            defined = ~lost if defined is None else defined & ~lost
        reference = Reference(want, defined)
        tolerance = _widened(tolerance, reference, precise, defined, case.purpose in _EXTREME)
    if case.purpose not in _EXTREME:
        tolerance = _capped(tolerance, max(_epsilon(case.precision), _epsilon(want.dtype.name)))
    return ExpectedOutput(case, label, key, reference, defined, tolerance, True)


def _widened(
    base: Tolerance,
    reference: Reference,
    precise: np.ndarray,
    defined: np.ndarray | None,
    extreme: bool,
) -> Tolerance:
    """Make room for the error that the source itself has against its higher-precision run."""
    want = reference.want.astype(np.float64).reshape(-1)
    error = want - precise.astype(np.float64).reshape(-1)
    index = np.flatnonzero(np.isfinite(error) & (True if defined is None else defined.reshape(-1)))
    if not index.size or not reference.scale:
        return base
    want, error, scales = want[index], error[index], reference.scales(index)
    few = index.size < _ENOUGH_ELEMENTS
    if not (extreme or few):
        # A floor or a comparison that falls the other way at higher precision is not rounding.
        ceiling = _OUTLIER * _typical(np.abs(error) / scales) * scales
        error = np.clip(error, -ceiling, ceiling)
    # What rounding the result accounts for is allowed already.
    excess = np.abs(error) - base.relative / 4 * np.abs(want) - base.absolute
    worst = max(float((excess / scales).max()), 0.0)
    margin = _EXTREME_MARGIN if extreme else _MARGIN
    tolerance = replace(base, scaled=base.scaled + margin * worst)
    if extreme or few:
        return tolerance
    spread = float(np.abs(error).mean()) / reference.scale
    bias = abs(float((error * np.sign(want)).mean())) / reference.scale
    # Two results differ on average as much after rounding as before it, so the last rounding
    # earns no allowance here. That is what shows one rounding too many.
    dtype = reference.want.dtype
    rounded = precise.reshape(-1)[index].astype(dtype).astype(np.float64)
    inner = np.fmin(np.abs(want - rounded), 2 * np.abs(error)).mean() / reference.scale
    approximations = float(ml_dtypes.finfo(dtype).eps) / 16
    return replace(
        tolerance,
        spread=base.scaled + approximations + _SPREAD_MARGIN * float(inner),
        bias=base.scaled + 2 * bias + 0.75 * spread,
    )


def _capped(tolerance: Tolerance, epsilon: float) -> Tolerance:
    """Limit a tolerance. A source that rounds on purpose is far from float64: that is no excuse."""
    most = min(max(128 * epsilon, 2.0**-7), 0.25)
    spread, bias = (
        min(limit, most / 8) if math.isfinite(limit) else limit
        for limit in (tolerance.spread, tolerance.bias)
    )
    return replace(tolerance, scaled=min(tolerance.scaled, most), spread=spread, bias=bias)


def _epsilon(name: str) -> float:
    return 2.0**-10 if name == "tf32" else float(ml_dtypes.finfo(data.dtype_named(name)).eps)


def _typical(errors: np.ndarray) -> float:
    """Return the 95th percentile of the errors, less exact elements such as those of a mask."""
    return float(np.quantile(errors[errors > 0], 0.95)) if errors.any() else 0.0


def _with_peers(item: ExpectedOutput, peers: Sequence[ExpectedOutput]) -> ExpectedOutput:
    own = item.tolerance
    if not is_float(item.reference.want.dtype):
        return item
    if not item.measured:
        return replace(item, tolerance=_borrowed(item, [peer.tolerance for peer in peers]))
    if item.reference.count >= _ENOUGH_ELEMENTS or not peers:
        return item
    # A handful of sums may all come out small, or nearly exact, by luck.
    scaled = max(own.scaled, *(peer.tolerance.scaled for peer in peers))
    alike = [
        peer.tolerance.scaled * peer.reference.scale
        for peer in peers
        if item.case.purpose not in _EXTREME and peer.reference.count < _ENOUGH_ELEMENTS
    ]
    absolute = own.absolute + (float(np.median(alike)) if alike else 0.0)
    return replace(item, tolerance=replace(own, scaled=scaled, absolute=absolute))


def _borrowed(item: ExpectedOutput, peers: Sequence[Tolerance]) -> Tolerance:
    own = item.tolerance
    least = own.scaled * _LONGER_SUMS
    if not peers:
        return replace(own, scaled=least + 8 * _epsilon(item.case.precision))

    def widest(values: list[float]) -> float:
        return least + 2 * max(filter(math.isfinite, values), default=math.inf)

    tolerance = replace(own, scaled=widest([peer.scaled for peer in peers]))
    if item.reference.count < _ENOUGH_ELEMENTS or item.case.purpose in _EXTREME:
        return tolerance
    spread, bias = widest([p.spread for p in peers]), widest([p.bias for p in peers])
    return replace(tolerance, spread=spread, bias=bias)
