"""The tables of timed schedules, and the replay of searches over them."""

import json
import math
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks import search as command
from benchmarks.search import replay, table, timing
from benchmarks.search.table import ScheduleTable
from max_evol.compiler.schedule import Knob
from max_evol.failure import Failure, FailureError
from max_evol.tools.search.evolution import Evolution
from max_evol.tools.search.strategy import Proposal
from tests.tools.search.simulated import CARD, KNOBS, SimulatedMeasurer, Space

# Slow, pruned, the slow module again, failed, 3% off the best, 1% off, and the best.
SMALL = ScheduleTable(
    *("small", "gpu", "simulated", "made up", (Knob("n", "tile", 0, tuple(range(7))),), {}),
    *((0, None, 0, 1, 2, 3, 4), (1,) * 7, (2.0, None, 1.03, 1.01, 1.0)),
)


class InOrder:
    def __init__(self):
        self.results = []

    def propose(self, history):
        self.results.append(len(history.rows))
        return next(Proposal((n,), "next") for n in range(7) if (n,) not in history.seen)


def test_only_what_reaches_the_device_is_counted():
    # Whichever slow module is the first port, the other is sent, then the failure and the 1%.
    assert {replay.candidates_needed(SMALL, InOrder(), seed, 1) for seed in range(9)} == {3}


def test_results_in_flight_are_not_known():
    alone, together = InOrder(), InOrder()
    replay.candidates_needed(SMALL, alone, 0, 1)
    replay.candidates_needed(SMALL, together, 0, 12)
    assert (alone.results[-1], together.results[-1]) == (5, 3)


@pytest.mark.parametrize("path", sorted(table.TABLES.glob("*.json")), ids=lambda path: path.stem)
@pytest.mark.slow
def test_evolution_halves_random_searchs_count_where_good_schedules_are_rare(path):
    found = table.load(path)
    near = sum(ms <= 1.02 * found.best_ms for ms in found.ms if ms)
    needed = [replay.candidates_needed(found, Evolution(seed), seed, 1) for seed in range(40)]
    at_random = len(found.ms) / (near + 1)
    assert sum(needed) / len(needed) <= at_random / (2 if near < len(found.ms) / 20 else 1)


def test_the_command_prints_and_saves_its_counts(tmp_path, monkeypatch, capsys):
    SMALL.save(path := tmp_path / "small.json")
    saved = tmp_path / "counts.json"
    monkeypatch.setattr("sys.argv", ["search", str(path), "--seeds", "5", "--json", str(saved)])
    assert command.main() == 0
    assert "| small | 5 | 2 | 12 |" in capsys.readouterr().out
    assert [len(row["evolution"]) for row in json.loads(saved.read_text())["candidates"]] == [5, 5]


@pytest.mark.parametrize(
    ("damage", "why"),
    [
        ({"format_version": 2}, "version 2"),
        ({"modules": (0,)}, "one entry"),
        ({"ms": ()}, "no time"),
    ],
)
def test_a_damaged_table_is_refused(tmp_path, damage, why):
    replace(SMALL, **damage).save(tmp_path / "table.json")
    with pytest.raises(ValueError, match=why):
        table.load(tmp_path / "table.json")


def test_a_grid_takes_only_the_values_that_the_compiler_offers():
    knobs, fixed = timing.narrowed(KNOBS, [("m", (128, 64)), ("specialise", (1,))])
    assert [(knob.name, knob.default, knob.choices) for knob in knobs] == [("m", 64, (64, 128))]
    assert (fixed["specialise"] is True, fixed["n"]) == (True, 32)
    for bad in (("m", (48,)), ("unknown", (1,))):
        with pytest.raises(ValueError, match="cannot take"):
            timing.narrowed(KNOBS, [bad])


def test_a_table_keeps_apart_the_refused_the_failed_and_the_late():
    device = SimulatedMeasurer()

    def kernel_times(code, *, training):
        values = json.loads(code)
        if values["m"] == 256 and values["specialise"]:
            device.interrupted.wait(60)
        if values["m"] == 256:
            raise FailureError(Failure("benchmark", "crash", "simulated"))
        return {"fill": 1.0, "kernel": values["m"]}

    measurer = SimpleNamespace(
        workers=2, card=CARD, kernel_times=kernel_times, interrupt=device.interrupt
    )
    knobs, fixed = timing.narrowed(KNOBS, [("m", (64, 256)), ("specialise", (False, True))])
    empty = ScheduleTable("k", "gpu", "", "", knobs, fixed, (), (), ())
    found = timing.timed(empty, Space(), measurer, time.monotonic() + 2)
    assert [found.ms_of(genome) for genome in found.grid] == [65.0, *[math.inf] * 3]
    assert [module is None for module in found.modules] == [False, True, False, True]
