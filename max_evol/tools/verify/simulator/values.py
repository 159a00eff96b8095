"""JAX's primitives on NumPy arrays. The evaluator rounds each result to its dtype."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

from max_evol.tools.verify.compare import is_float
from max_evol.tools.verify.simulator.plan import PrimitiveRule, StagedRule, pure


def widen(x: np.ndarray) -> np.ndarray:
    """Convert a narrow float to float32, in which it is computed before each rounding."""
    return x.astype(np.float32) if x.itemsize < 4 and _is_float(x.dtype) else x


_is_float = functools.cache(is_float)


def pointwise(function: Callable[..., Any]) -> PrimitiveRule:
    """Return the rule that applies `function` to widened operands."""

    def widening(*operands: np.ndarray) -> Any:
        return function(*map(widen, operands))

    return StagedRule(lambda eqn: widening if _has_narrow_floats(eqn) else function)


def _has_narrow_floats(eqn: Any) -> bool:
    return any(x.aval.dtype.itemsize < 4 and _is_float(x.aval.dtype) for x in eqn.invars)


def reduction(function: Any) -> PrimitiveRule:
    """Return the rule that reduces by a NumPy ufunc."""
    return lambda eqn, x: function.reduce(widen(x), axis=tuple(eqn.params["axes"]))


def convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast as the GPU does, which saturates into integers and 8-bit floats."""
    if _is_float(x.dtype) and dtype.kind in "iu":  # saturates, where NumPy wraps
        info = np.iinfo(dtype)
        wide = np.nan_to_num(x.astype(np.float64))
        return np.where(wide >= info.max, info.max, np.maximum(wide, info.min).astype(dtype))
    if dtype.itemsize == 1 and dtype.name.startswith(
        "float8"
    ):  # the GPU's conversion saturates too
        limit = float(ml_dtypes.finfo(dtype).max)
        return np.clip(widen(x), -limit, limit).astype(dtype)
    return widen(x).astype(dtype)


def repeated(x: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Do as `np.broadcast_to`, which costs more than most operations on a tile."""
    x = np.asarray(x)
    if x.shape == shape:
        return x
    if not (x.flags.c_contiguous and x.size and (x.size == 1 or x.shape == shape[-x.ndim :])):
        return np.broadcast_to(x, shape)
    strides = (0,) * len(shape) + (x.strides if x.size > 1 else ())
    return np.ndarray(shape, x.dtype, x, 0, strides[len(strides) - len(shape) :])


def to_tf32(x: np.ndarray) -> np.ndarray:
    """Clear the last 13 bits of a float32, which tensor cores ignore."""
    if x.dtype != np.float32:
        return x
    return (x.view(np.uint32) & np.uint32(0xFFFFE000)).view(np.float32)


def matmul(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if _is_float(a.dtype):
        return widen(a) @ widen(b)
    return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64)


def _unsigned(x: np.ndarray) -> np.ndarray:
    return x.view(f"u{x.itemsize}")


def _divide(x: np.ndarray, y: np.ndarray) -> Any:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


def _broadcast(eqn: Any, x: np.ndarray) -> np.ndarray:
    shape = eqn.params["shape"]
    kept = dict(zip(eqn.params["broadcast_dimensions"], x.shape, strict=True))
    return repeated(x.reshape([kept.get(axis, 1) for axis in range(len(shape))]), shape)


def _iota(eqn: Any) -> np.ndarray:
    shape, axis = eqn.params["shape"], eqn.params["dimension"]
    line = np.arange(shape[axis]).reshape([-1 if i == axis else 1 for i in range(len(shape))])
    return np.broadcast_to(line.astype(eqn.params["dtype"]), shape)


def _reshape(eqn: Any, x: np.ndarray) -> np.ndarray:
    order = eqn.params.get("dimensions") if eqn.primitive.name == "reshape" else None
    return (x if order is None else x.transpose(order)).reshape(eqn.outvars[0].aval.shape)


def _slice(eqn: Any, x: np.ndarray) -> np.ndarray:
    steps = eqn.params["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, eqn.params["start_indices"], eqn.params["limit_indices"], steps))]


def _product(eqn: Any) -> Callable[..., Any]:
    dtype = eqn.outvars[0].aval.dtype
    if all(x.aval.dtype == dtype for x in eqn.invars) and not _has_narrow_floats(eqn):
        return np.multiply
    return lambda x, y: np.multiply(*(widen(convert_like(eqn, v)) for v in (x, y)))


def _select(_: Any, which: np.ndarray, *options: np.ndarray) -> Any:
    if which.dtype == bool:
        return np.where(which, options[1], options[0])
    return np.choose(which, options, mode="clip")


def _bitcast(eqn: Any, x: np.ndarray) -> np.ndarray:
    aval = eqn.outvars[0].aval
    return np.ascontiguousarray(x).reshape(-1).view(aval.dtype).reshape(aval.shape)


def _round(eqn: Any, x: np.ndarray) -> Any:
    if eqn.params["rounding_method"].name == "TO_NEAREST_EVEN":
        return np.rint(widen(x))
    return np.trunc(x.astype(np.float64) + np.copysign(0.5, widen(x)))


def _erf_inv(x: np.ndarray) -> Any:
    from scipy.special import erfinv  # JAX depends on SciPy

    return erfinv(x)


def _leading_zeros(x: np.ndarray) -> Any:
    return 8 * x.itemsize - np.vectorize(lambda n: int(n).bit_length())(_unsigned(x))


_SAME_IN_NUMPY = "abs ceil floor exp exp2 expm1 log log2 log1p sqrt square cbrt sign"
_TRIGONOMETRY = "sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh"
POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in f"{_SAME_IN_NUMPY} {_TRIGONOMETRY}".split()},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "div": _divide,
    "rem": np.fmod,
    "pow": np.power,
    "max": np.maximum,
    "min": np.minimum,
    "clamp": lambda low, x, high: np.minimum(np.maximum(low, x), high),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": lambda x, n: np.left_shift(_unsigned(x), _unsigned(n)),
    "shift_right_logical": lambda x, n: np.right_shift(_unsigned(x), _unsigned(n)),
    "shift_right_arithmetic": lambda x, n: x.view(f"i{x.itemsize}") >> n.view(f"i{n.itemsize}"),
    "population_count": lambda x: np.bitwise_count(_unsigned(x)),
    "clz": _leading_zeros,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64)),
    "reciprocal": lambda x: 1 / x,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "erf": np.vectorize(math.erf, otypes=[float]),
    "erf_inv": _erf_inv,
    "is_finite": np.isfinite,
    "_copysign": np.copysign,
}
_HINTS = "copy stop_gradient max_contiguous multiple_of layout_cast reshard relayout name"

_MOVES: dict[str, PrimitiveRule] = {
    **dict.fromkeys(_HINTS.split(), lambda _, x: x),
    "optimization_barrier": lambda _, *operands: operands,
    "broadcast_in_dim": _broadcast,
    "broadcast_to": lambda eqn, x: np.broadcast_to(x, eqn.params["shape"]),
    "iota": _iota,
    "reshape": _reshape,
    "squeeze": _reshape,
    "slice": _slice,
    "transpose": lambda eqn, x: x.transpose(eqn.params["permutation"]),
    "concatenate": lambda eqn, *parts: np.concatenate(parts, eqn.params["dimension"]),
    "stack": lambda eqn, *parts: np.stack(parts, eqn.params["axis"]),
    "unstack": lambda eqn, x: list(np.moveaxis(x, eqn.params["axis"], 0)),
    "split": lambda eqn, x: np.split(x, np.cumsum(eqn.params["sizes"])[:-1], eqn.params["axis"]),
    "select_n": _select,
}

_ARITHMETIC: dict[str, PrimitiveRule] = {
    **{name: pointwise(function) for name, function in POINTWISE.items()},
    "mul": StagedRule(_product),
    "nextafter": lambda _, x, y: np.nextafter(x, y),
    "integer_pow": lambda eqn, x: widen(x) ** eqn.params["y"],
    "round": _round,
    "convert_element_type": lambda eqn, x: convert_like(eqn, x),
    "bitcast_convert_type": _bitcast,
    "reduce_sum": reduction(np.add),
    "reduce_prod": reduction(np.multiply),
    "reduce_max": reduction(np.maximum),
    "reduce_min": reduction(np.minimum),
    "argmax": lambda eqn, x: widen(x).argmax(*eqn.params["axes"]),
    "argmin": lambda eqn, x: widen(x).argmin(*eqn.params["axes"]),
    "cumsum": lambda eqn, x: widen(x).cumsum(eqn.params["axis"]),
    "debug_print": lambda *_: (),
}
# These compute nothing, so they mean the same on the host as in a kernel.
MOVES = {name: pure(rule) for name, rule in _MOVES.items()}
ARITHMETIC = {name: pure(rule) for name, rule in _ARITHMETIC.items()}


def convert_like(eqn: Any, x: np.ndarray) -> np.ndarray:
    """Cast to the dtype of an equation's result."""
    dtype = eqn.outvars[0].aval.dtype
    return x if x.dtype == dtype else convert(x, dtype)
