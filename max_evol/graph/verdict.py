"""What a run amounts to, read from its last state."""

import dataclasses

from max_evol.agents.records import Attempt, PortModule, furthest
from max_evol.compiler.targets import AUTO, targets
from max_evol.failure import Failure
from max_evol.graph import faults
from max_evol.graph.context import RunContext
from max_evol.graph.state import State
from max_evol.tools.report import coverage
from max_evol.tools.report.result import BenchmarkSize, OutputCheck, Repair, Result, Status
from max_evol.tools.verify.cards import CARDS
from max_evol.tools.verify.records import Numerics

_BY_A_MODEL = "{} wrote or changed this module. The checks cover their own sizes: review it."


def conclude(state: State, context: RunContext) -> tuple[Result, PortModule | None]:
    """Return the result, and the module that it speaks for if there is one to deliver."""
    request = context.request
    status, module, failure = _judge(state)
    latest = module or state.module
    if failure and latest and request.candidate:
        failure = _renamed(failure, str(latest.path), str(request.candidate))
    asked = None if request.target == AUTO else request.target
    result = Result(
        status=status,
        command=state.command,
        run_id=context.folder.id,
        source=request.named,
        target=module.target if module else _last_target(state) or asked,
        module=request.candidate if state.command == "verify" else None,
        sha256=latest.sha256 if latest and (module or request.candidate) else None,
        failure=failure,
        seed=request.seed,
        repairs=tuple(
            Repair(target=each.module.target, mutation=each.module.mutation, failure=each.failure)
            for each in state.attempts
        ),
        doom_loops=tuple(state.doom_loops),
        usage=context.router.usage(),
        notes=tuple(dict.fromkeys(_notes(state, module, failure, context))),
        steps=tuple(state.steps),
    )
    if state.on_device is not None:
        result = _with_capture(result, context)
    if module and state.proof and not failure:
        result = _with_proof(result, state.proof, state, context)
    return result, module


def _with_capture(result: Result, context: RunContext) -> Result:
    capture = context.capture
    facts = {
        "name": capture.name,
        "reference_device": capture.device,
        "dropped": capture.dropped,
        "versions": context.versions,
    }
    return result.model_copy(update=facts)


def _with_proof(result: Result, proof: Numerics, state: State, context: RunContext) -> Result:
    chip = context.request.chip
    covered = coverage.measure(context.capture.sides, {each.case for each in proof.agreements})
    facts = {
        "device": proof.device,
        "card": chip
        if chip in CARDS and targets()[str(result.target)].platform == "cuda"
        else None,
        "only_lowered": proof.only_lowered,
        "kernels": proof.resources,
        "sizes": proof.sizes,
        "checks": tuple(OutputCheck(**dataclasses.asdict(each)) for each in proof.agreements),
        "coverage": covered,
        "verifier_notes": (*proof.notes, *(coverage.notes(covered) if covered else ())),
        "versions": result.versions | proof.versions,
        "timing": state.timing,
        "benchmarks": _benchmarks(state, context),
        "not_timed": state.not_timed,
        "search": state.search,
        "tpu": state.tpu,
        "designs": state.designs,
    }
    return result.model_copy(update=facts)


def _benchmarks(state: State, context: RunContext) -> tuple[BenchmarkSize, ...]:
    own = {"run_id": context.folder.id, "timing": state.timing}
    return tuple(
        BenchmarkSize(name=each.name, shapes=each.shapes).model_copy(
            update=own if at == context.request.source.bench_size else {}
        )
        for at, each in enumerate(context.capture.bench_sizes)
    )


def _notes(
    state: State, module: PortModule | None, failure: Failure | None, context: RunContext
) -> list[str]:
    notes = [*(state.plan.notes if state.plan else ()), *state.notes, *context.router.notes()]
    if module and module.author:
        notes.append(_BY_A_MODEL.format(module.author))
    if failure and state.attempts:
        notes += _citation(furthest(tuple(state.attempts)), context)
    rewritten = state.designs and state.plan and state.plan.by_compiler  # its host code stays
    if module and (module.schedule or rewritten) and state.command == "port":
        notes += context.program.notes
    if module and state.command != "verify" and (warning := targets()[module.target].deprecation):
        notes.append(warning)
    return notes


def _judge(state: State) -> tuple[Status, PortModule | None, Failure | None]:
    """Return the run's status, with the module and the failure that it rests on."""
    module, proof = state.module, state.proof
    # The guard clears the failure that it records, and a proof may be of a module that then
    # failed on the hardware. Only the last step's name tells a pass from those.
    passed = state.failure is None and state.steps[-1].step in ("benchmark", "evolve", "rewrite")
    if passed and module and proof and proof.sha256 == module.sha256:
        return proof.status, module, None
    failure = state.failure or furthest(tuple(state.attempts)).failure
    if state.command != "port" and failure.kind == "unchecked":
        return "unchecked", module, failure
    # One that was shown to be wrong casts doubt on its siblings, which the same compiler wrote.
    if not any(each.failure.kind in ("mismatch", "race") for each in state.attempts):
        for attempt in state.attempts:
            if attempt.failure.kind == "unchecked":
                return "unchecked", attempt.module, attempt.failure
    if faults.is_unsupported(failure):
        return "unsupported", None, failure
    return ("error" if state.on_device is None else "failed"), None, failure


def _citation(attempt: Attempt, context: RunContext) -> list[str]:
    """Point to the porting note on an attempt's error, if there is one."""
    note = context.library.note_for(attempt.failure.message, attempt.module.target)
    return (
        [f'See "{note.title}" in the {note.source}: `max-evol knowledge search`.'] if note else []
    )


def _last_target(state: State) -> str | None:
    chosen = state.plan or state.module
    return chosen.target if chosen else None


def _renamed(failure: Failure, copy: str, original: str) -> Failure:
    """Put the user's own path in a failure, in place of that of the run's copy."""
    return dataclasses.replace(
        failure,
        file=original if failure.file == copy else failure.file,
        message=failure.message.replace(copy, original),
        evidence={name: text.replace(copy, original) for name, text in failure.evidence.items()},
    )
