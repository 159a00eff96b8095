"""The policies that one run works with."""

from dataclasses import dataclass, field

from max_evol.agents.debugger import Debugger, RuleDebugger
from max_evol.agents.optimizer import Optimizer, RuleOptimizer
from max_evol.agents.planner import Planner, RulePlanner
from max_evol.agents.translator import RuleTranslator, Translator


@dataclass(frozen=True)
class Team:
    planner: Planner = field(default_factory=RulePlanner)
    translator: Translator = field(default_factory=RuleTranslator)
    debugger: Debugger = field(default_factory=RuleDebugger)
    optimizer: Optimizer = field(default_factory=RuleOptimizer)
