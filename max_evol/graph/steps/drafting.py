"""Steps 3 and 4: decide on a target and write a first module, or take the user's own."""

import ast

from max_evol.agents.records import furthest
from max_evol.graph import modules
from max_evol.graph.context import Context
from max_evol.graph.contracts import Drafted, Planned, Start, ToPlan, ToTranslate
from max_evol.tools.compiler.schedule import Target
from max_evol.tools.failure import FailureError

_BACK_ENDS: dict[str, Target] = {"mosaic_gpu": "gpu", "tpu": "tpu", "triton": "gpu-triton"}


def plan(given: ToPlan, context: Context) -> Planned:
    ruled_out = dict(given.ruled_out)
    if given.plan:
        target = given.plan.target
        ruled_out[target] = given.failure or furthest(given.attempts_on(target)).failure
    briefing = context.briefing(given.gap, given.attempts)
    made = context.team.planner.plan(briefing, context.request.target, ruled_out)
    context.mark("running", target=made.target)
    return Planned(summary=" ".join(made.notes) or made.target, plan=made, ruled_out=ruled_out)


def translate(given: ToTranslate, context: Context) -> Drafted:
    attempts = given.attempts_on(given.plan.target)
    draft = context.team.translator.translate(context.briefing(given.gap, attempts), given.plan)
    if draft is None:
        raise FailureError(furthest(attempts).failure)
    module = modules.add(context, draft, given.plan.target)
    return Drafted(summary=f"{len(draft.code.splitlines())} lines", module=module)


def adopt(given: Start, context: Context) -> Drafted:
    code, asked = context.folder.given.read_bytes(), context.request.target
    target = written_for(code) if asked == "auto" else asked
    module = modules.write(context, code, target=target, schedule=None, mutation="given")
    context.mark("running", target=target)
    modules.record(context, module)
    how = ", going by its imports" if asked == "auto" else ""
    return Drafted(summary=f"for {target}{how}", module=module)


def written_for(code: bytes) -> Target:
    """A module that imports no back end gets the one that a bare `pallas_call` picks on a GPU."""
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
    for name, target in _BACK_ENDS.items():
        if any(f".pallas.{name}." in path for path in imported):
            return target
    return "gpu-triton"
