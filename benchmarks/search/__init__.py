"""Replays evolution and random search over tables of timed schedules. It needs no GPU."""

import argparse
import math
import statistics
from pathlib import Path

from benchmarks import command, tables
from benchmarks.search import replay, table
from benchmarks.search.table import ScheduleTable
from max_evol.tools.search.evolution import Evolution
from max_evol.tools.search.random_search import RandomSearch

_HEADINGS = ("Kernel", "Modules", "Within 2%", "Workers", "Random search", "Evolution", "Ratio")


def main() -> int:
    options = _options()
    seeds, lines, figures = range(options.seeds), [], []
    for each in options.tables or map(_table, sorted(table.TABLES.glob("*.json"))):
        near = sum(ms <= replay.NEAR_THE_BEST * each.best_ms for ms in each.ms if ms)
        # It learns nothing from results, so the number of workers makes no difference to it.
        random = [replay.candidates_needed(each, RandomSearch(n), n, 1) for n in seeds]
        for workers in options.workers:
            evolved = [replay.candidates_needed(each, Evolution(n), n, workers) for n in seeds]
            ratio = f"{sum(evolved) / sum(random):.2f}" if any(random) else ""
            counts = _mean(random), _mean(evolved)
            lines.append([each.kernel, len(each.ms), near, workers, *counts, ratio])
            figures.append(
                {"kernel": each.kernel, "workers": workers, "random": random, "evolution": evolved}
            )
    print(tables.markdown(_HEADINGS, lines))
    tables.save(options.json, {"candidates": figures})
    return 0


def _mean(counts: list[int]) -> str:
    error = statistics.pstdev(counts) / math.sqrt(len(counts))
    return f"{statistics.mean(counts):.1f} ± {error:.1f}"


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.search", description=__doc__)
    add = parser.add_argument
    add("tables", nargs="*", type=_table, help="default: all in benchmarks/search/tables")
    add("--seeds", type=command.positive, default=200, help="replays of each search")
    add("--workers", type=command.positive, nargs="+", default=[1, 12], help="candidates in flight")
    add("--json", type=Path, help="where to write every replay's count")
    return parser.parse_args()


def _table(path: str | Path) -> ScheduleTable:
    try:
        return table.load(Path(path))
    except (OSError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{path} cannot be read as a table: {error}") from None
