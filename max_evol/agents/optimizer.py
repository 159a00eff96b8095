"""The optimizer decides which candidates the search tries next."""

from typing import Protocol

from max_evol.agents.records import Briefing
from max_evol.tools.search.space import Space
from max_evol.tools.search.strategy import Evolution, Strategy


class Optimizer(Protocol):
    def strategy(self, briefing: Briefing, space: Space, seed: int) -> Strategy:
        """What proposes candidates, and learns from the results that the tools measure."""


class RuleOptimizer:
    def strategy(self, briefing: Briefing, space: Space, seed: int) -> Strategy:
        return Evolution(space, seed)
