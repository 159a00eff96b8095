"""Evolution with a surrogate: mutates the fastest genomes, and tries the most promising child."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from max_evol.compiler.schedule import Knob
from max_evol.tools.search import genomes, mutations
from max_evol.tools.search.evidence import Evidence, evidence_in
from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.history import SearchHistory
from max_evol.tools.search.strategy import Proposal, SearchStrategy
from max_evol.tools.search.surrogate import most_promising

_INITIAL_POPULATION = 10  # until this many are timed, half of the candidates are drawn at random
_CHILDREN = 32  # bred for each one that is tried
_ATTEMPTS = 4
_SELECTION_PRESSURE = 1.3  # a parent's chance falls with this power of its rank


@dataclass(frozen=True)
class Offspring:
    """A new genome, and where it came from."""

    genome: Genome
    mutation: str  # its class, or "random"
    parent: Genome | None = None


class Evolution(SearchStrategy):
    """The default `SearchStrategy`."""

    def __init__(self, seed: int = 0) -> None:
        self._rng = random.Random(seed)

    def propose(self, history: SearchHistory) -> Proposal | None:
        evidence = evidence_in(history)
        young = len(history.contenders()) < _INITIAL_POPULATION and self._rng.random() < 0.5
        child = self._draw(_with_enough_warps(history.knobs), evidence) if young else None
        if not (child := child or self.breed(evidence)):
            return None
        rows = (*history.contenders(), *history.rows)
        parent = next((row.key for row in rows if history.genome(row) == child.parent), None)
        return Proposal(child.genome, child.mutation, parent)

    def breed(self, evidence: Evidence) -> Offspring | None:
        """Return a genome that has not been seen, or None when none is left."""
        # A child may breed while it waits to be checked, or a short search would have few
        # generations. That gives it no rank.
        parents, classes = evidence.fastest_first(), mutations.classes(evidence.knobs)
        weights = [rank**-_SELECTION_PRESSURE for rank in range(1, len(parents) + 1)]
        for _ in range(_ATTEMPTS if parents and classes else 0):
            children: dict[Genome, Offspring] = {}
            for parent in self._rng.choices(parents, weights, k=_CHILDREN):
                name = self._rng.choice(classes)
                child = mutations.mutate(evidence.knobs, parent, name, self._rng)
                if child not in evidence.seen:
                    children[child] = Offspring(child, name, parent)
            if children:
                return children[most_promising(list(children), evidence)]
        return self._draw(evidence.knobs, evidence)

    def _draw(self, knobs: Sequence[Knob], evidence: Evidence) -> Offspring | None:
        genome = genomes.draw(knobs, evidence.seen, self._rng)
        return None if genome is None else Offspring(genome, "random")


def _with_enough_warps(knobs: Sequence[Knob]) -> list[Knob]:
    """Drop the choices of fewer warps than the default.

    A large tile on few warps spills, and can hold a worker for much of a short search.
    """
    return [
        replace(knob, choices=knob.choices[genomes.choice_index(knob, knob.default) :])
        if knob.kind == "warps"
        else knob
        for knob in knobs
    ]
