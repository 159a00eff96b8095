"""Guesses which of several children most deserves the device, with a Gaussian process.

A guess only orders the queue. It is never recorded or reported.
"""

from collections.abc import Sequence

import numpy as np

from max_evol.tools.search import genes
from max_evol.tools.search.archive import latency
from max_evol.tools.search.genes import Genome
from max_evol.tools.search.ledger import Ledger

_FASTEST, _LATEST = 80, 120  # the results that it learns from, which bounds its cost
_LIKENESS = 0.2  # how fast two genomes stop resembling each other, for each step between them
_NOISE = 0.05
_CURIOSITY = 1.0
# Scores tell a gap of a few per cent from none, and a slow candidate hardly from a failed one.
_NEAR, _HOPELESS = 0.05, 1.5


class Forecast:
    def __init__(self, ledger: Ledger) -> None:
        self._knobs = ledger.knobs
        self._ordered = np.array([knob.kind != "option" for knob in self._knobs], dtype=bool)
        timed = ledger.contenders()
        # The best schedule is often next to one that overflows, so those must not repel.
        failed = [
            row
            for row in ledger.rows
            if row.verdict == "failed" and row.failure and row.failure.kind != "on_chip_memory"
        ]
        rest = sorted(timed[_FASTEST:] + failed, key=lambda row: row.created)
        rows = timed[:_FASTEST] + rest[-_LATEST:]
        best = latency(timed[0])
        gaps = [_HOPELESS if row.failure else latency(row) / best - 1 for row in rows]
        scores = -np.log(_NEAR + np.minimum(gaps, _HOPELESS))
        self._points = self._encode([ledger.genome(row) for row in rows])
        self._inverse = np.linalg.inv(self._likeness(self._points) + _NOISE * np.eye(len(rows)))
        self._weights = self._inverse @ ((scores - scores.mean()) / (scores.std() or 1.0))

    def most_promising(self, genomes: Sequence[Genome]) -> int:
        likeness = self._likeness(self._encode(genomes))
        variance = 1 - ((likeness @ self._inverse) * likeness).sum(axis=1)
        return int(np.argmax(likeness @ self._weights + _CURIOSITY * np.sqrt(variance.clip(0))))

    def _encode(self, genomes: Sequence[Genome]) -> np.ndarray:
        places = [list(map(genes.place, self._knobs, genome)) for genome in genomes]
        return np.array(places, dtype=np.int16)

    def _likeness(self, points: np.ndarray) -> np.ndarray:
        steps = np.abs(points[:, None] - self._points[None])
        return np.exp(-_LIKENESS * np.where(self._ordered, steps, steps > 0).sum(axis=2))
