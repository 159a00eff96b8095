"""Runs a kernel, as it was traced for the chip, in the TPU interpreter on two racing cores."""

import contextlib
import functools
import io
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from max_evol.compat import jax_pallas, jax_race_detector
from max_evol.tools.verify import walk
from max_evol.tools.verify.simulator.evaluate import HazardError, SimulatedCall
from max_evol.tools.verify.simulator.memory import poison

_PARAMS = pltpu.InterpretParams(detect_races=True, num_cores_or_threads=2, random_seed=0)
_HASTY = {"xla_backend_optimization_level": 0}  # callbacks take the time, not the arithmetic
_KEPT = 16  # kernels
_OUTSIDE = re.compile(r"out.of.bounds", re.I)
_RACING = re.compile(r"\brace|revisit|semaphore", re.I)

_kernels: dict[str, Callable[..., Any]] = {}
_false_claims: list[str] = []


def launch(eqn: Any, operands: Sequence[Any], run: SimulatedCall) -> list[np.ndarray]:
    """Interpret one kernel, and raise on a race, a stray access or a false `multiple_of`.

    A race only prints in some versions of JAX, and raises in others.
    """
    if 0 in eqn.params["grid_mapping"].grid:  # the interpreter divides by it
        return _untouched(eqn, operands, run)
    _false_claims.clear()
    printed = io.StringIO()
    try:
        with (
            contextlib.redirect_stdout(printed),
            jax_pallas.replacing_multiple_of(_checked_multiple_of),
            jax_race_detector.indexed(),
            jax.enable_x64(False),
        ):
            with jax.default_device(jax.local_devices(backend="cpu")[0] if _has_a_chip() else None):
                results = [np.asarray(result) for result in _compiled(eqn)(*operands)]
            jax.effects_barrier()
    except Exception as error:
        _reset()
        text = _cause(f"{error}\n{printed.getvalue()}")
        if _OUTSIDE.search(text):
            raise HazardError("out_of_bounds", text) from None
        raise HazardError("race" if _RACING.search(text) else "unchecked", text) from None
    if "RACE DETECTED" in printed.getvalue():
        raise HazardError("race", " ".join(printed.getvalue().split())[:400])
    if _false_claims:
        raise HazardError("out_of_bounds", _false_claims[0])
    # The interpreter does not say which branches it took, so none is reported as unreached.
    run.reached.update(j for inner in walk.equations(eqn) for j in walk.inner_jaxprs(inner))
    return results


def _untouched(eqn: Any, operands: Sequence[Any], run: SimulatedCall) -> list[np.ndarray]:
    """Return the outputs of a kernel that has no programs."""
    given = operands[eqn.params["grid_mapping"].num_dynamic_grid_bounds :]
    aliased = {output: given[source] for source, output in eqn.params["input_output_aliases"]}
    return [
        np.asarray(aliased[i]) if i in aliased else poison(v.aval.shape, v.aval.dtype, run.turn)
        for i, v in enumerate(eqn.outvars)
    ]


def _has_a_chip() -> bool:
    return jax.numpy.zeros(()).device.platform != "cpu"


def _compiled(eqn: Any) -> Callable[..., Any]:
    """Return a kernel's interpreted call. It compiles slowly, so cases of one size share it."""
    mapping = eqn.params["grid_mapping"]
    blocks = [(str(m.index_map_jaxpr), m.block_shape, m.array_aval) for m in mapping.block_mappings]
    origin = eqn.params["jaxpr"].debug_info.func_src_info  # no candidate gets another's kernel
    key = repr((origin, str(eqn), blocks, mapping.grid, eqn.params["compiler_params"]))
    if key not in _kernels:
        if len(_kernels) >= _KEPT:
            del _kernels[next(iter(_kernels))]
        params = eqn.primitive.get_bind_params({**eqn.params, "interpret": _PARAMS})
        _kernels[key] = jax.jit(
            functools.partial(eqn.primitive.bind, **params), compiler_options=_HASTY
        )
    return _kernels[key]


def _checked_multiple_of(value: Any, *, values: tuple[int, ...]) -> Any:
    """Test a `pl.multiple_of` as it runs: the compiler trusts it, the interpreter ignores it."""
    jax.debug.callback(functools.partial(_note, math.lcm(*values)), value)
    return value


def _note(factor: int, value: Any) -> None:
    if np.any(np.asarray(value) % factor):
        _false_claims.append(f"`pl.multiple_of` claims that {value} is a multiple of {factor}")


def _reset() -> None:
    """Clear what a failed call has left in JAX and in the interpreter."""
    with contextlib.suppress(Exception):
        jax.effects_barrier()
    jax_pallas.forget_failed_effects()
    pltpu.reset_tpu_interpret_mode_state()


def _cause(text: str) -> str:
    """Return the telling line of a callback's error, which arrives in its whole traceback."""
    errors = re.findall(r"^\w*(?:Error|Exception): .*", text, re.M)
    telling = [line for line in errors if _OUTSIDE.search(line) or _RACING.search(line)]
    return (telling or errors[-1:] or [text])[0][:600]
