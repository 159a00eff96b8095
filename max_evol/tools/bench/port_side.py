"""Times a candidate, in the candidate's worker."""

import functools
import hashlib
import re
import sys
import types
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from max_evol.tools.bench import rounds
from max_evol.tools.bench.records import PortJob
from max_evol.tools.bench.rounds import Arrays, Inputs, Subject
from max_evol.tools.capture import data
from max_evol.tools.capture.records import Case
from max_evol.tools.failure import Failure, FailureError, Kind

_KEPT = 8  # compiled candidates: enough for the finalists of a search


@dataclass(frozen=True)
class _Prepared:
    subject: Subject
    x64: bool


_prepared: dict[tuple[str, str | None], _Prepared] = {}


def prepare(job: PortJob) -> None:
    """Compiles the candidate. It runs no kernel, and so needs no lock."""
    _prepare(job)


def time_round(job: PortJob, calls: int) -> list[float]:
    prepared = _prepare(job)
    with jax.enable_x64(prepared.x64):
        return rounds.time_round(prepared.subject, calls)


def _prepare(job: PortJob) -> _Prepared:
    key = (job.sha256, job.case.inputs_file)
    _prepared[key] = _prepared.pop(key, None) or _compile(job)
    if len(_prepared) > _KEPT:
        del _prepared[next(iter(_prepared))]
    return _prepared[key]


def _compile(job: PortJob) -> _Prepared:
    module = _import(job.path, job.sha256)
    forward = next(getattr(module, name) for name in job.names if hasattr(module, name))
    x64 = bool(getattr(module, "REQUIRES_X64", False))
    with jax.enable_x64(x64):
        inputs = _inputs(job.case.inputs_file, x64)

        def split(arrays: Arrays) -> tuple[Arrays, Arrays]:
            kept = {key: array for key, array in arrays.items() if key not in job.written}
            return kept, {key: arrays[key] for key in job.written}

        # Without donation XLA would copy each in-place argument, which the source never does.
        jitted = jax.jit(functools.partial(_call, forward, job.case), donate_argnums=1)
        try:
            compiled = jitted.lower(*split(inputs.original)).compile()
        except Exception as error:
            raise FailureError(_refusal(error, job.path)) from error
        subject = Subject(
            inputs, job.written, lambda arrays: compiled(*split(arrays)), jax.block_until_ready
        )
    return _Prepared(subject, x64)


def _refusal(error: Exception, path: str) -> Failure:
    overflows = re.search(r"(shared memory|smem).*exceed|exceed.*shared memory", str(error), re.I)
    kind: Kind = "on_chip_memory" if overflows else "compile"
    return Failure("compile", kind, f"{type(error).__name__}: {error}"[:2000], path)


def _call(forward: Any, case: Case, kept: Arrays, donated: Arrays) -> object:
    arrays = kept | donated
    keywords = {name: data.build(tree, arrays) for name, tree in case.kwargs.items()}
    return forward(*(data.build(tree, arrays) for tree in case.args), **keywords)


def _import(path: str, sha256: str) -> types.ModuleType:
    """Runs the very bytes that it has hashed, so the file cannot change in between."""
    text = Path(path).read_bytes()
    if hashlib.sha256(text).hexdigest() != sha256:
        message = "the file has changed since it was verified, so it was not timed"
        raise FailureError(Failure("benchmark", "unchecked", message, path))
    module = types.ModuleType(f"_timed_{sha256[:16]}")
    module.__file__ = path
    sys.modules[module.__name__] = module  # dataclasses look their module up
    exec(compile(text, path, "exec", dont_inherit=True), module.__dict__)
    return module


@functools.lru_cache(maxsize=1)
def _inputs(file: str, x64: bool) -> Inputs:
    return Inputs({key: jnp.asarray(array) for key, array in data.load(file).items()}, _copy)


def _copy(arrays: Arrays) -> Arrays:
    return jax.block_until_ready({key: jnp.copy(array) for key, array in arrays.items()})
