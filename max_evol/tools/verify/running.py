"""The numerics, in the candidate's worker: calls the port, and leaves its outputs in files."""

import functools
import re
import time
import uuid
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from max_evol.capture import data
from max_evol.capture.opaque import OpaqueValue
from max_evol.capture.records import UNKNOWN, Array, Case, Group, Scalar, Tree
from max_evol.compat import jax_callbacks
from max_evol.failure import Failure, FailureError, Step
from max_evol.tools.verify import lowering, outputs, port, structure, targets, walk
from max_evol.tools.verify.compile_pool import compile_pool
from max_evol.tools.verify.op_families import host_is_idle
from max_evol.tools.verify.records import (
    CandidateJob,
    RecordedOutputs,
    Simulation,
    SourceOperations,
)
from max_evol.tools.verify.simulator import host
from max_evol.tools.verify.simulator.evaluate import HazardError, SimulatedCall
from max_evol.tools.verify.simulator.memory import poison

_MOST_COPIES = 10_000  # in Mosaic GPU's interpreter, each is several callbacks into Python
_INCIDENTAL = re.compile(r"interpret=\w+(\([^)]*\))?|0x[0-9a-f]+|\s+")


def declined(job: CandidateJob, cases: list[Case]) -> dict[str, str]:
    """Return the cases at invented sizes that the port refuses, by name, with the reason.

    It refuses with a ValueError of its own, and an extent also by failing to trace or to compile.
    Any other error is left for the steps to report.
    """
    candidate, reasons = lowering.as_on_target(job), {}
    for case in cases:
        try:
            with candidate.running(), port.reporting_errors(job, "compile"):
                candidate.trace(case)
                if case.held_out and not candidate.pretend:
                    lowering.executable(job, case)
        except FailureError as error:
            failure = error.failure
            loud = case.held_out and error.__cause__ is not None
            if loud or port.is_own_refusal(job, error.__cause__):
                place = f"line {failure.line}: " if failure.line else ""
                reasons[case.name] = place + failure.message.partition("\n")[0][:200]
    return reasons


def ignores_unknown(job: CandidateJob, case: Case) -> bool:
    """Return whether the port is the same program whether or not the `UNKNOWN` argument is None."""
    candidate = lowering.as_on_target(job)

    def program(value: Any) -> str:
        def filled(tree: Tree) -> Tree:
            if isinstance(tree, Group):
                return replace(tree, items=tuple(map(filled, tree.items)))
            return Scalar(value) if tree == Scalar(UNKNOWN) else tree

        kwargs = {name: filled(tree) for name, tree in case.kwargs.items()}
        call = replace(case, args=tuple(map(filled, case.args)), kwargs=kwargs)
        with candidate.running(), port.reporting_errors(job, "numerics"):
            return _INCIDENTAL.sub("", str(candidate.trace(call).jaxpr))

    try:
        return program(OpaqueValue()) == program(None)
    except FailureError:
        return False


@jax_callbacks.reusing_indices()
def in_simulator(
    job: CandidateJob, cases: list[Case], operations: SourceOperations | None, seconds: float
) -> Simulation:
    """Run the cases with the target's semantics, and raise on a hazard.

    Given the source's `operations`, also test that the kernels do the work. With a GPU at hand, a
    limit of the simulator is only a gap: the device decides.
    """
    candidate, path = lowering.as_on_target(job), job.candidate.path
    launchers = targets.backend(job.target).launchers
    deadline = time.monotonic() + seconds
    runs, with_noise, gap, computed = [], [], "", []
    reached: dict[int, bool] = {}
    too_long = []
    for turn, case in enumerate(cases):
        with outputs.naming(case), candidate.running(), port.reporting_errors(job, "numerics"):
            traced = candidate.trace(case)
            run = SimulatedCall(turn, deadline)
            try:
                if operations and not turn:
                    example = traced.jaxpr
                    noise = dict.fromkeys(walk.KERNELS, host.noise)
                    with_noise = [
                        _simulate(case, traced, noise, SimulatedCall(n, deadline)) for n in (0, 1)
                    ]
                runs.append(_simulate(case, traced, launchers, run))
            except HazardError as hazard:
                if hazard.kind in ("unchecked", "timeout") and not candidate.pretend:
                    gap = str(hazard)
                    break
                line = walk.line_of(hazard.eqn, path)
                failure = Failure("numerics", hazard.kind, str(hazard), path, line)
                raise FailureError(failure) from None
            computed += run.computed
            if run.copies > _MOST_COPIES:
                too_long.append(case.name)
            for line, body in walk.guarded(traced.jaxpr, path):
                reached[line] = reached.get(line, False) or body in run.reached
    copies = computed and not any(computed) and not _has_strides(cases[0])
    if operations and copies and host_is_idle(operations.host) and structure.host_works(example):
        message = "its kernels only copy their inputs: the work is done outside them"
        raise FailureError(Failure("numerics", "structure", message, path))
    unreached = tuple(line for line in sorted(reached) if not reached[line])
    entered = tuple(line for line in sorted(reached) if reached[line])
    return Simulation(tuple(runs), tuple(with_noise), gap, unreached, tuple(too_long), entered)


@jax_callbacks.reusing_indices()
def in_interpreter(
    job: CandidateJob, cases: list[Case], eager: list[Case]
) -> list[RecordedOutputs]:
    """Run the module as it runs on a CPU: `cases` under jit, and `eager` without."""
    with port.reporting_errors(job, "numerics"):
        candidate = port.load(job, None if jax.default_backend() == "cpu" else "cpu")
    compiled: dict[str, Future[Any]] = {}
    runs = []
    with compile_pool(2) as pool:  # XLA compiles one size while the next is traced
        for case in lowering.distinct(cases):
            with outputs.naming(case), candidate.running(), port.reporting_errors(job, "numerics"):
                traced = candidate.trace(case)
                if structure.needs_launch(case) and not structure.launches(traced.jaxpr):
                    message = "on a CPU no output depends on a Pallas kernel"
                    raise FailureError(Failure("numerics", "structure", message))
                compiled[lowering.signature(case)] = pool.submit(traced.lower().compile)
    for case, jit in [*((case, True) for case in cases), *((case, False) for case in eager)]:
        with outputs.naming(case), candidate.running(), port.reporting_errors(job, "numerics"):
            call = functools.partial(candidate.outputs, case)
            if jit:
                call = compiled[lowering.signature(case)].result()
            runs.append(save(case, call(_on_device(case)), jit=jit))
    return runs


def is_same_on_cpu(job: CandidateJob, cases: list[Case]) -> bool:
    """Return whether a CPU gets the same program, so that a failure there is the interpreter's."""
    with port.reporting_errors(job, "numerics"):
        ports = [lowering.as_on_target(job), port.load(job, "cpu")]
        for case in lowering.distinct(cases):
            texts = set()
            for candidate in ports:
                with candidate.running():
                    jaxpr = candidate.trace(case).jaxpr
                constants = [np.asarray(constant).tobytes() for constant in jaxpr.consts]
                texts.add((_INCIDENTAL.sub("", str(jaxpr)), *constants))
            if len(texts) > 1:
                return False
    return True


def on_device(job: CandidateJob, cases: list[Case], step: Step) -> list[RecordedOutputs]:
    """Run the cases on the device, into poisoned outputs."""
    candidate = lowering.as_on_target(job)
    runs = []
    for turn, case in enumerate(cases):
        with outputs.naming(case), candidate.running(), port.reporting_errors(job, step):
            compiled = lowering.executable(job, case)
            lowering.check_types(job, case, compiled.out_info)
            inputs = _on_device(case)
            spare = {key: _poisoned(out, turn) for key, out in compiled.out_info.items()}
            # Freed memory may hold an earlier candidate's right answer, and is what comes next.
            if temporary := compiled.memory_analysis().temp_size_in_bytes:
                jax.numpy.full(temporary, 255, "uint8").block_until_ready().delete()
            runs.append(save(case, compiled(inputs, spare)))
    return runs


def _simulate(case: Case, traced: Any, launchers: Any, run: SimulatedCall) -> RecordedOutputs:
    arrays = _inputs(case)
    results = host.simulate(traced.jaxpr, [arrays[key] for key in sorted(arrays)], launchers, run)
    return save(case, dict(zip(sorted(traced.out_info), results, strict=True)))


def _has_strides(case: Case) -> bool:
    """Return whether an input is not row-major.

    Such a one is laid out again on the host, which may leave only a copy for the kernel.
    """
    return any(leaf.strides for leaf in data.leaves(case.args))


def _inputs(case: Case) -> dict[str, np.ndarray]:
    assert case.inputs_file
    arrays = data.load(case.inputs_file)
    return {
        key: arrays[key].astype(like.dtype, copy=False)
        for key, like in port.abstract_inputs(case).items()
    }


_bench_inputs: dict[tuple[str | None, bool], dict[str, Any]] = {}


def _on_device(case: Case) -> dict[str, Any]:
    """Return a case's inputs as JAX arrays. The benchmark's two sets are kept for later calls."""
    key = (case.inputs_file, bool(jax.config.jax_enable_x64))
    arrays = _bench_inputs.get(key)
    if arrays is None or any(array.is_deleted() for array in arrays.values()):
        arrays = {name: jax.numpy.asarray(array) for name, array in _inputs(case).items()}
    if case.purpose == "bench":
        for older in [other for other in _bench_inputs if other != key][:-1]:
            del _bench_inputs[older]
        _bench_inputs[key] = arrays
    return arrays


def _poisoned(like: Any, turn: int) -> Any:
    return jax.numpy.full(like.shape, poison((), like.dtype, turn))


def save(case: Case, results: dict[str, Any], *, jit: bool = True) -> RecordedOutputs:
    arrays = {}
    for key, result in results.items():
        array = np.asarray(result, order="C")
        arrays[key] = Array(f"{uuid.uuid4().hex}.output", array.shape, array.dtype.name)
        with open(arrays[key].key, "wb") as file:
            file.write(array.reshape(-1).view(np.uint8))
    return RecordedOutputs(case.name, jit, arrays)
