"""One run's candidates and spent time, written through to kernel_db and read back on resuming."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from max_evol.compiler.schedule import Knob
from max_evol.tools.search import archive, genomes
from max_evol.tools.search.db import KernelDB
from max_evol.tools.search.genomes import Genome
from max_evol.tools.search.records import RANKED, Candidate

# It is given the new result, and the best so far.
type SearchProgress = Callable[[Candidate, Candidate], object]


class SearchHistory:
    """The candidates of one search on one device."""

    def __init__(
        self,
        db: KernelDB,
        start: Candidate,
        knobs: Sequence[Knob],
        progress: SearchProgress | None,
        island: int = 0,
    ) -> None:
        self.knobs = knobs
        self.island = island
        self._db = db
        self._progress = progress
        self._start_key = start.key
        self._rows = {row.key: row for row in db.candidates(start.run_id, island=island)}
        self._rows.setdefault(start.key, start)
        self._spent = sum(row.seconds for row in self._rows.values())
        self._mark = time.monotonic()
        self._contenders: list[Candidate] | None = None
        self._lineage = self._ancestors(start)
        # Both also hold what is on the device now.
        self.seen = {self.genome(row) for row in self._rows.values() if self.is_in_space(row)}
        originals = (row for row in self._rows.values() if row.verdict != "duplicate")
        self.modules = {row.sha256: self.genome(row) for row in originals}

    def __getitem__(self, key: str) -> Candidate:
        return self._rows[key]

    def __contains__(self, key: str) -> bool:
        return key in self._rows

    @property
    def start(self) -> Candidate:
        return self._rows[self._start_key]

    @property
    def rows(self) -> list[Candidate]:
        """The candidates, in the order of their first results."""
        return list(self._rows.values())

    @property
    def seconds(self) -> float:
        return self._spent + time.monotonic() - self._mark

    def genome(self, candidate: Candidate) -> Genome:
        return genomes.from_values(
            self.knobs, candidate.schedule.values if candidate.schedule else {}
        )

    def is_in_space(self, row: Candidate) -> bool:
        """Whether a row's genome belongs to this search.

        A draft that was given up before the first port does not: it may be for another target.
        """
        return row.device == self.start.device or row.key in self._lineage

    def code(self, candidate: Candidate) -> str:
        code = self._db.code(candidate)
        assert code is not None, "a candidate that ran was recorded with its module"
        return code

    def record(self, candidate: Candidate, code: str | None = None) -> None:
        """Store a result, and charge it the time since the last, so that rows sum to the whole."""
        now, earlier = time.monotonic(), self._rows.get(candidate.key)
        elapsed = now - self._mark
        candidate = replace(candidate, seconds=elapsed + (earlier.seconds if earlier else 0.0))
        self._db.record(candidate, code, self.island)
        self._contenders = None
        self._rows[candidate.key] = candidate
        self._spent, self._mark = self._spent + elapsed, now
        if self._progress:
            self._progress(candidate, self.fastest(*RANKED))

    def fastest(self, *verdicts: str) -> Candidate:
        found = (row for row in self._rows.values() if row.verdict in verdicts)
        return min(found, key=archive.latency, default=self.start)

    def contenders(self) -> list[Candidate]:
        """Return all that have a time and may be right, the fastest first."""
        if self._contenders is None:
            ranked = [row for row in self._rows.values() if row.verdict in RANKED]
            unchecked = [row for row in self._rows.values() if row.verdict == "timed"]
            self._contenders = sorted(
                ranked + self._hopeful(unchecked, ranked), key=archive.latency
            )
        return self._contenders

    def _ancestors(self, candidate: Candidate) -> set[str]:
        keys, key = set[str](), candidate.parent
        while key in self._rows and key not in keys:  # a model's repair may be its own parent
            keys.add(key)
            key = self._rows[key].parent
        return keys

    def _hopeful(self, unchecked: list[Candidate], right: list[Candidate]) -> list[Candidate]:
        """Leaves out those that are more like a wrong candidate than like any right one.

        A fault can be fast, and its family would otherwise take over the search.
        """
        wrong = [row for row in self._rows.values() if row.verdict == "failed" and row.measurement]
        if not (wrong and right and unchecked and self.knobs):
            return unchecked
        ours = np.array([self.genome(row) for row in unchecked], dtype=float)

        def distance(others: list[Candidate]) -> np.ndarray:
            theirs = np.array([self.genome(row) for row in others], dtype=float)
            return (ours[:, None] != theirs[None]).sum(axis=2).min(axis=1)

        keep = distance(right) <= distance(wrong)
        return [row for row, kept in zip(unchecked, keep, strict=True) if kept]
