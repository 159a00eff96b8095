"""Trials that run the real graph: those of every suite that an agent or the verifier takes."""

import contextlib
import importlib.util
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from max_evol import api
from max_evol.agents.llm import journal
from max_evol.agents.llm.messages import Reply
from max_evol.evals.cases import (
    DebugCase,
    EditingCase,
    EditStep,
    KernelCase,
    PortCase,
    RewritingCase,
    TuningCase,
    VerdictCase,
)
from max_evol.evals.records import TrialOutcome
from max_evol.evals.variants import SCRIPTED, EvalVariant
from max_evol.graph.experiment import Experiment
from max_evol.tools.report import files, wording
from max_evol.tools.report.result import Result
from max_evol.tools.verify.outputs import NO_GRADIENTS

_RIGHT = ("verified", "checked")


@dataclass(frozen=True)
class TrialContext:
    """What one trial is given besides its case."""

    variant: EvalVariant
    seed: int
    folder: Path  # the trial's own, for its port and its report
    recording: Path  # where its exchanges go
    recording_name: Path  # the name of its recording within a folder of them


class NotScoredError(Exception):
    """Ends a trial as skipped or as an error, neither of which counts in a score."""

    def __init__(self, outcome: str, detail: str) -> None:
        self.finding = TrialOutcome.model_validate({"outcome": outcome, "detail": detail})


def porting(case: PortCase, context: TrialContext) -> TrialOutcome:
    """Port a kernel. It passes if the port is right, with gradients where the case asks."""
    result = _port(case, context, "none")
    finding = _trial_outcome(result, result.status in _RIGHT)
    if case.gradients and result.status in _RIGHT and _lacks_gradients(result):
        detail = f"{result.status}, but without gradients"
        return finding.model_copy(update={"outcome": "failed", "detail": detail})
    return finding


def _lacks_gradients(result: Result) -> bool:
    """Whether the port has no gradients, or the source gave none to compare with."""
    return NO_GRADIENTS in result.verifier_notes or "gradient_example" in result.dropped


def optimisation(case: TuningCase, context: TrialContext) -> TrialOutcome:
    """Port and tune a kernel. It passes if the port reaches the case's speed."""
    result = _port(case, context, "quick")
    timing, search = result.timing, result.search
    if result.reference_device == "cpu" or (result.status in _RIGHT and not timing):
        raise NotScoredError("skipped", "it needs a device on which the source is timed too")
    amounts = {}
    if timing and timing.roofline:
        amounts["share of the roofline"] = timing.roofline.share
    if timing and search and search.first_ms:
        amounts["gain over the first port"] = search.first_ms / timing.port.median_ms
        amounts["candidates"] = sum(search.tried.values())
    finding = _trial_outcome(result, bool(timing and timing.speedup >= case.at_least), amounts)
    slow = timing and {"detail": f"{timing.speedup:.2f} times the source's speed"}
    return finding.model_copy(update=slow or {})


def rewriting(case: RewritingCase, context: TrialContext) -> TrialOutcome:
    """Port and tune a kernel, then rewrite it. It passes if a rewrite is delivered.

    That takes the whole ladder, and a gain over the tuned port that is beyond the noise.
    """
    if context.variant.model == "none":
        raise NotScoredError("skipped", "a rewrite needs a model")
    result = _port(case, context, "quick", budget=case.budget, models={"planner": "none"})
    if result.status not in _RIGHT:
        return _trial_outcome(result, False)
    if not any(each.step == "rewrite" for each in result.steps):
        raise NotScoredError("skipped", "it needs a GPU to time on, or a TPU's estimate")
    designs = result.designs
    best = next((each for each in designs if each.verdict == "delivered"), None)
    verdicts = [each.verdict for each in designs]
    amounts: dict[str, float] = {"designs": len(designs)}
    amounts |= {f"designs {name}": verdicts.count(name) for name in ("slow", "failed", "unusable")}
    amounts["repairs of designs"] = sum(each.repairs for each in designs)
    # An estimate never shares a mean with a measurement.
    basis = "estimated" if result.tpu and not result.tpu.measured_ms else "timed"
    gain = best.start_ms / best.ms if best and best.ms else 1.0
    amounts[f"{basis} gain over the tuned port"] = gain
    if designs and (before := designs[0].start_training_ms):
        amounts["timed gain in a training step"] = before / ((best and best.training_ms) or before)
    finding = _trial_outcome(result, best is not None, amounts)
    return finding.model_copy(update={"detail": wording.rewrites(designs)})


def debugging(case: DebugCase, context: TrialContext) -> TrialOutcome:
    """Start from a broken port. It passes if the port is mended.

    Only the debugger can pass: there is no fresh translation to fall back on.
    """
    draft = case.code() if case.port else None
    result = _port(case, context, "none", Experiment(draft=draft, values=case.values))
    if not result.repairs:
        why = result.failure.message if result.failure else "it passes as it is"
        raise NotScoredError("error", f"the broken port was never rejected: {why}")
    shares = {"failed as labelled": result.repairs[0].failure.kind == case.error}
    return _trial_outcome(result, result.status in _RIGHT).model_copy(update={"shares": shares})


def editing(case: EditingCase, context: TrialContext) -> TrialOutcome:
    """Edit a port step by step. It passes if each step leaves a right port that is as asked."""
    if context.variant.model == "none":
        raise NotScoredError("skipped", "an edit needs a model")
    port = context.folder / "port.py"
    port.write_text(case.code(), "utf-8")
    model, results = _model(case, context), list[Result]()
    context.recording.unlink(missing_ok=True)
    recording, problem = journal.Journal(context.recording), None
    for number, step in enumerate(case.steps, start=1):
        before = port.read_text("utf-8")
        if step.undo:
            with contextlib.suppress(api.RunError):  # the port then shows that it was not undone
                api.undo(port)
        else:
            rest = _replay_from(model, len(recording.exchanges), context.folder)
            record = context.folder / f"step-{number}.json"
            options = context.variant.options(rest) | {"translator": "auto", "record": record}
            experiment = Experiment(without=(*context.variant.without, "memory"))
            options |= {"reference": step.reference, "experiment": experiment}
            results.append(_run("edit", case, context, port, step.instruction, **options))
            for exchange in journal.read(record) if record.exists() else ():
                recording.add(exchange)
        last = None if step.undo else results[-1]
        if problem := _edit_problem(step, before, port.read_text("utf-8"), last):
            problem = f"step {number}: {problem}"
            break
    if not results:
        raise NotScoredError("error", "the case has no edit before its undo")
    usage = tuple(used for result in results for used in result.usage)
    finding = _trial_outcome(results[-1].model_copy(update={"usage": usage}), not problem)
    return finding.model_copy(update={"detail": problem or "every step was as asked"})


def _edit_problem(step: EditStep, before: str, after: str, result: Result | None) -> str | None:
    """Return how the port is not as a step asks, or None."""
    if step.declines:
        declined = result and result.failure and " declined: " in result.failure.message
        return None if declined else "the model did not decline"
    if before == after:
        return _detail(result) if result else "nothing was undone"
    faults = [f"it lacks {each.pattern}" for each in step.has if not each.search(after)]
    faults += [f"it still has {each.pattern}" for each in step.lacks if each.search(after)]
    return "; ".join(faults) or None


def _replay_from(model: str, start: int, folder: Path) -> str:
    """Skip the replies of a recording that earlier runs have had. Each run starts at its first."""
    provider, _, name = model.partition(":")
    if provider != "replay":
        return model
    rest = journal.Journal(folder / f"from-{start}.json")
    for exchange in journal.read(Path(name).expanduser())[start:]:
        rest.add(exchange)
    return f"replay:{folder / f'from-{start}.json'}"


def verifier(case: VerdictCase, context: TrialContext) -> TrialOutcome:
    """Verify a labelled port. It passes if the verdict agrees with the label."""
    port = context.folder / "candidate.py"
    port.write_text(case.code(), "utf-8")
    result = _run("verify", case, context, port, model="none", translator="auto")
    if result.status == "error":  # no verdict is not a rejection
        raise NotScoredError("error", str(result.failure))
    agreed = (result.status in _RIGHT) == case.right
    return TrialOutcome(
        outcome="passed" if agreed else "failed",
        detail=_detail(result),
        shares={"right ports accepted" if case.right else "wrong ports rejected": agreed},
        run_id=result.run_id,
    )


def _port(
    case: KernelCase,
    context: TrialContext,
    effort: str,
    start: Experiment | None = None,
    **more: Any,
) -> Result:
    variant = context.variant
    without = (*variant.without, "memory", *(["restart"] if start else []))
    options: dict[str, Any] = {"effort": effort, "out": context.folder, "force": True} | more
    options |= {"narrow": True} | variant.options(_model(case, context))  # no agent makes variants
    options["experiment"] = (start or Experiment()).model_copy(update={"without": without})
    if start:
        options |= {"translator": "auto", "models": {"planner": "none"}}
    if options["model"] != "none":
        options["record"] = context.recording
        # A trial that asks nothing has a recording too.
        blank = {"format_version": journal.FORMAT_VERSION, "exchanges": []}
        files.write(context.recording, json.dumps(blank).encode())
    return _run("port", case, context, **options)


def _model(case: KernelCase, context: TrialContext) -> str:
    model = context.variant.model
    provider, _, name = model.partition(":")
    if provider == "replay" and Path(name).expanduser().is_dir():
        copy = context.folder / "replayed.json"
        with contextlib.suppress(FileNotFoundError):
            return (
                f"replay:{shutil.copyfile(Path(name).expanduser() / context.recording_name, copy)}"
            )
        raise NotScoredError("skipped", f"{name} has no recording of this trial")
    if model != SCRIPTED:
        return model
    if isinstance(case, EditingCase):
        agent, answers = "editor", case.answers()
    elif isinstance(case, DebugCase) and case.edits:
        agent, answers = "debugger", [f"Undo the fault.\n```python\n{case.code(edited=False)}```\n"]
    else:
        raise NotScoredError("skipped", "only a port that was broken by edits has a script")
    script = context.folder / "script.json"
    for answer in answers:
        journal.Journal(script).add(journal.Exchange(agent, Reply(answer)))
    return f"replay:{script}"


def _run(
    command: str, case: KernelCase, context: TrialContext, *more: Path | str, **options: Any
) -> Result:
    for name in case.requires:
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            raise NotScoredError("skipped", f"{name} is not installed")
    options |= {"inputs": case.inputs, "bench_inputs": case.bench_inputs, "target": case.target}
    try:
        return getattr(api, command)(case.source, *more, seed=context.seed, **options)
    except api.RunError as error:
        if error.result.failure and error.result.failure.kind in ("unavailable", "usage"):
            raise NotScoredError("error", str(error).partition("\n`max-evol")[0]) from None
        return error.result


def _trial_outcome(
    result: Result, passed: bool, more: dict[str, float] | None = None
) -> TrialOutcome:
    route = tuple(each.step for each in result.steps)
    amounts = {"repair rounds": route.count("debug"), "doom loops": len(result.doom_loops)}
    spent: dict[str, float] = {
        "requests": sum(each.requests for each in result.usage),
        "tokens": sum(each.input_tokens + each.output_tokens for each in result.usage),
    }
    if all(each.cost is not None for each in result.usage):
        spent["cost"] = sum(each.cost or 0 for each in result.usage)
    timeable = result.reference_device not in (None, "cpu") and result.status not in _RIGHT
    return TrialOutcome(
        outcome="passed" if passed else "failed",
        detail=_detail(result),
        amounts=amounts | spent | (more or {}),
        route=route,
        speedup=result.timing.speedup if result.timing else 0.0 if timeable else None,
        device=result.reference_device,
        run_id=result.run_id,
    )


def _detail(result: Result) -> str:
    failure = result.failure
    return f"{result.status}, {failure.kind}: {failure.message}" if failure else result.status
