"""Casts and operators, with compiled Triton's types and results."""

from dataclasses import replace
from math import frexp

from max_evol.compiler import ir
from max_evol.compiler.frontend import precision
from max_evol.compiler.frontend.builder import KernelBuilder
from max_evol.compiler.frontend.values import Operand, Static, UnsupportedError, shape_of
from max_evol.compiler.ir import COMPARISONS, Shape, Value, dtypes, static
from max_evol.compiler.ir.static import Expr, call

_BITWISE = {"and": "bitand", "or": "bitor"}
_PYTHON = {"div": "truediv", "idiv": "floordiv", "rem": "mod", **_BITWISE}
# Python's numbers stand in for these. Narrower types need real rounding and wrapping.
_STATIC_TYPES = ("bool", "int32", "int64", "uint32", "uint64", "float32", "float64")
_SIX_DECIMALS_SHOW = 1e-2  # above this, they are far finer than bfloat16


def is_weak(b: KernelBuilder, operand: Operand) -> bool:
    return not isinstance(operand, Value) and b.static(operand).weak


def typed(b: KernelBuilder, operand: Operand) -> Operand:
    """Make a constexpr a scalar of its own type, as an assignment and most functions do."""
    return operand if isinstance(operand, Value) else replace(b.static(operand), weak=False)


def cast(b: KernelBuilder, operand: Operand, dtype: str) -> Operand:
    source = b.dtype(operand)
    if source == dtype:
        return typed(b, operand)
    if not isinstance(operand, Value) and source in _STATIC_TYPES:
        return _static_cast(b, b.static(operand), dtype)
    if dtype == "bool":
        return binary(b, "ne", operand, 0)
    if isinstance(operand, Value) and not dtypes.is_float(dtype):
        b.round_exactly(operand)
    return b.apply("cast", [operand], dtype, shape_of(operand))


def _static_cast(b: KernelBuilder, scalar: Static, dtype: str) -> Static:
    if dtype == "bool":
        return Static(call("ne", *precision.compared(b, scalar, Static(0, scalar.dtype))), dtype)
    narrows = dtypes.BITS[dtype] <= dtypes.BITS[scalar.dtype]
    alike = dtypes.is_float(dtype) == dtypes.is_float(scalar.dtype)
    expr = scalar.expr if narrows and alike else precision.exact(b, scalar)
    if dtypes.is_float(dtype):
        return Static(call("float", expr) if static.is_number(expr) else expr, dtype)
    if scalar.dtype == "bool" or dtypes.is_float(scalar.dtype):
        expr = call("int", expr)
    keeps_sign = dtypes.is_signed(dtype) or b.is_nonnegative(expr)
    return Static(expr, dtype) if keeps_sign and not narrows else precision.wrapped(b, expr, dtype)


def constant_of(b: KernelBuilder, operand: Operand, dtype: str) -> Operand:
    """Cast an operand that Triton, if it is a constexpr, makes a constant of `dtype` directly.

    It prints a bfloat16 one with six decimals on the way, so that 1e-7 is 0.
    """
    if dtype == "bfloat16" and is_weak(b, operand):
        expr = b.static(operand).expr
        if 0 < abs(b.hint(expr)) < _SIX_DECIMALS_SHOW:
            return Static(call("round", expr, 6), dtype)
    return cast(b, operand, dtype)


def unify(
    b: KernelBuilder, x: Operand, y: Operand, dividing: bool = False
) -> tuple[Operand, Operand]:
    weak = is_weak(b, x), is_weak(b, y)
    dtype = dtypes.promote(b.dtype(x), b.dtype(y), weak=weak, dividing=dividing)
    return constant_of(b, x, dtype), constant_of(b, y, dtype)


def binary(b: KernelBuilder, op: str, x: Operand, y: Operand) -> Operand:
    """Apply an operator, with Triton's promotions. `op` names a function of the IR.

    "div" is `/`, and "idiv" and "rem" round toward zero.
    """
    if is_weak(b, x) and is_weak(b, y):
        return b.constexpr(call(_PYTHON.get(op, op), b.static(x).expr, b.static(y).expr))
    if op == "pow":
        raise UnsupportedError("`**` works on constexpr values only")
    x, y = unify(b, x, y, dividing=op in ("div", "idiv", "rem"))
    if op == "div" and not dtypes.is_float(b.dtype(x)):
        x, y = cast(b, x, "float32"), cast(b, y, "float32")
    dtype = b.dtype(x)
    if dtype == "bool":  # one bit: sums wrap
        op = {"add": "xor", "sub": "xor", "mul": "and", "min": "and", "max": "or"}.get(op, op)
    result_dtype = "bool" if op in COMPARISONS else dtype
    if isinstance(x, Static) and isinstance(y, Static) and dtype in _STATIC_TYPES:
        known = _static_binary(b, op, x, y)
        if known is not None:
            return known
    if op in COMPARISONS:
        x, y = (_as_rounded(side) for side in (x, y))
    if op == "mul" and dtypes.is_float(dtype):
        x, y = _as_factor(b, x), _as_factor(b, y)
    if not dtypes.is_float(dtype):
        identity = {
            "add": 0,
            "sub": 0,
            "mul": 1,
            "idiv": 1,
            "and": True if dtype == "bool" else None,
        }
        for kept, other in [(x, y), (y, x)][: 1 if op in ("sub", "idiv") else 2]:
            if isinstance(other, Static) and b.resolve(other.expr) == identity.get(op):
                return kept
        if op in ("idiv", "rem") and isinstance(y, Static):
            _rule_out_zero(b, y.expr)
    shape = b.broadcast_shapes(shape_of(x), shape_of(y))
    if op == "rem" and dtypes.is_float(dtype):
        return _float_remainder(b, x, y, shape)
    return b.apply(ir.function_named(op), [x, y], result_dtype, shape)


def _float_remainder(b: KernelBuilder, x: Operand, y: Operand, shape: Shape) -> Operand:
    """Apply `%`. A zero is positive, but by a constant 1, 2, 4 and so on it has the sign of `x`."""
    rest = b.apply("frem", [x, y], b.dtype(x), shape)
    divisor = b.resolve(y.expr) if isinstance(y, Static) else None
    if isinstance(divisor, int | float) and abs(divisor) >= 1 and abs(frexp(divisor)[0]) == 0.5:
        return select(b, binary(b, "eq", rest, 0.0), binary(b, "mul", x, 0.0), rest)
    return rest


def compare(b: KernelBuilder, op: str, x: Operand, y: Operand) -> Operand:
    """Apply a comparison of the source's. Unlike in arithmetic, a constexpr keeps its own type.

    So a bfloat16 is held against 0.1 in float32, and an int8 against 200 in int32.
    """

    def beside(number: Operand, other: Operand) -> Operand:
        if not isinstance(other, Value) or other.dtype in ("int32", "int64", "float32"):
            return number
        return number if isinstance(number, int | float) and number in (0, 1) else typed(b, number)

    return binary(b, op, beside(x, y), beside(y, x))


def _as_factor(b: KernelBuilder, x: Operand) -> Operand:
    """Write a mask as a choice of 1 or 0. XLA would turn `x * cast(mask)` into 0 for a NaN."""
    made = b.defs.get(x) if isinstance(x, Value) else None
    if made is None or made.fn != "cast" or made.args[0].dtype != "bool":
        return x
    return select(b, made.args[0], *(cast(b, number, b.dtype(x)) for number in (1.0, 0.0)))


def _as_rounded(x: Operand) -> Operand:
    return Static(x.rounded, x.dtype) if isinstance(x, Static) and x.rounded is not None else x


def _rule_out_zero(b: KernelBuilder, divisor: Expr) -> None:
    """Make the port check that a ratio of sizes, such as query heads to key heads, is not 0.

    Only then does dividing by it bound an index.
    """
    ratio = b.resolve(divisor)
    if isinstance(ratio, static.Call) and ratio.op == "floordiv" and b.hint(divisor) >= 1:
        b.require(call("ge", divisor, 1))


def _static_binary(b: KernelBuilder, op: str, x: Static, y: Static) -> Static | None:
    dtype, python = x.dtype, _PYTHON.get(op, op)
    if op in COMPARISONS:
        return Static(call(op, *precision.compared(b, x, y)), "bool")
    if dtype == "bool":
        return Static(call(op, x.expr, y.expr), dtype) if op in ("and", "or", "xor") else None
    if op in ("div", "idiv", "rem") and b.hint(y.expr) == 0:
        return None
    if dtypes.is_float(dtype):
        if op not in ("add", "sub", "mul", "div"):
            return None
        steps = call(python, precision.exact(b, x), precision.exact(b, y))
        rounded = precision.to_float32(steps) if dtype == "float32" else None
        return Static(call(python, x.expr, y.expr), dtype, rounded=rounded)
    if op in ("add", "sub", "mul", "shl"):
        hashing = precision.is_hashing(x.expr, y.expr)
        return precision.wrapped(b, call(op, x.expr, y.expr), dtype, hashing)
    if op in ("and", "or", "xor"):
        overflows = x.may_overflow or y.may_overflow
        return Static(call(python, x.expr, y.expr), dtype, may_overflow=overflows)
    return Static(_static_integer(b, op, precision.exact(b, x), precision.exact(b, y)), dtype)


def _static_integer(b: KernelBuilder, op: str, x: Expr, y: Expr) -> Expr:
    if op in ("idiv", "rem") and not (b.is_nonnegative(x) and b.is_nonnegative(y)):
        sign = call("if", call("ge", call("mul", x, y), 0), 1, -1)
        quotient = call("mul", call("floordiv", call("abs", x), call("abs", y)), sign)
        return quotient if op == "idiv" else call("sub", x, call("mul", quotient, y))
    return call(_PYTHON.get(op, op), x, y)


def unary(b: KernelBuilder, op: str, x: Operand) -> Operand:
    """Apply "neg", "invert" or "not"."""
    if is_weak(b, x):
        return b.constexpr(call(op, b.static(x).expr))
    if op == "not":
        x = cast(b, x, "bool")
    dtype = b.dtype(x)
    if dtype == "bool" and op == "neg":
        return x
    if isinstance(x, Static) and dtype in _STATIC_TYPES and not dtype.startswith("uint"):
        rounded = None if x.rounded is None else call(op, x.rounded)
        return replace(x, expr=call("not" if dtype == "bool" else op, x.expr), rounded=rounded)
    return b.apply("neg" if op == "neg" else "not", [x], dtype, shape_of(x))


def select(b: KernelBuilder, condition: Operand, x: Operand, y: Operand) -> Operand:
    condition = cast(b, condition, "bool")
    x, y = unify(b, x, y)
    if isinstance(condition, Static) and isinstance(x, Static) and isinstance(y, Static):
        rounded = None
        if x.rounded is not None or y.rounded is not None:
            rounded = call("if", condition.expr, precision.exact(b, x), precision.exact(b, y))
        chosen = call("if", condition.expr, x.expr, y.expr)
        overflows = x.may_overflow or y.may_overflow
        return Static(chosen, x.dtype, rounded=rounded, may_overflow=overflows)
    shape = b.broadcast_shapes(*map(shape_of, (condition, x, y)))
    return b.apply("select", [condition, x, y], b.dtype(x), shape)


def broadcast(b: KernelBuilder, x: Operand, shape: Shape) -> Operand:
    if tuple(map(b.resolve, shape_of(x))) == tuple(map(b.resolve, shape)):
        return typed(b, x)
    return b.add(ir.Broadcast(b.values(x)), b.dtype(x), b.broadcast_shapes(shape_of(x), shape))


def expand(b: KernelBuilder, x: Operand, axes: list[int]) -> Operand:
    """Inserts axes of length 1, at these positions of the result."""
    if not axes:
        return x
    sizes = iter(shape_of(x))
    shape = tuple(1 if i in axes else next(sizes) for i in range(len(shape_of(x)) + len(axes)))
    if not shape_of(x):
        return broadcast(b, x, shape)
    return b.add(ir.Expand(b.values(x), axes=tuple(sorted(axes))), b.dtype(x), shape)
