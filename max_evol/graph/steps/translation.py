"""Steps 3 and 4: decide on a target and write a first module, or take the user's own."""

import ast
from dataclasses import replace

from max_evol.agents.records import Draft, furthest
from max_evol.compiler.schedule import TargetName
from max_evol.compiler.targets import AUTO, back_ends, pallas_default, targets
from max_evol.failure import FailureError
from max_evol.graph import modules, variants
from max_evol.graph.context import RunContext
from max_evol.graph.contracts import Drafted, Planned, ToPlan, ToStart, ToTranslate
from max_evol.graph.toolbox import agents_for


def plan(given: ToPlan, context: RunContext) -> Planned:
    """Rule out the target that has just failed, if any, and ask the planner for a plan."""
    ruled_out, asked = dict(given.ruled_out), given.asked or context.request.target
    again = given.plan if not given.failure and given.next in ("replan", "change_model") else None
    if given.plan and not again:
        target = given.plan.target
        ruled_out[target] = given.failure or furthest(given.attempts_on(target)).failure
    briefing = context.briefing(given, None)
    made = agents_for(context).planner.plan(briefing, again.target if again else asked, ruled_out)
    if again:
        made = made.model_copy(update={"notes": tuple(dict.fromkeys(again.notes + made.notes))})
    context.update_run("running", target=made.target)
    summary = " ".join(made.notes) or ": ".join(filter(None, (made.target, made.approach)))
    attended = context.user is not None
    return Planned(summary=summary, plan=made, ruled_out=ruled_out, attended=attended)


def translate(given: ToTranslate, context: RunContext) -> Drafted:
    """Write a first module, or a fresh one, from the plan."""
    attempts = given.attempts_on(given.plan.target)
    if not given.attempts:
        context.prepare_timing(given.plan.target)
    draft = _draft(given, context)
    if draft is None:
        raise FailureError(furthest(attempts).failure)
    module = modules.add(context, draft, given.plan.target)
    by = f", by {draft.author}" if draft.author else ""
    return Drafted(summary=f"{len(draft.code.splitlines())} lines{by}", module=module)


def _draft(given: ToTranslate, context: RunContext) -> Draft | None:
    plan, experiment = given.plan, context.request.experiment
    if given.attempts and "restart" in experiment.without:
        return None
    if experiment.draft and not given.attempts:
        return Draft(code=experiment.draft, schedule=None, mutation="given")
    if "compiler" in experiment.without and not plan.by_compiler:
        plan = plan.model_copy(update={"schedules": ()})
    if experiment.values:
        changed = [replace(s, values=s.values | experiment.values) for s in plan.schedules[:1]]
        plan = plan.model_copy(update={"schedules": tuple(changed), "for_speed": {}})
    return agents_for(context).translator.translate(context.briefing(given, plan.target), plan)


def adopt(given: ToStart, context: RunContext) -> Drafted:
    """Take the user's own module as the run's candidate."""
    code, asked = context.folder.given.read_bytes(), context.request.target
    target = written_for(code) if asked == AUTO else asked
    variants.hold_to_claims(context, code, target)
    module = modules.write(context, code, target=target, schedule=None, mutation="given")
    context.update_run("running", target=target)
    modules.add_row(context, module)
    how = ", going by its imports" if asked == AUTO else ""
    return Drafted(summary=f"for {target}{how}", module=module)


def written_for(code: bytes) -> TargetName:
    """Infer a module's target from the Pallas back end that it imports.

    A module that imports no back end gets the one that a bare `pallas_call` picks on a GPU.
    """
    try:
        nodes = list(ast.walk(ast.parse(code)))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        nodes = []  # the syntax step says what is wrong
    imported = [
        f"{getattr(node, 'module', '')}.{alias.name}."
        for node in nodes
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    ]
    default = pallas_default("cuda")
    used = {
        t.name for t in back_ends() if any(f".pallas.{t.pallas_module}." in p for p in imported)
    }
    for target in sorted(targets().values(), key=lambda each: (not each.mix, each is default)):
        if used.issuperset(target.parts):
            return target.name
    return default.name
