"""Searches for inputs on which a mutant changes the result. It runs in the candidates' worker.

It shares no code with the verifier's choice of cases or with its comparison. Both texts run in
Pallas's own interpreter, on random plantings of the numbers that the mutated function mentions.
"""

import functools
import sys
import types
import uuid
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np

from max_evol.capture import data
from max_evol.capture.records import Case, Scalar

# Anything more than the last bit or so of the format, as a share of the output's norm.
NOTICEABLE = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2e-5, "float64": 1e-11}
TRIES = 120  # for the forward pass, and as many for the backward
# Compiling for a size takes longer than all the tries. The last two span several of a port's tiles.
SIZES = ("example", "larger", "tall", "long")
MOST = 12  # inputs that are handed back, since the source may reject some


def search(
    original: str, mutant: str, numbers: list[float], cases: list[Case], folder: str
) -> list[Case]:
    """Cases on which the results differ: other sizes as they are, and then planted values."""
    # The TPU's own interpreter calls back into Python for each copy, to look for hazards.
    original, mutant = (t.replace("pltpu.InterpretParams()", "True") for t in (original, mutant))
    found = []
    for case, arrays in _trials(cases, numbers):
        before = _run(original, case, arrays)
        try:
            differs = any(map(_differs, before, _run(mutant, case, arrays)))
        except Exception:
            differs = True
        if differs:
            path = Path(folder, f"{uuid.uuid4().hex}.npz")
            data.save(path, arrays)
            found.append(replace(case, inputs_file=str(path)))
        if len(found) == MOST:
            break
    return found


def _trials(cases, numbers):
    sized = [case for case in cases if case.name.removeprefix("gradient_") in SIZES]
    yield from ((case, data.load(case.inputs_file)) for case in sized)
    random = np.random.default_rng(0)
    for backward in sorted({bool(case.gradient) for case in sized}):
        alike = [case for case in sized if bool(case.gradient) == backward][:2]
        for turn in range(TRIES):
            case = alike[0 if turn % 6 else random.integers(len(alike))]
            scalars = [a.value for a in case.args if isinstance(a, Scalar)]
            known = [*numbers, *(value for value in scalars if type(value) in (int, float))]
            usual = data.load(case.inputs_file)
            keys = [leaf.key for leaf in data.leaves(case.args) if usual[leaf.key].size]
            key = keys[random.integers(len(keys))]
            planted, what = _planted(usual[key], known, random)
            yield replace(case, name=f"planted {what} in {key}"), usual | {key: planted}


def _planted(array, known, random):
    """The array with one number in a random part of it, or with that part scaled."""
    number = random.choice([0, 1, *known]) * random.choice([1, -1])
    rows = array.reshape(-1, array.shape[-1] if array.ndim else 1).astype(np.float64)
    some_rows = random.random((len(rows), 1)) < (
        random.choice([0.4, 0.4, 1]) if rows[1:].size else 1
    )
    columns = np.arange(rows.shape[1])
    cut = random.integers(1, len(columns) + 1)
    parts = [columns >= 0, columns < cut, columns >= cut, random.random(len(columns)) < 0.3]
    where = some_rows & parts[random.integers(len(parts))]
    options = {f"{number:g}": number, f"past {number:g}": 2 * number, "a repeat": rows.flat[0]}
    if array.dtype.name in NOTICEABLE:
        options |= {"-inf": -np.inf, "tiny values": rows / 2048, "large values": rows * 64}
    what = list(options)[random.integers(len(options))] if random.random() < 0.7 else f"{number:g}"
    with np.errstate(all="ignore"):
        return np.where(where, options[what], rows).astype(array.dtype).reshape(array.shape), what


def _differs(old, new):
    if (old.shape, old.dtype) != (new.shape, new.dtype) or old.dtype.name not in NOTICEABLE:
        return old.dtype != new.dtype or not np.array_equal(old, new)
    limit = NOTICEABLE[old.dtype.name]
    old, new = old.astype(np.float64), new.astype(np.float64)
    finite = np.isfinite(old)
    if not np.array_equal(old[~finite], new[~finite], equal_nan=True):
        return True
    return not np.linalg.norm(old[finite] - new[finite]) <= limit * np.linalg.norm(old[finite])


@functools.lru_cache(maxsize=4)
def _imported(text):
    """The module, and its jitted calls by their arguments."""
    module = sys.modules["under_test"] = types.ModuleType("under_test")
    exec(text, vars(module))
    if hasattr(module, "_FOR_CPU"):  # or it is traced for the accelerator too
        module._FOR_CPU.set(True)
    return module, {}


def _run(text, case, arrays):
    module, calls = _imported(text)

    def forward(arrays):
        keywords = {name: data.build(tree, arrays) for name, tree in case.kwargs.items()}
        if hasattr(module, "SMALL_TILES"):  # or one tile may hold every row
            keywords["config"] = module.SMALL_TILES
        return module.forward(*(data.build(tree, arrays) for tree in case.args), **keywords)

    def backward(arrays):
        def results(chosen):
            leaves = jax.tree.leaves(forward(arrays | chosen))
            return [leaf for leaf in leaves if leaf.dtype.name in NOTICEABLE]

        values, pull_back = jax.vjp(results, {key: arrays[key] for key in case.gradient.inputs})
        keys = jax.random.split(jax.random.key(0), len(values))
        pairs = zip(keys, values, strict=True)
        return pull_back([jax.random.normal(key, like.shape, like.dtype) for key, like in pairs])

    key = repr((case.args, case.kwargs, bool(case.gradient)))
    hasty = {"xla_backend_optimization_level": 0}
    jitted = jax.jit(backward if case.gradient else forward, compiler_options=hasty)
    call = calls.setdefault(key, jitted)
    with jax.enable_x64(getattr(module, "REQUIRES_X64", False)):
        return [np.asarray(leaf) for leaf in jax.tree.leaves(call(arrays))]
