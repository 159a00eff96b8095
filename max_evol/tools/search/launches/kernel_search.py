"""The search of one kernel, among several that are timed in the same rounds."""

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence

from max_evol.compiler.ir.static import Number
from max_evol.failure import Failure, FailureError
from max_evol.tools.search import genomes
from max_evol.tools.search.evidence import Evidence
from max_evol.tools.search.evolution import Evolution
from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.launches.space import KernelSpace

_GAIN = 1.02  # a smaller one may be noise
_TRIES = 16  # for one round: the other kernels are waiting


class KernelSearch:
    """Proposes a kernel's candidates, and keeps their times.

    A seed is a tiling and a style, which is all else. There are too many to try each, so the
    styles, the tilings and evolution take turns, each changing the best so far.
    """

    def __init__(
        self,
        space: KernelSpace,
        recalled: Sequence[Mapping[str, Number]],
        seeds: Sequence[Mapping[str, Number]],
        random_seed: int,
    ) -> None:
        self.space = space
        self.own_ms: dict[Genome, float] = {}
        self.side_ms: dict[Genome, float] = {}  # what a genome adds outside the kernel
        self.retries: deque[Genome] = deque()  # their round failed by another kernel's fault
        self.tried = Counter[str]()  # by verdict
        self.problems: set[str] = set()  # faults of the compiler, which the user should hear of
        self.exhausted = False
        self._evidence = Evidence(space.knobs)
        self._failed: list[Genome] = []
        self._by_digest: dict[str, Genome] = {}
        self._evolution = Evolution(random_seed)
        self._recalled = deque(genomes.from_allowed_values(space.knobs, each) for each in recalled)
        starts = [genomes.from_allowed_values(space.knobs, seed) for seed in seeds]
        self._tilings = list(dict.fromkeys(self._joined(each, space.start) for each in starts))
        styles = dict.fromkeys(self._joined(space.start, each) for each in starts)
        # The start was chosen for this kernel, and there may be time for only a few rounds.
        self._styles = deque(sorted(styles, key=self._structural_changes))
        self._new_tilings = deque(self._tilings)
        self._turns = itertools.cycle((self._styled, self._tiled, self._styled, self._bred))
        self._admit(space.start)

    @property
    def best(self) -> Genome:
        """The fastest genome, if it is clearly faster than the start, and otherwise the start."""
        start, leader = self.space.start, min(self.own_ms, key=self.ms, default=self.space.start)
        return leader if self.ms(leader) * _GAIN < self.ms(start) else start

    def ms(self, genome: Genome) -> float:
        return self.own_ms.get(genome, math.inf) + self.side_ms.get(genome, 0.0)

    def propose(self) -> Genome | None:
        """Return a genome that can be built, and whose code is new. None: not for this round."""
        if self.retries:
            return self.retries.popleft()
        turn = next(self._turns)
        sources = (self._remembered, turn, self._styled, self._tiled, self._bred)
        fresh = (each for source in sources for each in source() if each not in self._evidence.seen)
        return next(filter(self._admit, itertools.islice(fresh, _TRIES)), None)

    def timed(self, genome: Genome, ms: float) -> None:
        """Keep a genome's least time, since another process can only add to one."""
        self.tried["timed"] += genome != self.space.start and genome not in self.own_ms
        self.own_ms[genome] = min(ms, self.own_ms.get(genome, math.inf))

    def failed(self, genome: Genome, failure: Failure) -> None:
        self.tried["failed"] += 1
        self._failed.append(genome)
        self._evidence.add_failure(genome, failure)

    def _admit(self, genome: Genome) -> bool:
        self._evidence.seen.add(genome)
        try:
            original = self._by_digest.setdefault(self.space.digest(genome), genome)
        except FailureError as error:
            if error.failure.kind == "exception":
                self.problems.add(f"{self.space.name}: {error.failure.message}")
            self.tried["pruned"] += 1
            self._evidence.unbuilt.append(genome)
            return False
        if original != genome:
            self.tried["duplicate"] += 1
            self._evidence.twins[genome] = original
        return original == genome

    def _remembered(self) -> Iterator[Genome]:
        while self._recalled:
            yield self._recalled.popleft()

    def _styled(self) -> Iterator[Genome]:
        """Yield the next style at the best tiling, and then at others if it cannot be built."""
        while self._styles:
            style = self._styles.popleft()
            for tiling in (self.best, *self._tilings[:2]):
                yield (genome := self._joined(tiling, style))
                if genome not in self._evidence.unbuilt:
                    break

    def _tiled(self) -> Iterator[Genome]:
        while self._new_tilings:
            yield self._joined(self._new_tilings.popleft(), self.best)

    def _bred(self) -> Iterator[Genome]:
        evidence = self._evidence
        times = {genome: self.ms(genome) for genome in self.own_ms}
        evidence.ms[self.space.start] = max(times.values(), default=1.0)  # until it has a time
        evidence.ms |= times
        settled = {*evidence.ms, *self._failed}
        evidence.pending = [each for each in self._by_digest.values() if each not in settled]
        while child := self._evolution.breed(evidence):
            yield child.genome
        self.exhausted = True

    def _structural_changes(self, genome: Genome) -> int:
        parts = zip(self.space.knobs, genome, self.space.start, strict=True)
        return sum(knob.structural and new != old for knob, new, old in parts)

    def _joined(self, tiling: Genome, style: Genome) -> Genome:
        parts = zip(self.space.knobs, tiling, style, strict=True)
        return tuple(tile if knob.kind == "tile" else other for knob, tile, other in parts)
