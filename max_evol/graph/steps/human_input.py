"""The steps that wait for a person: the review of a plan, and the guard's last resort."""

import functools

from max_evol.agents.llm.redaction import redact
from max_evol.agents.planner import with_values
from max_evol.agents.records import Plan
from max_evol.compiler import build
from max_evol.compiler.schedule import Knob
from max_evol.failure import FailureError
from max_evol.graph import interrupts
from max_evol.graph.context import RunContext
from max_evol.graph.contracts import Advised, Reviewed, ToCheck, ToReview
from max_evol.graph.toolbox import agents_for
from max_evol.graph.user import Review, Revision, Stuck
from max_evol.settings import load_settings

_UNHEEDED = (
    "the advice changes nothing in this plan, because the compiler writes the port from the source"
    " and the knobs alone. It is kept for any repair. To change the code, edit the finished port"
)


def review(given: ToReview, context: RunContext) -> Reviewed:
    """Show the plan to the user, and apply their revision if they have one."""
    plan = given.plan
    # A run that began in a chat may be resumed from the command line.
    question = Review(plan, _knobs(plan, context), given.problem)
    revision = interrupts.ask(question) if context.user else None
    unchanged = functools.partial(Reviewed, plan=plan, asked=given.asked, advice=given.advice)
    if revision is None:
        return unchanged(summary="approved", next="translate")
    try:
        return _revised(given, revision, context)
    except (ValueError, FailureError) as error:
        if isinstance(error, FailureError) and error.failure.kind == "unavailable":
            raise
        return unchanged(summary=str(error), problem=str(error))


def ask(given: ToCheck, context: RunContext) -> Advised:
    """Ask the user for advice on repairs that are getting nowhere."""
    attempts = given.attempts_on(given.module.target)
    stuck = Stuck(attempts[-1].failure, attempts, given.doom_loops[-1].detail)
    advice = interrupts.ask(stuck) if context.user else None
    if advice is None:
        return Advised(summary="no advice: stopping", advice=given.advice, next="deliver")
    return Advised(
        summary="trying again", advice=_joined(given.advice, advice, context), next="advised"
    )


def _revised(given: ToReview, revision: Revision, context: RunContext) -> Reviewed:
    plan, asked = given.plan, given.asked
    advice = _joined(given.advice, revision.advice, context)
    if revision.target:
        asked = load_settings(target=revision.target).target
    if revision.target not in (None, plan.target) or (revision.advice and plan.author):
        briefing = context.briefing(given.model_copy(update={"advice": advice}), None)
        plan = agents_for(context).planner.plan(briefing, asked or plan.target, {})
        context.update_run("running", target=plan.target)
    plan = with_values(plan, revision.values, _knobs(plan, context))
    same = (plan.target, plan.starting_points) == (given.plan.target, given.plan.starting_points)
    problem = _UNHEEDED if revision.advice and plan.by_compiler and same else ""
    return Reviewed(summary="revised", plan=plan, asked=asked, advice=advice, problem=problem)


def _knobs(plan: Plan, context: RunContext) -> tuple[Knob, ...]:
    return tuple(build.knobs(context.program, plan.target)) if plan.schedules else ()


def _joined(earlier: str, advice: str, context: RunContext) -> str:
    return redact(f"{earlier}\n{advice}".strip(), context.settings)
