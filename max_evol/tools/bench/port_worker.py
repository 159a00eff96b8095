"""Times a candidate, in the candidate's worker."""

import functools
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp

from max_evol.capture import data
from max_evol.capture.records import Case
from max_evol.compat.jax_kernel_names import naming_kernels
from max_evol.failure import Kind
from max_evol.tools.bench import rounds, training
from max_evol.tools.bench.records import CallProfile, PortJob
from max_evol.tools.bench.rounds import Arrays, BenchInputs, TimedCall
from max_evol.tools.verify import machine_code, port
from max_evol.tools.verify.records import CandidateFile, CandidateModule

_OVERFLOW = re.compile(r"(shared memory|smem).*exceed|exceed.*shared memory", re.I)
_KEPT = 8  # compiled candidates: enough for the finalists of a search


@dataclass(frozen=True)
class _CompiledPort:
    timed: TimedCall
    x64: bool
    compiled: jax.stages.Compiled


_prepared: dict[tuple[str, str, str | None], _CompiledPort] = {}
_training_inputs: dict[tuple[str | None, str, bool], BenchInputs] = {}


def prepare(job: PortJob) -> dict[str, int]:
    """Compile the candidate, and return what each Mosaic GPU kernel spills, if it is new here.

    It runs no kernel, and so needs no lock.
    """
    with machine_code.ptxas_log() as log:
        _prepare(job)
    return {kernel.name: kernel.spilled_bytes for kernel in machine_code.resources(log[0], [])}


def call_once(job: PortJob) -> None:
    """Call the candidate and wait for it, with no profiler of our own."""
    prepared = _prepare(job)
    with jax.enable_x64(prepared.x64):
        prepared.timed.wait(prepared.timed.call(prepared.timed.inputs.original))


def time_round(job: PortJob, calls: int) -> list[float]:
    """Return the device milliseconds of each of up to `calls` calls of the candidate."""
    prepared = _prepare(job)
    with jax.enable_x64(prepared.x64):
        return rounds.time_round(prepared.timed, calls)


def profile(job: PortJob, calls: int) -> CallProfile:
    """Return each kernel's time in a call of the candidate, and the memory that XLA plans."""
    prepared = _prepare(job)
    with jax.enable_x64(prepared.x64):
        kernels = rounds.profile_round(prepared.timed, calls)
    plan, inputs = prepared.compiled.memory_analysis(), prepared.timed.inputs
    assert plan is not None
    made = plan.output_size_in_bytes + plan.temp_size_in_bytes - plan.alias_size_in_bytes
    return CallProfile(kernels, inputs.size(inputs.original) + made)


def _prepare(job: PortJob) -> _CompiledPort:
    key = (job.sha256, job.case.name, job.case.inputs_file)
    _prepared[key] = _prepared.pop(key) if key in _prepared else _compile(job)
    if len(_prepared) > _KEPT:
        del _prepared[next(iter(_prepared))]
    return _prepared[key]


def _compile(job: PortJob) -> _CompiledPort:
    # The verifier's own loader runs the hashed bytes and no others.
    pinned = CandidateModule(CandidateFile(job.path, job.sha256), job.names)
    with port.reporting_errors(pinned, "compile"):
        candidate = port.load(pinned)

    def split(arrays: Arrays) -> tuple[Arrays, Arrays]:
        kept = {key: array for key, array in arrays.items() if key not in job.written}
        return kept, {key: arrays[key] for key in job.written}

    def call(kept: Arrays, donated: Arrays) -> object:
        run = candidate.outputs if job.case.gradient else candidate.call
        return run(job.case, kept | donated)

    with candidate.running():
        inputs = _with_cotangents(job.case, candidate.x64)
        with port.reporting_errors(pinned, "compile", _kind), naming_kernels():
            # Without donation XLA would copy each in-place argument, which the source never does.
            compiled = jax.jit(call, donate_argnums=1).lower(*split(inputs.original)).compile()
    timed = TimedCall(
        inputs, job.written, lambda arrays: compiled(*split(arrays)), jax.block_until_ready
    )
    return _CompiledPort(timed, candidate.x64, compiled)


def _kind(error: str) -> Kind:
    return "on_chip_memory" if _OVERFLOW.search(error) else "compile"


@functools.lru_cache(maxsize=1)
def _inputs(file: str, x64: bool) -> BenchInputs:
    return BenchInputs({key: jnp.asarray(array) for key, array in data.load(file).items()}, _copy)


def _with_cotangents(case: Case, x64: bool) -> BenchInputs:
    """Return a case's inputs. All candidates share them, and so their copies on the card."""
    inputs, key = _inputs(case.inputs_file, x64), (case.inputs_file, case.name, x64)
    if not case.gradient:
        return inputs
    if key not in _training_inputs:
        _training_inputs.clear()
        cotangents = {name: jnp.asarray(array) for name, array in training.cotangents(case).items()}
        _training_inputs[key] = BenchInputs(inputs.original | cotangents, _copy)
    return _training_inputs[key]


def _copy(arrays: Arrays) -> Arrays:
    return jax.block_until_ready({key: jnp.copy(array) for key, array in arrays.items()})
