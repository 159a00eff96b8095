"""Kernels of arithmetic, comparisons, clamps and casts."""

import numpy as np
import torch

from tests.capture.compiled import inputs
from tests.capture.compiled.inputs import FLOATS, INTEGERS
from tests.capture.compiled.kernel import DTYPES, Kernel, Result

_COMPARISONS = [f"a {sign} b" for sign in ("==", "!=", "<", "<=", ">", ">=")]
_EXTREMES = ["tl.maximum(a, b)", "tl.minimum(a, b)"]
_BITWISE = ["a & b", "a | b", "a ^ b", "~a"]
_DIVISION_ULPS = 2  # div.full.f32, which every type but float64 is divided by


def _float_arithmetic(name, tiles, label):
    # LLVM takes this remainder's sign from the float16, before the widening that clears a NaN's.
    widened = (lambda x: np.isnan(x.a)) if name == "fp16" else None
    results = [
        *("a + b", "a - b", "a * b", "a % b", "-a", "tl.abs(a)", "tl.fma(a, b, c)"),
        Result("a / b", 0 if name == "fp64" else _DIVISION_ULPS),
        *_COMPARISONS,
        *_EXTREMES,
        *("tl.maximum(a, b, ALL)", "tl.minimum(a, b, ALL)", "tl.where(a > b, a, c)"),
        *("tl.maximum(a, 0.0)", "a * 0.1", "a + 0.0", "a * 0.0", "a - a"),
        Result("a % 2.0", unbounded=widened),
        *("a % 0.1", "a % -0.25", "a % 3.0"),
    ]
    return Kernel(f"arithmetic_{label}_{name}", tiles, results)


def _contraction(name):
    """The compiler may fuse a product into a sum, which saves the product's rounding."""
    eps = torch.finfo(DTYPES[name]).eps
    result = Result("a * b + c", 1, lambda x: np.abs(x.a * x.b) * eps / 2)
    return Kernel(f"contraction_{name}", inputs.ordinary(name), [result])


def _clamps(name):
    """Triton does not define a clamp whose bounds are NaN or out of order."""
    bounds = {
        "-1.0, 2.0": None,
        "0.0, 1.0": None,
        "b, c": lambda x: ~(x.b <= x.c),
        "-s, s": None,
        "b * -1, b": lambda x: ~(x.b >= 0),
    }
    if name != "fp64":  # Triton cannot compile a symmetric clamp of float64 for Hopper
        bounds |= {"-1.0, 1.0": None, "-127, 127": None, "-b, b": lambda x: ~(x.b >= 0)}
        bounds |= {"-tl.abs(c), tl.abs(c)": lambda x: np.isnan(x.c)}
    results = [
        Result(f"tl.clamp(a, {pair}{mode})", undefined=undefined)
        for pair, undefined in bounds.items()
        for mode in ("", ", ALL")
    ]
    return Kernel(f"clamp_{name}", inputs.special_pairs(name), results, arguments={"s": 2.0})


def _symmetric_clamps():
    """Which spellings take Hopper's one instruction, and the sign of a NaN that reaches it."""
    values = inputs.floats(inputs.special_floats("fp32"), "fp32")
    tiles = {"a": values, "r": inputs.floats(range(1, 17), "fp32")}
    body = """
    square = a[None, :] + tl.zeros((16, 16), tl.float32)
    rows = tl.broadcast_to(r[:, None], (16, 16))
    filled = tl.full((16,), s, tl.float32) * 3
    two = tl.full((16,), 2.0, tl.float32)
    """
    made = ["a - a", "a * 0.0", "(a - a) / (r - r)", "tl.sqrt(-r)", "tl.log(-r)", "-a"]
    made += ["a.to(tl.float16)", "a.to(tl.bfloat16)", "tl.where(r > 2, a, 0.0)"]
    results = [
        *(f"tl.clamp({nan}, -0.5, 0.5)" for nan in made),
        "tl.clamp(square, -r[:, None], r[:, None])",
        "tl.clamp(square, -rows, rows)",
        "tl.clamp(a, -filled, filled)",
        "tl.clamp(a, -two, two)",
        "tl.clamp(a, 0 - r, r)",
        "tl.clamp(a, -(r * s), r * s)",
        "tl.clamp(a, -r, r + 0.0)",
        "tl.clamp(a, -s * 1.0, s)",
        "tl.clamp(tl.broadcast_to(a[None, :], (16, 16)), -1.0, 1.0)",
        "tl.clamp(a[:, None], -r[:, None], r[:, None])",
        "tl.clamp(a[:, None], (-r)[:, None], r[:, None])",
        "tl.clamp(tl.load(a_ptr + 4) + tl.zeros((16,), tl.float32), -1.0, 1.0)",
        "tl.clamp(a, -(r * 2), r * 2)",
        "tl.clamp(a, -(r + 1), 1 + r)",
        "tl.clamp(a, -tl.max(r), tl.max(r))",
        "tl.clamp(tl.load(a_ptr + 4), -1.0, 1.0)",
        "tl.minimum(tl.maximum(a, -1.0), 1.0)",
    ]
    return Kernel("clamp_spellings", tiles, results, body, {"s": 2.0})


def _integer_arithmetic(name):
    limits = np.iinfo(name)
    # A quotient by zero has 16 bits set, which spill into the next byte of a packed store.
    divisor = "tl.maximum(b, 1).to(b.dtype)" if name == "uint8" else "b"

    def no_quotient(x):
        return (x.b == 0) | ((x.a == limits.min) & (x.b == -1))

    def negates(operand):
        """The card wraps the negative of the least int16 only if it stores it at once."""
        return lambda x: (
            (operand(x).astype(name).view(f"i{limits.bits // 8}") == -(2**15)) & (limits.bits == 16)
        )

    def shifted_out(x):
        return (x.b < 0) | (x.b >= limits.bits)

    results = [
        *("a + b", Result("a - b", undefined=negates(lambda x: x.b * (x.a == 0))), "a * b"),
        *(Result(negation, undefined=negates(lambda x: x.a)) for negation in ("-a", "tl.abs(a)")),
        *("a // 3", "a % 3", "a // 4", "a % 4"),
        *(Result(f"a {sign} {divisor}", undefined=no_quotient) for sign in ("//", "%")),
        *(Result(f"a {sign} b", undefined=shifted_out) for sign in ("<<", ">>")),
        Result("a / b", _DIVISION_ULPS),
        *_BITWISE,
        *_COMPARISONS,
        *_EXTREMES,
        *(["tl.umulhi(a, b)"] if limits.bits >= 32 else []),
    ]
    return Kernel(f"arithmetic_{name}", inputs.special_pairs(name), results)


def _booleans():
    tiles = {"a": torch.tensor([0, 0, 1, 1]).bool(), "b": torch.tensor([0, 1, 0, 1]).bool()}
    results = ["a + b", "a - b", "a * b", *_BITWISE, *_COMPARISONS, *_EXTREMES, "a + 1", "a * 2.5"]
    return Kernel("arithmetic_int1", tiles, results)


def _scalars():
    arguments = {"f": 3000.1, "n": -7, "big": 2**40 + 3, "flag": True}
    tiles = {"h": inputs.floats(inputs.special_floats("fp16"), "fp16")}
    results = ["h * f", "h * 3000.1", "h + n", "n // 2", "n % 2", "n >> 1", "big * n", "big // n"]
    results += ["n.to(tl.uint32)", "big.to(tl.float32)", "f.to(tl.int32)", "tl.where(flag, n, 5)"]
    results += [f"tl.full((2,), {value}, tl.{dtype})" for value, dtype in _CONSTANTS]
    return Kernel("scalars", tiles, results, arguments=arguments)


_CONSTANTS = [
    *(
        (value, dtype)
        for value in (0.1, -0.0, 1e-7)
        for dtype in ("float16", "bfloat16", "float64")
    ),
    *(("float('-inf')", "bfloat16"), (1e-40, "float32"), (200, "uint8"), (2**64 - 1, "uint64")),
]


def spelled(name):
    return "tl." + name.replace("fp", "float").replace("bf", "bfloat")


def _no_conversion(name, target):
    """Return the rule for the values whose conversion Triton does not define, if it has any."""
    if (name, target) == ("fp8e5", "bf16"):  # on Hopper these become numbers of 65,536 and more
        return lambda x: ~np.isfinite(x.a)
    if name in FLOATS and target in INTEGERS:
        limits = np.iinfo(target)
        return lambda x: ~((np.trunc(x.a) >= limits.min) & (np.trunc(x.a) < float(limits.max + 1)))
    return None


def _casts(name):
    if name.startswith("fp8"):
        targets = ["fp16", "bf16", "fp32"]
    else:
        narrow = ["fp8e4nv", "fp8e5"] if name in ("fp16", "bf16", "fp32") else []
        targets = ["int1", *INTEGERS, *FLOATS, *narrow]
    results = [
        Result(f"a.to({spelled(target)})", undefined=_no_conversion(name, target))
        for target in targets
        if target != name
    ]
    truncating = ["fp16", "bf16", "fp8e5"] if name == "fp32" else []
    results += [f"a.to({spelled(target)}, fp_downcast_rounding='rtz')" for target in truncating]
    # The evaluator does not keep a NaN's payload, and only the inputs of this type have several.
    payloads = (lambda x: np.isnan(x.a)) if name == "fp8e5" else None
    results += [
        Result(f"a.to({spelled(target)}, bitcast=True)", unbounded=payloads)
        for target, dtype in DTYPES.items()
        if dtype.itemsize == DTYPES[name].itemsize and len({name, target, "int1"}) == 3
    ]
    results += ["tl.abs(a)"] if name.startswith("fp8") else []
    return Kernel(f"cast_{name}", {"a": inputs.cast_arguments(name)}, results)


KERNELS = [
    *(_float_arithmetic(name, inputs.special_pairs(name), "special") for name in FLOATS),
    *(_float_arithmetic(name, inputs.ordinary(name), "ordinary") for name in FLOATS),
    *map(_contraction, FLOATS),
    *map(_clamps, FLOATS),
    _symmetric_clamps(),
    *map(_integer_arithmetic, INTEGERS),
    _booleans(),
    _scalars(),
    *map(_casts, DTYPES),
]
