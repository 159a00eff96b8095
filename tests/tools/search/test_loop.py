"""The search's logic, on a SIMULATED device."""

import json
import statistics
import threading
import time
from dataclasses import replace

import pytest

from max_evol.compiler.schedule import Knob, Schedule
from max_evol.failure import FailureError
from max_evol.tools.search import archive
from max_evol.tools.search.db import KernelDB
from max_evol.tools.search.evolution import Evolution
from max_evol.tools.search.loop import search
from max_evol.tools.search.random_search import RandomSearch
from max_evol.tools.search.records import SearchOptions
from tests.tools.search.simulated import (
    CARD,
    KNOBS,
    SimulatedMeasurer,
    Space,
    first_port,
    formula,
    on_chip,
    run,
)

GOOD = {"m": 128, "n": 128, "k": 64, "stages": 3}
SMALL = (KNOBS[0], KNOBS[3])  # 25 schedules


def values(db, candidate):
    return json.loads(db.code(candidate))


def test_evolution_beats_random_search_at_equal_candidates():
    def mean(strategy):
        options = SearchOptions(600, candidates=80)
        outcomes = [
            run(
                KernelDB(":memory:"),
                SimulatedMeasurer(noise=0.005),
                options=options,
                strategy=strategy(seed),
            )
            for seed in range(8)
        ]
        return statistics.mean(outcome.best.latency_ms for outcome in outcomes)

    assert mean(Evolution) * 1.1 < mean(RandomSearch)


@pytest.mark.parametrize("workers", [1, 6])
def test_the_winner_went_through_everything_and_is_recorded(db, workers):
    measurer = SimulatedMeasurer(workers)
    outcome = run(db, measurer)
    code = db.code(outcome.best)
    assert outcome.best.latency_ms < outcome.start.latency_ms / 2
    assert all(measurer.count(task)[code] for task in ("time", "check", "verify", "compare"))
    assert db.best("run") == outcome.best
    assert (outcome.stopped, len(measurer.count("time"))) == ("candidates", 60)
    assert max(measurer.count("time").values()) == 1
    rows = db.candidates("run")
    assert sum(outcome.tried.values()) == len(rows)
    assert {row.parent for row in rows} <= {None, *(row.key for row in rows)}
    assert {"tiling", "pipelining", "layout"} <= {row.mutation for row in rows}


def test_the_archive_holds_only_what_was_checked_on_the_device(db):
    measurer = SimulatedMeasurer()
    outcome = run(db, measurer)
    elites = archive.elites(db.candidates("run"))
    assert len({elite.cell for elite in elites}) == len(elites) > 1
    assert all(measurer.count("check")[db.code(e)] or e.key == outcome.start.key for e in elites)
    assert outcome.tried["timed"]


@pytest.mark.parametrize("task", ["check", "verify", "compare"])
def test_a_fast_wrong_candidate_is_never_delivered(db, task):
    def milliseconds(v):
        return formula(v) * (0.3 if v["skip_mask"] else 1)

    measurer = SimulatedMeasurer(1, milliseconds, {task: lambda v: v["skip_mask"] and "mismatch"})
    if task == "compare":  # the real one returns a finalist's failure, and does not raise it
        measurer.compare = lambda codes: [
            _or_failure(SimulatedMeasurer.compare, measurer, code) for code in codes
        ]
    outcome = run(db, measurer, Space(seeds=[GOOD | {"skip_mask": True}, GOOD]))
    assert not values(db, outcome.best)["skip_mask"]
    assert any(row.failure and row.failure.kind == "mismatch" for row in db.candidates("run"))
    if task != "compare":
        assert outcome.best.latency_ms <= formula(Space().values(Schedule(GOOD)))


def _or_failure(compare, measurer, code):
    try:
        return compare(measurer, [code])[0]
    except FailureError as error:
        return error.failure


def test_crashes_are_recorded_and_steer_the_search_away():
    def crashes(strategy):
        total = 0
        for seed in range(3):
            db = KernelDB(":memory:")
            measurer = SimulatedMeasurer(
                faults={"time": lambda v: v["order"] in (2, 8) and "crash"}
            )
            run(db, measurer, strategy=strategy(seed))
            rows = db.candidates("run")
            total += sum(1 for row in rows if row.failure and row.failure.kind == "crash")
        return total

    assert 0 < crashes(Evolution) < crashes(RandomSearch) / 2


def test_what_cannot_be_built_costs_no_device_time(db):
    overflow = GOOD | {"k": 128, "stages": 4}
    seeds = [
        {"specialise": True},
        {"m": 256, "n": 256, "k": 256},
        overflow,
        overflow | {"stages": 5},
        overflow | {"stages": 5, "warps": 8},
    ]
    measurer = SimulatedMeasurer()
    run(db, measurer, Space(seeds=seeds), options=SearchOptions(600, candidates=2))
    rows = db.candidates("run")[1:]
    assert [(row.verdict, row.failure.kind) for row in rows] == [
        ("pruned", "illegal_tile"),
        ("pruned", "on_chip_memory"),
        ("failed", "on_chip_memory"),
        ("pruned", "on_chip_memory"),
        ("failed", "on_chip_memory"),  # other warps may need other memory, so it is tried
    ]
    assert rows[2].key in rows[3].failure.message
    assert len(measurer.count("time")) == 2


def test_pruning_never_loses_a_schedule_that_fits(db):
    run(
        db, SimulatedMeasurer(), options=SearchOptions(600, candidates=150), strategy=RandomSearch()
    )
    pruned = [row for row in db.candidates("run") if row.verdict == "pruned"]
    too_large = [row for row in pruned if row.failure.kind == "on_chip_memory"]
    assert too_large
    assert all(on_chip(row.schedule.values) > CARD.shared_memory for row in too_large)


def test_schedules_that_give_the_same_module_are_run_once(db):
    class Indifferent(Space):
        def write(self, schedule):
            return super().write(Schedule(schedule.values | {"warps": 4}))

    measurer = SimulatedMeasurer()
    outcome = run(db, measurer, Indifferent(SMALL))
    assert (outcome.stopped, outcome.tried["duplicate"]) == ("exhausted", 20)
    assert sum(measurer.count("time").values()) == 4


def test_a_small_space_is_searched_to_its_optimum(db):
    outcome = run(db, SimulatedMeasurer(4), Space(SMALL))
    assert (outcome.stopped, db.count("run")) == ("exhausted", 25)
    assert outcome.best.schedule.values == {"m": 256, "warps": 2}


def test_a_space_without_knobs_keeps_the_first_port(db):
    outcome = run(db, SimulatedMeasurer(), Space((Knob("m", "tile", 32, (32,)),)))
    assert (outcome.stopped, outcome.best) == ("exhausted", outcome.start)


def test_a_gain_within_the_noise_is_a_tie(db):
    outcome = run(db, SimulatedMeasurer(4, lambda v: 1 - 0.0002 * v["warps"]), Space((KNOBS[3],)))
    assert outcome.best.key == outcome.start.key
    assert outcome.tied


def test_the_smaller_tile_volume_wins_a_tie(db):
    outcome = run(db, SimulatedMeasurer(4, lambda v: 1 - 0.00001 * v["m"]), Space((KNOBS[0],)))
    assert outcome.best.schedule.values == {"m": 16}
    assert outcome.start.key in outcome.tied


def test_the_longer_timing_decides(db):
    measurer = SimulatedMeasurer(4, lambda v: {2: 0.9, 8: 0.88}.get(v["warps"], 1.0))
    honest = SimulatedMeasurer(4, lambda v: {2: 0.9, 8: 0.95}.get(v["warps"], 1.0))
    measurer.compare = honest.compare
    outcome = run(db, measurer, Space((KNOBS[3],)))
    assert (outcome.best.schedule.values, outcome.best.latency_ms) == ({"warps": 2}, 0.9)


@pytest.mark.parametrize(("share", "stopped"), [(0.99, "roofline"), (0.6, "candidates")])
def test_it_stops_near_the_roofline(db, share, stopped):
    measurer = SimulatedMeasurer(1, lambda v: 1.0 if v["m"] == 128 else 2.0, floor_ms=share)
    outcome = run(db, measurer, Space(seeds=[GOOD]))
    assert (outcome.stopped, outcome.best.latency_ms) == (stopped, 1.0)


def test_it_stops_when_nothing_gains(db):
    outcome = run(db, SimulatedMeasurer(1, lambda v: 1.0), options=SearchOptions(600, patience=20))
    assert outcome.stopped == "stalled"


def test_the_budget_abandons_a_candidate_that_hangs(db):
    def hang(v):
        if v["m"] == 64 and measurer.interrupted.wait(60):
            return "crash"

    measurer = SimulatedMeasurer(2, faults={"time": hang})
    outcome = run(
        db, measurer, Space(seeds=[{"m": 64}, GOOD]), options=SearchOptions(0.5, patience=None)
    )
    assert outcome.stopped == "budget"
    assert measurer.interrupted.is_set()
    assert not any(row.failure and row.failure.kind == "crash" for row in db.candidates("run"))


def test_an_overrun_verifies_only_a_few_more(db):
    stop, measurer = threading.Event(), SimulatedMeasurer(faults={"verify": lambda v: "mismatch"})
    before = []

    def progress(candidate, best):
        if db.count("run") == 40 and not stop.is_set():
            before.append(len(measurer.count("verify")))
            stop.set()

    outcome = run(db, measurer, progress=progress, stop=stop)
    assert outcome.best.key == outcome.start.key
    assert len(measurer.count("verify")) <= before[0] + 3


def interrupting(db, *counts):
    waiting = list(counts)

    def progress(candidate, best):
        if waiting and db.count("run") >= waiting[0]:
            waiting.pop(0)
            raise KeyboardInterrupt

    return progress


def test_ctrl_c_verifies_and_delivers_the_best_so_far(db):
    measurer = SimulatedMeasurer()
    outcome = run(db, measurer, Space(seeds=[GOOD]), progress=interrupting(db, 2))
    assert outcome.stopped == "interrupted"
    assert values(db, outcome.best).items() >= GOOD.items()
    assert measurer.count("verify")[db.code(outcome.best)]


def test_a_second_ctrl_c_delivers_only_what_is_verified(db):
    def impatient(v):
        raise KeyboardInterrupt

    measurer = SimulatedMeasurer(faults={"verify": impatient})
    outcome = run(db, measurer, Space(seeds=[GOOD]), progress=interrupting(db, 2))
    assert (outcome.stopped, outcome.best.key) == ("interrupted", outcome.start.key)
    assert not measurer.count("compare")


def test_a_resumed_search_loses_and_repeats_nothing(tmp_path):
    def die(candidate, best):
        if db.count("run") == 20:
            raise SystemExit

    with KernelDB(tmp_path / "db") as db, pytest.raises(SystemExit):
        run(db, SimulatedMeasurer(), progress=die)
    with KernelDB(tmp_path / "db") as db:
        before, measurer = db.candidates("run"), SimulatedMeasurer()
        outcome = run(db, measurer, options=SearchOptions(600, candidates=30))
        assert [row.key for row in db.candidates("run")[:20]] == [row.key for row in before]
        assert not {db.code(row) for row in before} & set(measurer.count("time"))
        sent = sum(1 for row in before[1:] if row.sha256)
        assert (outcome.stopped, len(measurer.count("time"))) == ("candidates", 30 - sent)


def test_a_resumed_search_counts_the_time_already_spent(db):
    def slow(v):
        time.sleep(0.02)

    spent = run(
        db, SimulatedMeasurer(faults={"time": slow}), options=SearchOptions(600, candidates=10)
    ).seconds
    measurer = SimulatedMeasurer()
    outcome = run(db, measurer, options=SearchOptions(0.2))
    assert (outcome.stopped, measurer.count("time")) == ("budget", {})
    assert outcome.seconds >= 0.2 <= spent


def test_a_later_run_starts_from_what_is_known_of_the_kernel(db):
    known = run(db, SimulatedMeasurer()).best

    def first_try(run_id, **keywords):
        options = SearchOptions(600, candidates=1, recall=keywords.pop("recall", True))
        run(db, SimulatedMeasurer(), run_id=run_id, options=options, **keywords)
        return db.candidates(run_id)[1]

    again = first_try("again")
    assert (again.mutation, again.schedule) == ("recalled", known.schedule)
    assert first_try("other", digest="another kernel").mutation != "recalled"
    assert first_try("afresh", recall=False).mutation != "recalled"


def test_children_keep_what_the_debugger_mended(db):
    space, measurer = Space(), SimulatedMeasurer()
    start = replace(first_port(db, space, measurer), schedule=Schedule({"x": 1}, "flat", True))
    db.record(start)
    search(space, measurer, db, start, SearchOptions(600, candidates=10))
    children = db.candidates("run")[2:]
    assert {(c.schedule.addressing, c.schedule.wide_integers) for c in children} == {("flat", True)}
    assert all(child.schedule.values["x"] == 1 for child in children)


def test_losing_the_device_is_no_fault_of_a_candidate(db):
    with pytest.raises(FailureError, match="simulated unavailable"):
        run(db, SimulatedMeasurer(faults={"time": lambda v: "unavailable"}), Space(seeds=[GOOD]))
    assert db.count("run") == 1
