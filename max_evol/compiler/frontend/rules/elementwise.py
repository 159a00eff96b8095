"""Rules for the elementwise functions of `triton.language` and libdevice."""

import functools
import math
from typing import Any

import triton.language as tl

from max_evol.compiler import ir
from max_evol.compiler.frontend import arithmetic, pointers, precision
from max_evol.compiler.frontend.arithmetic import binary, cast, select, typed, unify
from max_evol.compiler.frontend.builder import KernelBuilder
from max_evol.compiler.frontend.registry import (
    LIBDEVICE,
    RULES,
    Rule,
    dtype_name,
    libdevice_rule,
    rule,
)
from max_evol.compiler.frontend.values import Operand, Pointer, Static, UnsupportedError, shape_of
from max_evol.compiler.ir import dtypes, static
from max_evol.compiler.ir.functions import FLOAT_TESTS


def _function(kind: str, b: KernelBuilder, *args: Operand, **named: Operand) -> Operand:
    operands = [typed(b, arg) for arg in (*args, *named.values())]
    if len(operands) == 2:
        operands = list(unify(b, operands[0], operands[1]))
    if kind in ("floor", "ceil", "trunc", "rint", "round"):
        operands[0] = value = b.value(operands[0])
        b.round_exactly(value)
    dtype = "bool" if kind in FLOAT_TESTS else b.dtype(operands[0])
    return b.apply(
        ir.function_named(kind), operands, dtype, b.broadcast_shapes(*map(shape_of, operands))
    )


def _functions(*names: str, **renamed: str) -> dict[str, Rule]:
    kinds = {name: name for name in names} | renamed
    return {name: functools.partial(_function, kind) for name, kind in kinds.items()}


def _operator(op: str) -> Rule:
    def build(b: KernelBuilder, x: Operand, y: Operand, *_: object, **__: object) -> Operand:
        return binary(b, op, typed(b, x) if arithmetic.is_weak(b, y) else x, y)

    return build


def _precise(build: Rule) -> Rule:
    """Return the rule for the exact form of a function that Triton otherwise approximates."""

    @functools.wraps(build)
    def marked(b: KernelBuilder, *args: Any, **named: Any) -> Any:
        result = build(b, *args, **named)
        if isinstance(result, ir.Value) and isinstance(op := b.defs.get(result), ir.Elementwise):
            op.precise = True
        return result

    return marked


RULES.update(
    _functions(
        *("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", "erf", "floor", "ceil"),
    ),
    sqrt_rn=_precise(functools.partial(_function, "sqrt")),
    add=_operator("add"),
    sub=_operator("sub"),
    mul=_operator("mul"),
    fdiv=_operator("div"),
    div_rn=_precise(_operator("div")),
    to_tensor=typed,
)


@rule("umulhi")
def _umulhi(b: KernelBuilder, x: Operand, y: Operand) -> Operand:
    if max(dtypes.BITS[b.dtype(x)], dtypes.BITS[b.dtype(y)]) > 32:
        raise UnsupportedError("`tl.umulhi` on 64-bit integers")
    x, y = unify(b, typed(b, x), typed(b, y))
    high = _function("umulhi", b, cast(b, x, "uint32"), cast(b, y, "uint32"))
    return cast(b, high, b.dtype(x))


@rule("abs")
def _abs(b: KernelBuilder, x: Operand) -> Operand:
    unsigned = b.dtype(x) == "bool" or b.dtype(x).startswith("uint")
    return x if unsigned else _function("abs", b, x)


@rule("fma")
def _fma(b: KernelBuilder, x: Operand, y: Operand, z: Operand) -> Operand:
    x, y = unify(b, typed(b, x), typed(b, y))
    z, x = unify(b, typed(b, z), x)
    dtype = b.dtype(z)
    wide = "float32" if dtypes.BITS[dtype] < 32 else dtype  # the product is not rounded
    product = binary(b, "mul", cast(b, x, wide), cast(b, y, wide))
    return cast(b, binary(b, "add", product, cast(b, z, wide)), dtype)


def _extreme(
    op: str, b: KernelBuilder, x: Operand, y: Operand, propagate_nan: Any = tl.PropagateNan.NONE
) -> Operand:
    x, y = (cast(b, v, "float32") if b.dtype(v) == "bfloat16" else typed(b, v) for v in (x, y))
    x, y = unify(b, x, y)
    if propagate_nan == tl.PropagateNan.ALL and dtypes.is_float(b.dtype(x)):
        return _function(f"{op}_or_nan", b, x, y)
    return binary(b, op, x, y)


maximum = RULES["maximum"] = functools.partial(_extreme, "max")
minimum = RULES["minimum"] = functools.partial(_extreme, "min")


def clamped(
    b: KernelBuilder,
    x: Operand,
    min: Operand,
    max: Operand,
    propagate_nan: Any = tl.PropagateNan.NONE,
) -> Operand:
    return minimum(b, maximum(b, x, min, propagate_nan), max, propagate_nan)


@rule("cdiv")
def cdiv(b: KernelBuilder, x: Operand, div: Operand) -> Operand:
    if isinstance(x, Static | int) and isinstance(div, Static | int):
        top, bottom = b.static(x), b.static(div)
        if b.is_nonnegative(top.expr) and b.is_nonnegative(bottom.expr):
            dtype = b.dtype(unify(b, x, div)[0])
            exact = precision.exact(b, top), precision.exact(b, bottom)
            return Static(static.call("cdiv", *exact), dtype)
    return typed(b, binary(b, "idiv", binary(b, "add", x, binary(b, "sub", div, 1)), div))


@rule("where")
def _where(b: KernelBuilder, condition: Operand, x: Any, y: Any) -> Any:
    if isinstance(x, Pointer) and isinstance(y, Pointer):
        return pointers.chosen(b, condition, x, y)
    return select(b, condition, x, y)


@rule("cast", "to")
def _cast(
    b: KernelBuilder,
    input: Any,
    dtype: Any,
    fp_downcast_rounding: str | None = None,
    bitcast: bool = False,
) -> Any:
    if isinstance(input, Pointer) or isinstance(dtype, tl.pointer_type):
        if isinstance(input, Pointer) and isinstance(dtype, tl.pointer_type):
            return pointers.retyped(b, input, dtype_name(dtype.element_ty))
        raise UnsupportedError(
            "a cast between a pointer and an integer: Pallas refs have no addresses."
            " Pass each tensor as an argument"
        )
    name = dtype_name(dtype)
    if fp_downcast_rounding == "rtz":
        raise UnsupportedError('fp_downcast_rounding="rtz": Pallas rounds to nearest only')
    if bitcast and name != b.dtype(input):
        return b.apply("bitcast", [input], name, shape_of(input))
    if name.startswith("float8") and dtypes.BITS[b.dtype(input)] > 8:
        # Triton saturates where JAX overflows to NaN or infinity.
        limit = 448.0 if name == "float8_e4m3fn" else 57344.0
        input = clamped(b, cast(b, input, "float32"), -limit, limit, tl.PropagateNan.ALL)
    return cast(b, input, name)


@rule("multiple_of", "max_contiguous", "max_constancy")
def _hint(b: KernelBuilder, input: Any, values: object) -> Any:
    return input


def _log10(b: KernelBuilder, x: Operand) -> Operand:
    return binary(b, "mul", _function("log", b, x), 1 / math.log(10))


def _rounded_to(kind: str, dtype: str) -> Rule:
    return lambda b, x: cast(b, _function(kind, b, x), dtype)


@libdevice_rule("ldexp", "scalbn")
def _ldexp(b: KernelBuilder, x: Operand, n: Operand) -> Operand:
    """Return `x * 2**n`. The power may overflow alone, so it is applied as three exact factors."""
    double = b.dtype(x) == "float64"
    whole, real, bias, fraction = (
        ("int64", tl.float64, 1023, 52) if double else ("int32", tl.float32, 127, 23)
    )
    limit = 3 * (bias - 3)
    n = clamped(b, cast(b, n, whole), -limit, limit)
    third = binary(b, "idiv", n, 3)
    for part in (third, third, binary(b, "sub", n, binary(b, "mul", third, 2))):
        bits = binary(b, "shl", binary(b, "add", part, bias), fraction)
        product = binary(b, "mul", x, _cast(b, bits, real, bitcast=True))
        x = select(b, binary(b, "eq", x, 0), x, product)  # or XLA would join constant factors
    return x


def _of_half_turns(cosine: bool, b: KernelBuilder, x: Operand) -> Operand:
    """Return the sine or cosine of `pi * x`. Whole turns are taken off first, which is exact."""
    whole = _function("rint", b, x)
    rest, half = binary(b, "sub", x, whole), binary(b, "mul", whole, 0.5)
    if cosine:
        rest = binary(b, "sub", 0.5, _function("abs", b, rest))
    sine = _function("sin", b, binary(b, "mul", rest, math.pi))
    is_even = binary(b, "eq", half, _function("floor", b, half))
    return select(b, is_even, sine, binary(b, "mul", sine, -1.0))


def _fast_divide(b: KernelBuilder, x: Operand, y: Operand) -> Operand:
    """Return `x / y`. The card treats a divisor past 2**126 as infinite."""
    y = cast(b, y, "float32")
    huge = binary(b, "gt", _function("abs", b, y), 2.0**126)
    return binary(b, "div", x, select(b, huge, binary(b, "mul", y, math.inf), y))


def _fast_power(b: KernelBuilder, x: Operand, y: Operand) -> Operand:
    """Return `exp2(y * log2(x))`, which unlike `pow` is NaN for a negative base, and for 0**0."""
    return _function("exp2", b, binary(b, "mul", y, _function("log2", b, x)))


def _next_after(b: KernelBuilder, x: Operand, y: Operand) -> Operand:
    """Return the next float. In float32, the card's step from zero skips the subnormals."""
    step = _function("nextafter", b, x, y)
    if b.dtype(step) != "float32":
        return step
    for beyond, least in (("gt", 2.0**-126), ("lt", -(2.0**-126))):
        leaves_zero = binary(b, "and", binary(b, "eq", x, 0.0), binary(b, beyond, y, 0.0))
        step = select(b, leaves_zero, least, step)
    return step


_ROUNDINGS = {"rn": "rint", "rz": "trunc", "rd": "floor", "ru": "ceil"}

LIBDEVICE |= {
    **_functions(
        *("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "cbrt", "pow"),
        *("sin", "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh"),
        *("asinh", "acosh", "atanh", "erf", "erfinv", "floor", "ceil", "trunc", "rint", "round"),
        *("isnan", "isinf", "signbit", "copysign", "popc", "clz", "abs", "hypot"),
        **{f"fast_{name}f": name for name in ("exp", "log", "log2", "sin", "cos", "tan")},
        fast_tanhf="tanh",
        fmod="rem",
        nearbyint="rint",
        finitef="isfinite",
        isfinited="isfinite",
        rsqrt_rn="rsqrt",
    ),
    **{f"{op}_rn": _operator(op) for op in ("add", "sub", "mul")},
    **{name: RULES[name] for name in ("div_rn", "sqrt_rn")},
    "exp": _precise(RULES["exp"]),
    **{f"float2int_{mode}": _rounded_to(kind, "int32") for mode, kind in _ROUNDINGS.items()},
    **dict.fromkeys(("log10", "fast_log10f"), _log10),
    **dict.fromkeys(("exp10", "fast_exp10f"), lambda b, x: _function("pow", b, 10.0, x)),
    "llrint": _rounded_to("rint", "int64"),
    "llround": _rounded_to("round", "int64"),
    "sinpi": functools.partial(_of_half_turns, False),
    "cospi": functools.partial(_of_half_turns, True),
    "fast_dividef": _fast_divide,
    "fast_powf": _fast_power,
    "nextafter": _next_after,
    "fma": _fma,
    "fma_rn": _fma,
    "rcp_rn": _precise(lambda b, x: binary(b, "div", 1.0, x)),
    "saturatef": lambda b, x: clamped(b, x, 0.0, 1.0),
    "float_as_int": lambda b, x: _cast(b, x, tl.int32, bitcast=True),
    "float_as_uint": lambda b, x: _cast(b, x, tl.uint32, bitcast=True),
    "int_as_float": lambda b, x: _cast(b, x, tl.float32, bitcast=True),
    "uint_as_float": lambda b, x: _cast(b, x, tl.float32, bitcast=True),
    "int2float_rn": lambda b, x: cast(b, x, "float32"),
}
