"""The optimizer decides which candidates the search tries next."""

from typing import Protocol

from max_evol.agents.records import Briefing
from max_evol.tools.search.evolution import Evolution
from max_evol.tools.search.strategy import Strategy


class Optimizer(Protocol):
    def strategy(self, briefing: Briefing, seed: int) -> Strategy:
        """What proposes candidates, and learns from the results that the tools measure."""


class RuleOptimizer:
    def strategy(self, briefing: Briefing, seed: int) -> Strategy:
        return Evolution(seed)
