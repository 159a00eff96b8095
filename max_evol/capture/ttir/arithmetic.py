"""Elementwise operations. The evaluator rounds each result to its type."""

import functools
import math
from collections.abc import Callable

import numpy as np

from max_evol.capture.ttir import formats, ieee, libdevice, patterns
from max_evol.capture.ttir.formats import signed, unsigned
from max_evol.capture.ttir.parse import TtirOp
from max_evol.capture.ttir.state import EvaluationContext, Handler

_SIGNED_ORDER = (np.less, np.less_equal, np.greater, np.greater_equal)
_ORDERED = (np.equal, np.greater, np.greater_equal, np.less, np.less_equal, np.not_equal)


def _constant(context: EvaluationContext, op: TtirOp) -> np.ndarray:
    kind = op.types[0]
    value = formats.literal(op.attributes["value"], kind.element)
    return value.reshape((1,) * (1 + len(kind.shape)))


def _undefined(context: EvaluationContext, op: TtirOp) -> np.ndarray:
    kind = op.types[0]
    shape = (1, 2 + 3 * len(kind.shape)) if kind.window else (1,) * (1 + len(kind.shape))
    return np.zeros(shape, np.int64)


def _compare_integers(
    context: EvaluationContext, op: TtirOp, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    predicate = op.integer("predicate")
    if predicate < 2:
        return a != b if predicate else a == b
    read = signed if predicate < 6 else unsigned
    return _SIGNED_ORDER[(predicate - 2) % 4](read(a), read(b))


def _compare_floats(
    context: EvaluationContext, op: TtirOp, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """Compare floats. Where one is NaN, predicates 1 to 7 are false and 8 to 14 are true."""
    predicate = op.integer("predicate")
    unordered = np.isnan(a) | np.isnan(b)
    if predicate in (0, 15):
        return np.full_like(unordered, predicate == 15)
    if predicate in (7, 14):
        return unordered if predicate == 14 else ~unordered
    result = _ORDERED[(predicate - 1) % 7](a, b)
    return result | unordered if predicate > 7 else result & ~unordered


def _division(function: Callable[..., np.ndarray], read: Callable[..., np.ndarray]) -> Handler:
    """Make an integer division. By zero it is undefined, and gives -1, or 0 in a contrary run."""

    def divide(context: EvaluationContext, op: TtirOp, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        result = function(read(a), read(b)).view(signed(a).dtype)
        return result if b.all() else np.where(b == 0, int(context.mode.contrary) - 1, result)

    return divide


def _computed(context: EvaluationContext, op: TtirOp, value: np.ndarray) -> np.ndarray:
    """Give each NaN its sign. In float64 that follows the order of operands, which is left open."""
    if context.mode.contrary and op.types[0].element == "f64":
        return np.where(np.isnan(value), -value, value)
    return ieee.computed(value, op.types[0].element)


def _negated(context: EvaluationContext, result: np.ndarray, lanes: object) -> np.ndarray:
    """Leave `-x` open for the least int16, which the card may go on to use unwrapped."""
    if not (context.mode.contrary and result.dtype == np.int16):
        return result
    limits = np.iinfo(np.int16)
    return np.where((result == limits.min) & lanes, np.int16(limits.max), result)


def _divide_floats(
    context: EvaluationContext, op: TtirOp, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    element = op.types[0].element
    quotient = a * formats.rounded(1 / b, element) if context.mode.reciprocal else a / b
    return _computed(context, op, quotient)


def _sum(function: np.ufunc) -> Handler:
    """Make a sum or a difference. A nudged run takes a short number, such as 1, to be exact."""

    def add(context: EvaluationContext, op: TtirOp, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        if context.mode.nudged:
            a = np.where(unsigned(a) & 0xFE != 0, (unsigned(a) ^ 1).view(a.dtype), a)
        return _computed(context, op, function(a, b))

    return add


def _toward_zero(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b


def _remainder(
    context: patterns.KernelContext, op: TtirOp, a: np.ndarray, b: np.ndarray
) -> np.ndarray:
    """Return a - trunc(a / b) * b with a rounded quotient, as Triton compiles `%` on floats.

    It is not `fmod`: 1.0 % 0.1 is -1.5e-8, because the quotient rounds up to 10.
    """
    element = op.types[0].element
    quotient = formats.rounded(a, element) / formats.rounded(b, element)
    whole = np.trunc(formats.rounded(quotient, element))
    result = np.where(np.isinf(b), a, ieee.computed(ieee.fma(-whole, b, a), element))
    lost_sign = (np.signbit(a) & ~np.signbit(result)).any()
    if lost_sign and patterns.divides_by_power_of_two(context, op):
        return np.copysign(result, a)
    return result


def _shift(function: np.ufunc, read: Callable[..., np.ndarray]) -> Handler:
    """Make a shift. The card takes 32 bits of the distance, and past the width shifts all out."""

    def shift(context: EvaluationContext, op: TtirOp, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return function(read(a), read(b & 0xFFFFFFFF if b.itemsize == 8 else b))

    return shift


def _to_integer(prefix: str) -> Handler:
    """Make a conversion from floats. The card saturates at 16 bits or more, and then wraps.

    Triton does not say what NaN becomes, nor whether a narrow integer wraps or saturates. A
    constant that is out of range, such as a mask's -inf, is folded to any number.
    """

    def convert(context: patterns.KernelContext, op: TtirOp, value: np.ndarray) -> np.ndarray:
        bits = int(op.types[0].element[1:])
        through = max(bits, 16)
        if context.mode.contrary:
            beyond = np.abs(value) >= 2.0 ** (bits - (prefix == "int"))
            folded = patterns.chosen_constants(context, op) if beyond.any() else []
            value = np.where(np.isnan(value) | (beyond & np.isin(value, folded)), 0, value)
            through = 32 if bits == 16 else max(bits, 8)
        return formats.saturated(value, f"{prefix}{through}", op.operand_types[0].element)

    return convert


def _resize_float(context: EvaluationContext, op: TtirOp, value: np.ndarray) -> np.ndarray:
    """Convert between floats of 16 bits or more. From bfloat16 or float64, NaN keeps its sign."""
    if op.operand_types[0].element in ("bf16", "f64"):
        return value
    return ieee.computed(value, op.types[0].element)


def _convert_float(context: EvaluationContext, op: TtirOp, value: np.ndarray) -> np.ndarray:
    """Convert to or from 8 bits, or toward zero."""
    source, element = op.operand_types[0].element, op.types[0].element
    toward_zero = op.attributes.get("rounding") == "0"
    if (source, element) == ("f8E5M2", "bf16") and not context.mode.contrary:
        # Triton rescales the bits, and so reads the top exponent as that of ordinary numbers.
        return np.copysign(np.nan_to_num(np.abs(value), nan=1.75 * 2**16, posinf=2**16), value)
    value = ieee.computed(value, element)
    if formats.FLOATS[element].itemsize > 1 and not toward_zero:
        return value
    # These lose precision on purpose, so a precise run keeps them.
    return formats.narrowed(formats.rounded(value, source), element, toward_zero)


def _bitcast(context: EvaluationContext, op: TtirOp, value: np.ndarray) -> np.ndarray:
    if op.types[0].pointer:
        return value
    stored = value.astype(formats.STORAGE[op.operand_types[0].element])
    return stored.view(formats.STORAGE[op.types[0].element])


def _clamp(
    context: patterns.KernelContext, op: TtirOp, x: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Clamp `x`. Unless it propagates, NaN goes to the lower bound.

    A symmetric clamp limits the size and keeps the sign, so there it goes to the bound of its sign.
    Bounds that are NaN or out of order are undefined, and a contrary run gives another result.
    """
    larger, smaller = (np.maximum, np.minimum) if op.integer("propagateNan") else (np.fmax, np.fmin)
    ways_differ = np.isnan(x).any() or not (high > 0).all()
    if ways_differ and patterns.is_symmetric_clamp(context, op):
        size = smaller(np.abs(x), np.abs(high))
        result = np.where(np.signbit(x) == np.signbit(high), size, -size)
    else:
        result = ieee.extreme(smaller, ieee.extreme(larger, x, low), high)
    if context.mode.contrary:
        result = np.where(low <= high, result, (result == 0).astype(result.dtype))
    return ieee.computed(result, op.types[0].element)


def _select(
    context: EvaluationContext, op: TtirOp, test: np.ndarray, a: np.ndarray, b: np.ndarray
) -> object:
    return np.where(test.reshape(test.shape + (1,) * (a.ndim - test.ndim)), a, b)


def _offset(
    context: EvaluationContext, op: TtirOp, pointer: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    return pointer + signed(offset).astype(np.int64) * formats.STORAGE[op.types[0].element].itemsize


def _one_bit(wide: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Make a sum or a difference wrap on booleans too."""
    return lambda a, b: a ^ b if a.dtype == bool else wide(a, b)


def _plain(function: Callable[..., np.ndarray]) -> Handler:
    return lambda context, op, *operands: function(*operands)


def _instruction(function: Callable[..., np.ndarray]) -> Handler:
    return lambda context, op, *operands: _computed(context, op, function(*operands))


def _library(name: str) -> Handler:
    function, flushes = libdevice.REAL[name], libdevice.flushing(name)
    return lambda context, op, *operands: libdevice.apply(function, op, operands, flushes)


EXTREMES: dict[str, np.ufunc] = {
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
}
_FLOAT_INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "arith.mulf": np.multiply,
    "arith.negf": np.negative,
    "math.fma": ieee.fma,
    "tt.precise_sqrt": np.sqrt,
    **{name: functools.partial(ieee.extreme, function) for name, function in EXTREMES.items()},
}
_FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "arith.addi": _one_bit(np.add),
    "arith.muli": np.multiply,
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.maxsi": lambda a, b: np.maximum(signed(a), signed(b)),
    "arith.minsi": lambda a, b: np.minimum(signed(a), signed(b)),
    "arith.maxui": lambda a, b: np.maximum(unsigned(a), unsigned(b)),
    "arith.minui": lambda a, b: np.minimum(unsigned(a), unsigned(b)),
    "arith.extsi": signed,
    "arith.extui": unsigned,
    "arith.sitofp": signed,
    "arith.uitofp": unsigned,
    **dict.fromkeys(("arith.trunci", "tt.ptr_to_int", "tt.int_to_ptr"), np.asarray),
    "math.absf": np.abs,
    "tt.mulhiui": lambda a, b: libdevice.high_product(unsigned(a), unsigned(b)),
}

HANDLERS: dict[str, Handler] = {
    **{f"math.{name}": _library(name) for name in libdevice.REAL},
    **{name: _instruction(function) for name, function in _FLOAT_INSTRUCTIONS.items()},
    **{name: _plain(function) for name, function in _FUNCTIONS.items()},
    "arith.addf": _sum(np.add),
    "arith.subf": _sum(np.subtract),
    "arith.subi": lambda context, op, a, b: _negated(context, _one_bit(np.subtract)(a, b), a == 0),
    "math.absi": lambda context, op, a: _negated(context, np.abs(a), True),
    "arith.constant": _constant,
    "ub.poison": _undefined,
    "arith.cmpi": _compare_integers,
    "arith.cmpf": _compare_floats,
    "arith.divsi": _division(_toward_zero, signed),
    "arith.divui": _division(np.floor_divide, unsigned),
    "arith.remsi": _division(np.fmod, signed),
    "arith.remui": _division(np.fmod, unsigned),
    **dict.fromkeys(("arith.divf", "tt.precise_divf"), _divide_floats),
    "arith.remf": _remainder,
    "arith.shli": _shift(np.left_shift, unsigned),
    "arith.shrui": _shift(np.right_shift, unsigned),
    "arith.shrsi": _shift(np.right_shift, signed),
    "arith.extf": _resize_float,
    "arith.truncf": _resize_float,
    "arith.fptosi": _to_integer("int"),
    "arith.fptoui": _to_integer("uint"),
    "arith.select": _select,
    "arith.bitcast": _bitcast,
    "tt.bitcast": _bitcast,
    "tt.fp_to_fp": _convert_float,
    "tt.clampf": _clamp,
    "tt.addptr": _offset,
}


def elements(op: TtirOp) -> int:
    """Return the size of the largest tile that an operation touches."""
    return max((math.prod(kind.shape) for kind in op.types + op.operand_types), default=1)
