"""Casts and operators, with compiled Triton's types and results."""

from dataclasses import replace

from max_evol.tools.compiler import dtypes, static
from max_evol.tools.compiler.frontend.builder import Builder
from max_evol.tools.compiler.frontend.values import Operand, Static, UnsupportedError, shape_of
from max_evol.tools.compiler.ir import COMPARISONS, Shape, Value
from max_evol.tools.compiler.static import Expr, call

_BITWISE = {"and": "bitand", "or": "bitor"}
_PYTHON = {"div": "truediv", "idiv": "floordiv", "rem": "mod", **_BITWISE}
# Python's numbers stand in for these. Narrower types need real rounding and wrapping.
_STATIC_TYPES = ("bool", "int32", "int64", "uint32", "uint64", "float32", "float64")


def is_weak(b: Builder, operand: Operand) -> bool:
    return not isinstance(operand, Value) and b.static(operand).weak


def typed(b: Builder, operand: Operand) -> Operand:
    """A constexpr as a scalar of its own type, as an assignment or most functions make it."""
    return operand if isinstance(operand, Value) else replace(b.static(operand), weak=False)


def cast(b: Builder, operand: Operand, dtype: str) -> Operand:
    source = b.dtype(operand)
    if source == dtype:
        return typed(b, operand)
    if not isinstance(operand, Value):
        expr = _static_cast(b, b.static(operand), dtype)
        if expr is not None:
            return Static(expr, dtype)
    if dtype == "bool":
        return binary(b, "ne", operand, 0)
    return b.op("cast", [operand], dtype, shape_of(operand))


def _static_cast(b: Builder, scalar: Static, dtype: str) -> Expr | None:
    expr = scalar.expr
    if scalar.dtype not in _STATIC_TYPES:
        return None
    if dtype == "bool":
        return call("ne", expr, 0)
    if dtypes.is_float(dtype):
        return call("float", expr) if static.is_number(expr) else expr
    if scalar.dtype == "bool" or dtypes.is_float(scalar.dtype):
        expr = call("int", expr)
    widens = dtypes.BITS[dtype] > dtypes.BITS[scalar.dtype]
    keeps_sign = dtypes.is_signed(dtype) or b.is_nonnegative(expr)
    return expr if widens and keeps_sign else _wrap(b, expr, dtype)


def _wrap(b: Builder, expr: Expr, dtype: str) -> Expr:
    """Sizes are taken to fit in 32 bits. Anything narrower, unsigned or seen to overflow wraps."""
    bits = dtypes.BITS[dtype]
    half = 1 << (bits - 1)
    if not dtypes.is_signed(dtype):
        return call("bitand", expr, 2 * half - 1)
    if bits >= 32 and -half <= b.hint(expr) < half:
        return expr
    return call("sub", call("mod", call("add", expr, half), 2 * half), half)


def unify(b: Builder, x: Operand, y: Operand, dividing: bool = False) -> tuple[Operand, Operand]:
    weak = is_weak(b, x), is_weak(b, y)
    dtype = dtypes.promote(b.dtype(x), b.dtype(y), weak=weak, dividing=dividing)
    return cast(b, x, dtype), cast(b, y, dtype)


def binary(b: Builder, op: str, x: Operand, y: Operand) -> Operand:
    """`op` is an IR operation: "div" is `/`, and "idiv" and "rem" round toward zero."""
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
        expr = _static_binary(b, op, x.expr, y.expr, dtype)
        if expr is not None:
            return Static(expr, result_dtype)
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
    return b.op(op, [x, y], result_dtype, b.broadcast_shapes(shape_of(x), shape_of(y)))


def _rule_out_zero(b: Builder, divisor: Expr) -> None:
    """A ratio of sizes, such as query heads to key heads, bounds an index only if it is not 0."""
    ratio = b.resolve(divisor)
    if isinstance(ratio, static.Call) and ratio.op == "floordiv" and b.hint(divisor) >= 1:
        b.require(call("ge", divisor, 1))


def _static_binary(b: Builder, op: str, x: Expr, y: Expr, dtype: str) -> Expr | None:
    if op in COMPARISONS:
        return call(op, x, y)
    if dtype == "bool":
        return call(op, x, y) if op in ("and", "or", "xor") else None
    if op in ("div", "idiv", "rem") and b.hint(y) == 0:
        return None
    if dtypes.is_float(dtype):
        return call(_PYTHON.get(op, op), x, y) if op in ("add", "sub", "mul", "div") else None
    if op in ("idiv", "rem") and not (b.is_nonnegative(x) and b.is_nonnegative(y)):
        sign = call("if", call("ge", call("mul", x, y), 0), 1, -1)
        quotient = call("mul", call("floordiv", call("abs", x), call("abs", y)), sign)
        return quotient if op == "idiv" else call("sub", x, call("mul", quotient, y))
    expr = call(_PYTHON.get(op, op), x, y)
    return _wrap(b, expr, dtype) if op in ("add", "sub", "mul", "shl") else expr


def unary(b: Builder, op: str, x: Operand) -> Operand:
    """`op` is "neg", "invert" or "not"."""
    if is_weak(b, x):
        return b.constexpr(call(op, b.static(x).expr))
    if op == "not":
        x = cast(b, x, "bool")
    dtype = b.dtype(x)
    if dtype == "bool" and op == "neg":
        return x
    if isinstance(x, Static) and dtype in _STATIC_TYPES and not dtype.startswith("uint"):
        return Static(call("not" if dtype == "bool" else op, x.expr), dtype)
    return b.op("neg" if op == "neg" else "not", [x], dtype, shape_of(x))


def select(b: Builder, condition: Operand, x: Operand, y: Operand) -> Operand:
    condition = cast(b, condition, "bool")
    x, y = unify(b, x, y)
    if isinstance(condition, Static) and isinstance(x, Static) and isinstance(y, Static):
        return Static(call("if", condition.expr, x.expr, y.expr), x.dtype)
    shape = b.broadcast_shapes(*map(shape_of, (condition, x, y)))
    return b.op("select", [condition, x, y], b.dtype(x), shape)


def broadcast(b: Builder, x: Operand, shape: Shape) -> Operand:
    if tuple(map(b.resolve, shape_of(x))) == tuple(map(b.resolve, shape)):
        return typed(b, x)
    return b.op("broadcast", [x], b.dtype(x), b.broadcast_shapes(shape_of(x), shape))


def expand(b: Builder, x: Operand, axes: list[int]) -> Operand:
    """Inserts axes of length 1, at these positions of the result."""
    if not axes:
        return x
    sizes = iter(shape_of(x))
    shape = tuple(1 if i in axes else next(sizes) for i in range(len(shape_of(x)) + len(axes)))
    if not shape_of(x):
        return broadcast(b, x, shape)
    return b.op("expand", [x], b.dtype(x), shape, axes=sorted(axes))
