"""Inline PTX of a single instruction."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from max_evol.tools.verify.simulator.evaluate import HazardError
from max_evol.tools.verify.simulator.values import convert, widen

_INSTRUCTION = re.compile(r"[\s{]*([a-z0-9]+)((?:\.\w+)*)\s+\$0((?:\s*,\s*\$\d+)+)\s*;?[\s}]*")
_NO_EFFECT = {"approx", "ftz", "full", "rn"}
_TYPE = re.compile(r"b?f(16|32|64)|[sub](16|32|64)")


def _high_half(x: np.ndarray, y: np.ndarray) -> Any:
    product = x.astype(object) * y.astype(object) >> 8 * x.itemsize
    return np.asarray(product).astype(x.dtype)


_RULES: dict[str, Callable[..., Any]] = {
    "tanh": np.tanh,
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "sqrt": np.sqrt,
    "abs": np.abs,
    "neg": np.negative,
    "rcp": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64)),
    "fma": lambda x, y, z: x.astype(np.float64) * y + z,
    "div": np.true_divide,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "mul.lo": np.multiply,
    "mul.hi": _high_half,
    "max": np.fmax,
    "min": np.fmin,
    "max.NaN": np.maximum,
    "min.NaN": np.minimum,
    "cvt.rni": np.rint,
    "cvt.rzi": np.trunc,
    "cvt.rmi": np.floor,
    "cvt.rpi": np.ceil,
}


def inline_asm(eqn: Any, *operands: np.ndarray) -> list[np.ndarray]:
    types = [out.aval.dtype for out in eqn.outvars]
    return evaluate(eqn.params["asm"], eqn.params["pack"], types, operands)


def evaluate(
    text: str, pack: int, results: Sequence[Any], operands: Sequence[np.ndarray]
) -> list[np.ndarray]:
    """Evaluate one instruction elementwise. Any that is unknown leaves the port unchecked."""
    parsed = _parsed(text)
    if not parsed or pack != 1 or len(results) != 1:
        raise HazardError("unchecked", f"the simulator does not know the PTX {text!r}")
    rule, places, read, written = parsed
    # Registers are untyped, so the instruction's own suffix says how to read them.
    result = rule(*(widen(operands[at].view(read)) for at in places))
    return [convert(np.asarray(result), written).view(results[0])]


@functools.lru_cache(maxsize=256)
def _parsed(text: str) -> tuple[Callable[..., Any], list[int], np.dtype, np.dtype] | None:
    """Return an instruction's rule, its operands' positions, their type and its result's."""
    if not (found := _INSTRUCTION.fullmatch(text)):
        return None
    modifiers = found[2].split(".")[1:]
    types = [modifier for modifier in modifiers if _TYPE.fullmatch(modifier)]
    kept = [modifier for modifier in modifiers if modifier not in (*types, *_NO_EFFECT)]
    rule = _RULES.get(".".join([found[1], *kept]))
    if not rule or not types:
        return None
    places = [int(n) - 1 for n in re.findall(r"\d+", found[3])]
    return rule, places, _dtype(types[-1]), _dtype(types[0])


def _dtype(suffix: str) -> np.dtype:
    kind, bits = suffix[:-2], suffix[-2:]
    return np.dtype({"f": "float", "bf": "bfloat", "s": "int"}.get(kind, "uint") + bits)
