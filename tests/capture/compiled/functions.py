"""Kernels of `tl.math`, libdevice, inline PTX and random numbers.

The bounds are those of CUDA's programming guide ("Mathematical Functions") and of the PTX ISA.
"""

import numpy as np

from tests.capture.compiled import inputs
from tests.capture.compiled.kernel import Kernel, Result

# The evaluator's own error: NumPy holds its vectorised functions to 4 ulps.
_HOST_ULPS = 4
_BESSEL = ("j0", "j1", "y0", "y1")
# The card's error in ulps, for float32 and for float64.
_UNARY = {
    **dict.fromkeys(("expm1", "log", "log2", "log1p", "cbrt", "rcbrt"), (1, 1)),
    **dict.fromkeys(("exp", "exp2", "exp10", "log10", "rsqrt", "cosh", "tanh"), (2, 1)),
    **dict.fromkeys(("sin", "cos", "asin", "acos", "atan", "erf"), (2, 2)),
    **dict.fromkeys(("sinpi", "cospi"), (1, 2)),
    **dict.fromkeys(("sinh", "atanh"), (3, 2)),
    **dict.fromkeys(("cyl_bessel_i0", "cyl_bessel_i1"), (6, 6)),
    "tan": (4, 2),
    "asinh": (3, 3),
    "acosh": (4, 3),
    "erfc": (4, 5),
    "erfcx": (4, 4),
    "erfinv": (2, 5),
    "erfcinv": (4, 6),
    "normcdf": (5, 5),
    "normcdfinv": (5, 8),
    "lgamma": (6, 4),
    "tgamma": (5, 10),
    **dict.fromkeys(_BESSEL, (9, 7)),
}
_SEVERAL = {
    "atan2(a, b)": (3, 2),
    "pow(a, b)": (4, 2),
    "hypot(a, b)": (3, 2),
    "rhypot(a, b)": (2, 1),
    "norm3d(a, b, c)": (3, 2),
    "rnorm3d(a, b, c)": (2, 1),
    "norm4d(a, b, c, a)": (3, 2),
    "rnorm4d(a, b, c, a)": (2, 1),
}
_EXACT_UNARY = "abs floor ceil trunc rint nearbyint round llrint llround logb isnan isinf signbit"
_EXACT_UNARY += " sqrt_rn rcp_rn"
_EXACT_BINARY = "copysign nextafter fmod remainder fdim add_rn sub_rn mul_rn div_rn"


# Built to flush subnormals, these read an operand's bits in one place and its value in another, so
# that a subnormal one gives neither its own result nor that of zero: cbrt(1e-40) is NaN.
_ERRATIC = {
    **dict.fromkeys(("logb", "expm1", "log1p", "cbrt", "rcbrt", "sinpi", "normcdfinv"), "a"),
    **dict.fromkeys(("tgamma", "y0", "y1", "ldexp", "scalbn"), "a"),
    **dict.fromkeys(("pow(a, b)", "fast_powf"), "ab"),
}
_UNBOUNDED = {
    ("lgamma", "fp32"): lambda x: (x.a > -10.001) & (x.a < -2.264),
    ("lgamma", "fp64"): lambda x: (x.a > -23.0001) & (x.a < -2.2637),
    ("erfcinv", "fp64"): lambda x: x.a == 2.0**-1074,  # SciPy halves the argument, to zero
    # SciPy subtracts a phase from the argument, which is then too large to hold it.
    **{(f, "fp64"): lambda x: np.isfinite(x.a) & (np.abs(x.a) > 2**53) for f in _BESSEL},
}
_ABSOLUTE = {
    **{(f, "fp32"): lambda x: 2.2e-6 * (np.abs(x.a) >= 8) for f in _BESSEL},
    # Below 8 it is SciPy's error that is absolute, and so is many ulps near a zero.
    **{(f, "fp64"): lambda x: np.where(np.abs(x.a) >= 8, 5e-12, 1.3e-15) for f in _BESSEL},
    # A result within the bound of the smallest normal number may be flushed on one side alone.
    **{(f, "fp32"): lambda x: 2.0**-126 * (x.a == 2.0**-126) for f in ("pow", "fast_powf")},
}


def _library(call, name, ulps=0):
    """Return the Result of a libdevice call, with the exceptions above."""
    function = call.partition("(")[0]
    erratic = _ERRATIC.get(function) or _ERRATIC.get(call)

    def subnormal(x):
        return inputs.subnormal(name, *(getattr(x, tile) for tile in erratic))

    unbounded = subnormal if erratic and name == "fp32" else _UNBOUNDED.get((function, name))
    undefined = (lambda x: np.isnan(x.a)) if function in ("llrint", "llround") else None
    return Result(f"libdevice.{call}", ulps, _ABSOLUTE.get((function, name)), undefined, unbounded)


def _ulps(documented, name):
    return documented[name == "fp64"] + _HOST_ULPS


def _normcdf_ulps(x):
    """SciPy rounds a / sqrt(2), and the tail magnifies that by the square of `a`."""
    return _ulps(_UNARY["normcdf"], "fp64") + 2 * np.nan_to_num(x.a).clip(-40, 0) ** 2


def _exp_ulps(x):
    """The card takes 2 to the power of a rounded product, whose error grows with the argument."""
    return 2 + np.floor(np.abs(1.173 * np.nan_to_num(x.a).clip(-200, 200))) + _HOST_ULPS


def _math(name):
    single = name == "fp32"
    same = ("exp2", "log", "log2", "sin", "cos", "rsqrt", "erf")
    results = [
        *(Result(f"tl.{function}(a)", _ulps(_UNARY[function], name)) for function in same),
        *("tl.floor(a)", "tl.ceil(a)"),
        Result("tl.sqrt(a)", 1 if single else 0),
        Result("tl.exp(a)", _exp_ulps if single else 1 + _HOST_ULPS),
        Result("tl.sigmoid(a)", (lambda x: _exp_ulps(x) + 3) if single else 2 + _HOST_ULPS),
        *(["tl.sqrt_rn(a)", "tl.div_rn(1.0, a)", "tl.div_rn(a, 3.0)"] if single else []),
    ]
    return Kernel(f"math_{name}", {"a": inputs.function_arguments(name)}, results)


def _unary(name):
    single = name == "fp32"
    kind = "float" if single else "double"
    exact = _EXACT_UNARY.split()
    exact += [f"{kind}2{to}_r{mode}" for to in ("int", "uint", "ll", "ull") for mode in "nzdu"]
    if single:
        exact += ["saturatef", "finitef", "float_as_int", "float_as_uint"]
    else:
        exact += ["isfinited", "double2float_rn", "double_as_longlong"]
    bounds = {function: _ulps(documented, name) for function, documented in _UNARY.items()}
    bounds |= {} if single else {"normcdf": _normcdf_ulps}
    results = [
        *(_library(f"{function}(a)", name) for function in exact),
        Result("libdevice.sqrt(a)", 1 if single else 0),
        *(_library(f"{function}(a)", name, ulps) for function, ulps in bounds.items()),
    ]
    return Kernel(f"libdevice_unary_{name}", {"a": inputs.function_arguments(name)}, results)


def _several(name, tiles, label):
    powers = [0, 1, -1, 2, 3, -3, 5, -2] * (len(tiles["a"]) // 8)
    shifts = [0, 1, -1, 30, -130, 200, -1080, 2000, -149, 127, 5] * len(tiles["a"])
    tiles = tiles | {
        "n": inputs.integers(powers, "int32"),
        "e": inputs.integers(shifts[: len(powers)], "int32"),
    }
    results = [
        *(f"libdevice.{function}(a, b)" for function in _EXACT_BINARY.split()),
        *("libdevice.fma(a, b, c)", "libdevice.fma_rn(a, b, c)"),
        *(_library(f"{function}(a, e)", name) for function in ("ldexp", "scalbn")),
        *(_library(call, name, _ulps(ulps, name)) for call, ulps in _SEVERAL.items()),
        _library("pow(a, n)", name, 5 + _HOST_ULPS),  # a rounding for each multiplication
    ]
    if name == "fp32":
        results += [
            "tl.div_rn(a, b)",
            Result("tl.fdiv(a, b)", 2),
            Result("libdevice.fast_dividef(a, b)", 2),
            _library("fast_powf(a, b)", name, _fast_power_ulps),
            Result(_assembly("div.full.f32 $0, $1, $2;", "a, b"), 2),
            Result(_assembly("div.approx.ftz.f32 $0, $1, $2;", "a, b"), 2),
            *(_assembly(f"{op}.f32 $0, $1, $2;", "a, b") for op in ("max", "min", "mul.ftz")),
            _assembly("sub.rn.f32 $0, $2, $1;", "a, b"),
            _assembly("fma.rn.f32 $0, $1, $2, $3;", "a, b, c"),
        ]
    return Kernel(f"libdevice_{label}_{name}", tiles, results)


def _fast_power_ulps(x):
    """It is exp2(b * log2(a)), so the logarithm's error of 2**-22 or 2 ulps is multiplied by b."""
    exponent = np.abs(x.b) * np.maximum(np.abs(np.log2(np.abs(x.a))), 1)
    return 2 + 4 * np.nan_to_num(exponent).clip(0, 150) + _HOST_ULPS


def _assembly(text, operands):
    constraints = "=r" + ",r" * len(operands.split(","))
    options = "tl.float32, True, 1"
    return f"tl.inline_asm_elementwise('{text}', '{constraints}', [{operands}], {options})"


def _approximations():
    def beyond_pi(x):
        """The error of the sine and cosine instructions has no bound there."""
        return np.isfinite(x.a) & (np.abs(x.a) > np.pi)

    def wave(expression):
        return Result(expression, _HOST_ULPS, lambda x: 2**-21.19, unbounded=beyond_pi)

    def logarithm(expression):
        return Result(
            expression, 3 + _HOST_ULPS, lambda x: 2**-21.41 * (np.abs(x.a - 1.25) <= 0.75)
        )

    def tangent_error(x):
        return 2**-21.19 * (1 + np.abs(np.tan(x.a))) / np.abs(np.cos(x.a))

    def at_a_pole(x):
        return beyond_pi(x) | (np.abs(np.cos(x.a)) < 2**-21.19)

    def instruction(name):
        return _assembly(f"{name}.f32 $0, $1;", "a")

    results = [
        *(wave(f"libdevice.fast_{name}f(a)") for name in ("sin", "cos")),
        *(wave(instruction(f"{name}.approx")) for name in ("sin", "cos")),
        Result("libdevice.fast_tanf(a)", 2 + _HOST_ULPS, tangent_error, unbounded=at_a_pole),
        *(logarithm(f"libdevice.fast_{name}f(a)") for name in ("log", "log2", "log10")),
        *(logarithm(instruction(name)) for name in ("lg2.approx", "lg2.approx.ftz")),
        Result("libdevice.fast_expf(a)", _exp_ulps),
        Result("libdevice.fast_exp10f(a)", lambda x: 2.52 * _exp_ulps(x)),
        Result("libdevice.rsqrt_rn(a)", 1),  # the evaluator rounds the root and the quotient
        *(
            Result(instruction(f"{name}.approx{flush}"), 2 + _HOST_ULPS)
            for name in ("ex2", "rcp", "sqrt", "rsqrt")
            for flush in ("", ".ftz")
        ),
        Result(instruction("tanh.approx"), 2**13),  # a relative error of 2**-11
        *map(instruction, ("abs", "neg", "cvt.rna.tf32")),
    ]
    return Kernel("approximations", {"a": inputs.function_arguments("fp32")}, results)


def _bits(name):
    calls = {
        "int32": "abs popc clz ffs brev int_as_float int2float_rn int2double_rn",
        "uint32": "uint_as_float uint2float_rn uint2double_rn",
        "int64": "abs popc clz ffs brev longlong_as_double ll2float_rn ll2double_rn",
        "uint64": "ull2float_rn ull2double_rn",
    }
    a = inputs.cast_arguments(name)
    results = [f"libdevice.{function}(a)" for function in calls[name].split()]
    results += ["libdevice.mulhi(a, tl.flip(a, 0))"] if name.endswith("32") else []
    return Kernel(f"libdevice_{name}", {"a": a}, results)


def _philox():
    tiles = {
        "i": inputs.integers([*range(16), *inputs.special_integers("int32")], "int32"),
        "far": inputs.integers(inputs.special_integers("int64"), "int64"),
    }
    results = [
        *(f"tl.{f}({seed}, i)" for f in ("randint", "rand") for seed in ("seed", "long_seed")),
        *("tl.randint(seed, far)", "tl.randint(seed, i, 7)", "tl.rand4x(seed, i)[3]"),
        # The errors of a logarithm, a root and a cosine.
        Result("tl.randn(seed, i)", 4 + 2 * _HOST_ULPS),
    ]
    return Kernel("philox", tiles, results, arguments={"seed": -123, "long_seed": 2**40 + 5})


KERNELS = [
    *(
        kernel
        for name in ("fp32", "fp64")
        for kernel in (
            _math(name),
            _unary(name),
            _several(name, inputs.special_pairs(name), "special"),
            _several(name, inputs.ordinary(name, 32), "ordinary"),
        )
    ),
    _approximations(),
    *map(_bits, ("int32", "uint32", "int64", "uint64")),
    _philox(),
]
