"""The archive: the fittest candidate for each tile volume and structure.

It spreads the checks over unlike candidates, and the report draws it.
It is a view of a run's rows in kernel_db, so it has no state of its own to lose.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from max_evol.compiler.schedule import Knob
from max_evol.tools.bench.alternation import tied
from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.records import RANKED, Candidate


def cell(knobs: Sequence[Knob], genome: Genome, tile_volume: int | None) -> str:
    """Name a genome's cell. Volumes share a cell up to the next power of two."""
    pairs = list(zip(knobs, genome, strict=True))
    if tile_volume is None:  # a user's port: the product of its tile sizes stands in
        size = math.prod(int(value) for knob, value in pairs if knob.kind == "tile")
        volume = f"tiles<={_ceiling(size)}"
    else:
        volume = f"<={_ceiling(math.ceil(tile_volume / 1024))}KiB"
    return " ".join([volume, *(f"{knob.name}={value}" for knob, value in pairs if knob.structural)])


def elites(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Return the archive, the fastest first. It has only candidates checked on the device."""
    return best_by_cell(candidate for candidate in candidates if candidate.verdict in RANKED)


def best_by_cell(timed: Iterable[Candidate]) -> list[Candidate]:
    """Return the fittest candidate of each cell, the fastest first."""
    cells = defaultdict(list)
    for candidate in timed:
        cells[candidate.cell].append(candidate)
    return sorted(map(fittest, cells.values()), key=latency)


def fittest(timed: Sequence[Candidate]) -> Candidate:
    """Return the fastest, or of those within its noise the one with the smallest tiles."""
    fastest = min(timed, key=latency)
    level = [candidate for candidate in timed if is_tie(candidate, fastest)]
    return min(level, key=lambda candidate: (candidate.tile_volume or math.inf, latency(candidate)))


def is_tie(first: Candidate, second: Candidate) -> bool:
    assert first.measurement and second.measurement
    return tied(first.measurement.port, second.measurement.port)


def latency(candidate: Candidate) -> float:
    return candidate.latency_ms or math.inf


def _ceiling(count: int) -> int:
    return 1 << max(count - 1, 0).bit_length()
