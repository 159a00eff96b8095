"""The way back from a failed step: through the guard, then the debugger."""

from max_evol.agents.fingerprints import code_fingerprint
from max_evol.agents.planner import has_fallback
from max_evol.agents.records import Attempt
from max_evol.graph import modules
from max_evol.graph.context import Context
from max_evol.graph.contracts import Guarded, Repaired, ToCheck, ToGuard
from max_evol.graph.guard import intervene


def guard(given: ToGuard, context: Context) -> Guarded:
    module, target = given.module, given.module.target
    modules.record(context, module, verdict="failed", failure=given.failure)
    fingerprint = code_fingerprint(module.path.read_bytes().decode(errors="replace"))
    attempt = Attempt(module=module, fingerprint=fingerprint, failure=given.failure)
    attempts = (*given.attempts_on(target), attempt)
    loop = intervene(attempts, [each for each in given.doom_loops if each.target == target])
    if loop is None:
        summary = f"no loop at attempt {len(attempts)}"
        return Guarded(summary=summary, attempts=(attempt,), doom_loops=(), next="debug")
    spare = loop.action == "deliver" and has_fallback(context.request.target, target)
    loop = loop.model_copy(update={"target": target, "action": "plan" if spare else loop.action})
    return Guarded(summary=loop.detail, attempts=(attempt,), doom_loops=(loop,), next=loop.action)


def debug(given: ToCheck, context: Context) -> Repaired:
    broken = given.module
    briefing = context.briefing(given.gap, given.attempts_on(broken.target))
    draft = context.team.debugger.repair(briefing)
    if draft is None:
        return Repaired(summary="no repair is left to try", module=broken, next="translate")
    module = modules.add(context, draft, broken.target, parent=broken)
    return Repaired(summary=f"trying {draft.mutation}", module=module, next="syntax")
