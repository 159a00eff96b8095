"""Profiles the delivered port beside its source, for the report."""

from max_evol.compiler.ir.program import launches
from max_evol.failure import FailureError
from max_evol.graph.context import RunContext
from max_evol.graph.state import State
from max_evol.tools.bench.session import Entry
from max_evol.tools.report import launch_times
from max_evol.tools.report.result import LaunchTime
from max_evol.tools.verify.outputs import NO_GRADIENTS


def profiled(state: State, context: RunContext) -> tuple[tuple[LaunchTime, ...], tuple[str, ...]]:
    """Return each kernel's times, and a note for each call that could not be profiled."""
    module, capture = state.module, context.capture
    if not (module and state.proof and state.timing) or state.command == "verify":
        return (), ()
    traced = launches(context.program) if context.has_program else ()
    kernels = {*capture.kernels, *(launch.kernel.name for launch in traced)}
    trains = any(case.gradient for case in capture.cases) and NO_GRADIENTS not in state.proof.notes
    calls = {"`forward`": False}
    if trains and context.request.effort != "none":  # autotuning its source can take minutes
        calls["A training step"] = True
    context.note("timing each kernel beside the source's")
    rows, notes = list[LaunchTime](), list[str]()
    for name, training in calls.items():
        entry = Entry(module.path, module.sha256, None)
        try:
            port, source = context.bench(module.target).profile(entry, training=training)
        except FailureError as error:
            notes.append(f"{name} could not be profiled: {error.failure.message}")
        else:
            rows += launch_times.paired(port, source, kernels, training=training)
    return tuple(rows), tuple(notes)
