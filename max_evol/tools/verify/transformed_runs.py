"""Runs a candidate under JAX's transformations, in a worker of its own with four CPU devices."""

import contextlib
from dataclasses import replace
from typing import Any

import jax

from max_evol.capture import data
from max_evol.capture.records import Case, Scalar
from max_evol.compat import jax_callbacks
from max_evol.compiler.targets import targets
from max_evol.failure import Failure, FailureError
from max_evol.tools.verify import lowering, port, running, transformations
from max_evol.tools.verify.records import CandidateJob, RecordedOutputs
from max_evol.tools.verify.targets import backend

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", transformations.DEVICES)


def has_traceable_floats(job: CandidateJob) -> bool:
    with port.reporting_errors(job, "numerics"):
        return bool(transformations.traceable_floats(port.load(job).module))


@jax_callbacks.reusing_indices()
def run(job: CandidateJob, case: Case, name: str) -> RecordedOutputs:
    """Call the port under one transformation, as its user would on a CPU."""
    assert case.inputs_file
    with port.reporting_errors(job, "numerics"):
        candidate, stored = port.load(job), data.load(case.inputs_file)

        def call(arrays: dict[str, Any], around: Any) -> dict[str, Any]:
            return candidate.outputs(case, arrays, around)

        with candidate.running(every_platform=True):
            arrays = {leaf.key: jax.numpy.asarray(stored[leaf.key]) for leaf in data.inputs(case)}
            results = transformations.transformed(name, call, arrays, candidate.module)
            return running.save(case, results)


def export(job: CandidateJob, case: Case, traced_floats: bool) -> None:
    """Raise unless an export for the target, made on this CPU, holds the kernels."""
    calls = backend(job.target).custom_calls
    with port.reporting_errors(job, "compile"):
        candidate = port.load(job)
        exporter = jax.export.export(
            jax.jit(lambda arrays: candidate.outputs(case, arrays)),
            platforms=[targets()[job.target].platform],
            disabled_checks=[*map(jax.export.DisabledSafetyCheck.custom_call, calls)],
        )
        with contextlib.ExitStack() as stack:
            stack.enter_context(candidate.running(every_platform=True))
            stack.enter_context(port.naming_chip(lowering.assumed_chip(job)))
            if traced_floats:
                stack.enter_context(transformations.tracing_floats(candidate.module))
            text = exporter(port.abstract_inputs(case)).mlir_module()
    if not any(call in text for call in calls):
        raise FailureError(Failure("compile", "structure", "the export holds no kernel"))


def trace_float(job: CandidateJob, case: Case, position: int) -> None:
    """Raise unless the call can be traced with the float at this position as an array."""

    def call(arrays: dict[str, Any], number: Any) -> Any:
        args = (*case.args[:position], Scalar(number), *case.args[position + 1 :])
        return candidate.outputs(replace(case, args=args), arrays)

    with port.reporting_errors(job, "compile"):
        candidate = port.load(job)
        with candidate.running(every_platform=True):
            jax.eval_shape(call, port.abstract_inputs(case), data.build(case.args[position], {}))
