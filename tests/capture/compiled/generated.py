"""Random expressions on special values, in which Triton's compiler may find a pattern to rewrite.

Every operation but the outermost is exact, so an element that differs is not a matter of rounding.
"""

import random

import numpy as np
import torch

from tests.capture.compiled import inputs
from tests.capture.compiled.elementwise import spelled
from tests.capture.compiled.kernel import DTYPES, Kernel, Result

ROWS = 24
_FLOATS = ("fp32", "fp32", "fp32", "fp16", "bf16", "bf16", "fp64")
_INTEGERS = ("int32", "int32", "int32", *inputs.INTEGERS)
_NUMBERS = ("0.0", "-0.0", "1.0", "-1.0", "2.0", "-2.0", "0.5", "0.1", "3.0", "127.0", "1e-6")
_LIMITS = ("float('inf')", "float('-inf')")

# A field is an operand: x and y are floats, u one that is no product, i and j integers, and p and
# q booleans. K and N may be constants or scalars, C and D are positive constants, and S is a shift.
_SUMS = ("({u} + {V})", "({u} - {V})", "({V} - {u})", "({u} - {u})")
_PRODUCTS = ("({x} * {K})", "({x} * {x})", "({x} * {p}.to(F))", "({x} % {K}).to(F)")
_EXACT = {
    "float": (
        *_SUMS,
        *("(-{u})", "tl.abs({x})", "tl.fma({x}, {y}, c)"),
        *(
            f"tl.{f}({{x}}, {{K}}{nan}).to(F)"
            for f in ("maximum", "minimum")
            for nan in ("", ", ALL")
        ),
        *(
            "tl.where({p}, {u}, {V})",
            "tl.where({u} > {V}, {u}, {V})",
            "tl.where({u} < 0, -{u}, {u})",
        ),
        *("tl.where({u} <= {V}, {u}, {V})", "tl.where({u} == {V}, {V}, {u})"),
        *("tl.where({u} != {u}, {V}, {u})", "tl.where({u} >= 0, {u}, 0.0)"),
        *("tl.clamp({x}.to(tl.float32), -{C}, {C}).to(F)", "tl.clamp({x}, 0.0, {C}).to(F)"),
        "tl.clamp({x}.to(tl.float32), -{C}, {C}, ALL).to(F)",
        "tl.minimum(tl.maximum({x}, 0.0), {C}).to(F)",
        "tl.maximum(tl.minimum({x}, {C}), -{C}).to(F)",
        *(f"{{u}}.to(tl.{name}).to(F)" for name in ("float16", "bfloat16", "float32", "float64")),
        *(f"tl.{f}({{x}}.to(tl.float32)).to(F)" for f in ("floor", "ceil", "sqrt_rn")),
        *(f"libdevice.{f}({{x}}.to(tl.float32)).to(F)" for f in ("rint", "round", "trunc")),
        "tl.div_rn({x}.to(tl.float32), {y}.to(tl.float32)).to(F)",
        "{x}.to(tl.float32).to(tl.float8e4nv).to(tl.float32).to(F)",
        *("{i}.to(F)", "{p}.to(F)", "tl.trans({u})", "tl.flip({u}, 1)"),
        *(
            f"spread(tl.{f}({{x}}, {axis}, keep_dims=True)).to(F)"
            for f in ("max", "min")
            for axis in "01"
        ),
    ),
    "integer": (
        *(f"({{i}} {sign} {{N}})" for sign in "+-*&|^"),
        *("(-{i})", "(~{i})", "tl.abs({i})", "({i} << {S})", "({i} >> {S})"),
        *("({i} << ({j} & 7))", "({i} >> ({j} & 7))", "({i} // {D})", "({i} % {D})"),
        *(
            "({i} // (({j} & 7) + 1))",
            "({i} % (({j} & 7) + 1))",
            "tl.cdiv({i}.to(tl.int32), {D}).to(I)",
        ),
        *("({i} * {D} // {D})", "tl.maximum({i}, {N}).to(I)", "tl.minimum({i}, {N}).to(I)"),
        *(
            "tl.where({p}, {i}, {N}).to(I)",
            "{p}.to(I)",
            "tl.cumsum({i}, 1).to(I)",
            "tl.sort({i}, 1)",
        ),
        *(f"{{i}}.to(tl.{name}).to(I)" for name in ("int8", "uint8", "int16", "uint32", "int64")),
        "tl.where(tl.abs({x}) < 100, tl.abs({x}), 0.0).to(I)",
        "tl.where(tl.abs({x}) < 100, {x}, 0.0).to(tl.int32).to(I)",
        "{x}.to(tl.int32).to(I)",
        *(
            f"spread(tl.{f}({{i}}, 1, keep_dims=True)).to(I)"
            for f in ("sum", "max", "argmin", "xor_sum")
        ),
        "spread(tl.argmax(tl.where({x} == {x}, {x}, 0.0), 1, keep_dims=True)).to(I)",
        "spread(tl.sum({p}, 0, keep_dims=True)).to(I)",
    ),
    "boolean": (
        *(f"({{x}} {sign} {{K}})" for sign in ("==", "!=", "<", "<=", ">", ">=")),
        *(f"({{i}} {sign} {{N}})" for sign in ("==", "<", ">=")),
        *("({x} != {x})", "({i} + {D} > {i})", "{x}.to(tl.int1)", "{i}.to(tl.int1)"),
        *("({p} & {q})", "({p} | {q})", "({p} ^ {q})", "(~{p})", "({p} < {q})"),
    ),
}
# With the card's bound in ulps, and the evaluator's. They show the sign of an operand's zero.
_ROUNDED = {
    "{x} / {K}": 2,
    "{K} / {x}": 2,
    "{x} / {x}": 2,
    "1.0 / tl.sqrt({x}.to(tl.float32))": 4,
    **{f"tl.{f}({{x}}.to(tl.float32))": 6 for f in ("sqrt", "rsqrt", "exp2", "log", "erf")},
    **{f"libdevice.{f}({{x}}.to(tl.float32))": 6 for f in ("tanh", "exp")},
}
_LEAVES = {"float": "abc", "integer": "ij", "boolean": ("(a < b)", "(i < j)", "(c == c)")}
_SPREAD = """
F = tl.constexpr({real})
I = tl.constexpr({whole})

@triton.jit
def spread(value):
    return tl.broadcast_to(value, (16, 16))
"""


class _Operands(dict):
    """Draws each field of one template once, so that a field which is repeated is one value."""

    def __init__(self, draw, depth):
        self._draw, self._depth = draw, depth

    def __missing__(self, field):
        draw = self._draw

        def tile(kind, products=True):
            return _expression(draw, kind, draw.randint(0, self._depth), products)

        def or_scalar(made, scalars):
            return made if draw.random() < 0.4 else draw.choice(scalars)

        match field:
            case "x" | "y" | "u":
                value = tile("float", products=field != "u")
            case "K" | "V":
                value = or_scalar(tile("float", field == "K"), (*_NUMBERS, *_LIMITS, "s.to(F)"))
            case "i" | "j":
                value = tile("integer")
            case "N":
                value = or_scalar(tile("integer"), ("0", "1", "2", "7", "127", "n.to(I)"))
            case "p" | "q":
                value = tile("boolean")
            case "C":
                value = draw.choice(("0.5", "1.0", "6.0", "448.0"))
            case _:
                value = draw.choice("123478" if field == "D" else "0137")
        return self.setdefault(field, value)


def _expression(draw, kind, depth, products=True):
    """A product is never added to, since the compiler may or may not fuse the two."""
    if not depth:
        return draw.choice(_LEAVES[kind])
    templates = _EXACT[kind] + (_PRODUCTS * 2 if kind == "float" and products else ())
    return draw.choice(templates).format_map(_Operands(draw, depth - 1))


def _row(draw):
    kind = draw.choice(("float", "float", "float", "integer", "boolean", "rounded"))
    if kind != "rounded":
        return Result(_expression(draw, kind, draw.choice((2, 2, 3))))
    template = draw.choice(list(_ROUNDED))
    return Result(template.format_map(_Operands(draw, 2)), _ROUNDED[template])


def kernel(seed):
    """Return the kernel of this seed, with a type of float and one of integer."""
    draw = random.Random(seed)
    real, whole = draw.choice(_FLOATS), draw.choice(_INTEGERS)
    pairs = inputs.special_pairs(whole)
    tiles = inputs.special_pairs(real) | {"i": pairs["a"], "j": pairs["b"]}
    order = np.random.RandomState(seed).permutation(256)
    tiles = {
        name: tile.view(DTYPES[f"int{8 * tile.itemsize}"])[torch.from_numpy(order)].view(tile.dtype)
        for name, tile in tiles.items()
    }
    return Kernel(
        f"generated_{seed}_{real}_{whole}",
        {name: tile.view(16, 16) for name, tile in tiles.items()},
        [_row(draw) for _ in range(ROWS)],
        arguments={
            "s": draw.choice((0.0, -0.0, 2.5, -1.0, inputs.INF)),
            "n": draw.choice((0, 3, -5)),
        },
        helpers=_SPREAD.format(real=spelled(real), whole=spelled(whole)),
    )
