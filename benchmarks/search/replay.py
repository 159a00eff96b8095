"""Replays a search over a table, with the product's own strategy, history and pruning."""

import math
import random
from collections import deque
from dataclasses import replace

from benchmarks.search.table import ScheduleTable
from max_evol.compiler.ir.static import Number
from max_evol.compiler.schedule import Schedule
from max_evol.failure import Failure, FailureError
from max_evol.tools.bench.records import Measurement, Timing
from max_evol.tools.search import genomes, pruning
from max_evol.tools.search.db import KernelDB
from max_evol.tools.search.history import SearchHistory
from max_evol.tools.search.records import Candidate, RunRecord, sha256
from max_evol.tools.search.strategy import SearchStrategy

NEAR_THE_BEST = 1.02

_NO_LIMIT = 1 << 60  # of shared memory: what does not fit has no module in the table


class TableSpace:
    """The `Space` of a table. It has no seeds, and a module's text is its number."""

    def __init__(self, table: ScheduleTable) -> None:
        self._table, self.knobs = table, table.knobs

    def seeds(self) -> list[dict[str, Number]]:
        return []

    def write(self, schedule: Schedule) -> str:
        if (module := self._table.modules[self._index(schedule)]) is None:
            raise FailureError(Failure("evolve", "on_chip_memory", "the table has no such module"))
        return str(module)

    def tile_volume(self, schedule: Schedule) -> int:
        return self._table.tile_volumes[self._index(schedule)]

    def min_smem_bytes(self, schedule: Schedule) -> int:
        return 0

    def _index(self, schedule: Schedule) -> int:
        return self._table.grid[genomes.from_values(self.knobs, schedule.values)]


def candidates_needed(
    table: ScheduleTable, strategy: SearchStrategy, seed: int, workers: int
) -> int:
    """Count the candidates that reach the device, up to the first within 2% of the table's best.

    The first port is drawn by `seed` from the slower schedules. Results come back in order, and
    only when `workers` candidates are in flight.
    """
    goal = NEAR_THE_BEST * table.best_ms
    slower = [genome for genome in table.grid if goal < table.ms_of(genome) < math.inf]
    if not slower:
        return 0
    first = random.Random(f"first port {seed}").choice(slower)
    space, schedule = TableSpace(table), Schedule(genomes.to_values(table.knobs, first))
    with KernelDB(":memory:") as db:
        db.save_run(RunRecord("replay", table.kernel))
        code = space.write(schedule)
        start = _result(table, Candidate("replay", sha256(code), schedule, "default"), code)
        history = SearchHistory(db, start, space.knobs, None)
        history.record(pruning.with_archive_cell(start, space, history))
        in_flight, sent = deque[Candidate](), 0
        while proposal := strategy.propose(history):
            candidate, module = pruning.build_or_prune(proposal, space, history, _NO_LIMIT)
            if module is None:
                history.record(candidate)
                continue
            sent += 1
            if table.ms_of(proposal.content) <= goal:
                return sent
            in_flight.append(_result(table, candidate, module))
            if len(in_flight) == workers:
                history.record(in_flight.popleft())
    raise RuntimeError("the strategy gave up before it had tried every schedule")


def _result(table: ScheduleTable, candidate: Candidate, code: str) -> Candidate:
    if (ms := table.ms[int(code)]) is None:
        failure = Failure("benchmark", "compile", "it failed when the table was timed")
        return replace(candidate, verdict="failed", failure=failure)
    timing = Timing(ms, 0.0, 1)
    measurement = Measurement(candidate.sha256, table.device, timing, timing, 1.0)
    return replace(candidate, verdict="ranked", measurement=measurement)
