"""The translator writes a first candidate from the plan."""

from typing import Protocol

from max_evol.agents.fingerprints import code_fingerprint
from max_evol.agents.records import Briefing, Draft, Plan
from max_evol.compiler import build
from max_evol.failure import FailureError


class Translator(Protocol):
    """The agent that writes a first module."""

    def translate(self, briefing: Briefing, plan: Plan) -> Draft | None:
        """Return a draft, or None if it has no new one. Raise FailureError to refuse."""


class RuleTranslator:
    """Compiles the first of the plan's schedules that gives a module not yet tried."""

    def translate(self, briefing: Briefing, plan: Plan) -> Draft | None:
        tried = {attempt.fingerprint for attempt in briefing.attempts}
        refusals = []
        for schedule in plan.starting_points:
            try:
                code = build.emit(briefing.program, schedule, plan.target)
            except FailureError as refusal:
                refusals.append(refusal)
                continue
            if not tried or code_fingerprint(code) not in tried:
                mutation = "fresh translation" if tried else "translation"
                return Draft(code=code, schedule=schedule, mutation=mutation)
        if refusals and not tried:
            raise refusals[0]
        return None
