"""What a search has learnt of its genomes, which is all that evolution breeds from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from max_evol.compiler.schedule import Knob
from max_evol.failure import Failure
from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.history import SearchHistory

_UNBUILT = ("on_chip_memory", "illegal_tile", "unsupported", "compile")


@dataclass
class Evidence:
    """Each genome is in one of the last four, oldest first, or in none if it teaches nothing."""

    knobs: Sequence[Knob]
    seen: set[Genome] = field(default_factory=set)  # all that must not be proposed again
    ms: dict[Genome, float] = field(default_factory=dict)  # infinite if it crashed or was wrong
    # The best schedule is often next to one that cannot be built, so these do not count as slow.
    unbuilt: list[Genome] = field(default_factory=list)
    pending: list[Genome] = field(default_factory=list)  # on the device now
    twins: dict[Genome, Genome] = field(default_factory=dict)  # whose module each one repeats

    def fastest_first(self) -> list[Genome]:
        timed = (genome for genome, ms in self.ms.items() if ms < math.inf)
        return sorted(timed, key=self.ms.__getitem__)

    def add_failure(self, genome: Genome, failure: Failure) -> None:
        if failure.kind in _UNBUILT:
            self.unbuilt.append(genome)
        else:
            self.ms[genome] = math.inf


def evidence_in(history: SearchHistory) -> Evidence:
    """Gather what a search's history shows."""
    evidence, recorded = Evidence(history.knobs, history.seen), set()
    timed = {row.key: row.latency_ms for row in history.contenders()}
    # The knobs describe the first module, and not a rewrite that release 0.1.0 has stored.
    for row in history.rows:
        if not (row.key == history.start.key or (row.schedule and history.is_in_space(row))):
            continue
        recorded.add(genome := history.genome(row))
        if row.verdict == "pruned":
            evidence.unbuilt.append(genome)
        elif row.verdict == "duplicate":
            if original := history.modules.get(row.sha256):
                evidence.twins[genome] = original
        elif ms := timed.get(row.key):
            evidence.ms[genome] = ms
        elif row.failure:
            evidence.add_failure(genome, row.failure)
    evidence.pending = sorted(history.seen - recorded)
    return evidence
