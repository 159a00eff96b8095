"""Mutations, the surrogate and the archive, on SIMULATED results."""

import math
import random
from dataclasses import replace

import pytest

from max_evol.compiler.schedule import Knob, Schedule
from max_evol.failure import Failure
from max_evol.tools.search import archive, genomes, mutations
from max_evol.tools.search.evidence import Evidence, evidence_in
from max_evol.tools.search.history import SearchHistory
from max_evol.tools.search.surrogate import most_promising
from tests.tools.search.simulated import KNOBS, SimulatedMeasurer, Space, first_port

DEFAULT = genomes.from_values(KNOBS, {})
CLASSES = ["layout", "pipelining", "sparsity", "tiling"]


def child(start, number, ms, **changes):
    timing = replace(start.measurement.port, median_ms=ms)
    fields = {"verdict": "ranked", "parent": start.key, "schedule": Schedule({"m": number})}
    return replace(start, measurement=replace(start.measurement, port=timing), **fields | changes)


@pytest.mark.parametrize("group", CLASSES)
def test_a_mutation_changes_its_own_class_and_stays_among_the_choices(group):
    rng, genome = random.Random(0), DEFAULT
    for _ in range(300):
        parent, genome = genome, mutations.mutate(KNOBS, genome, group, rng)
        changed = [knob for knob, a, b in zip(KNOBS, parent, genome, strict=True) if a != b]
        assert group in {knob.group for knob in changed}
        for knob, value in zip(KNOBS, genome, strict=True):
            assert value in knob.choices
            assert type(value) is type(knob.default)


def test_a_value_that_is_not_a_choice_can_still_be_mutated():
    knobs = [Knob("block", "tile", 48, (32, 64, 128))]
    found = {mutations.mutate(knobs, (48,), "tiling", random.Random(n)) for n in range(50)}
    assert found == {(32,), (64,), (128,)}


def test_recalled_values_that_are_no_longer_allowed_take_the_default():
    fitted = genomes.from_allowed_values(KNOBS, {"m": 48, "n": 64, "specialise": 1, "gone": 3})
    assert repr(fitted) == repr(genomes.from_values(KNOBS, {"n": 64, "specialise": True}))


def test_the_evidence_tells_slow_from_unbuilt_and_knows_a_duplicate(db):
    start = first_port(db, Space(), SimulatedMeasurer())
    history = SearchHistory(db, start, KNOBS, None)

    def failed(kind):
        return {"verdict": "failed", "failure": Failure("evolve", kind, ""), "sha256": kind}

    for row in (
        child(start, 16, 2.0, sha256="a"),
        replace(child(start, 64, 0, sha256="a", verdict="duplicate"), measurement=None),
        child(start, 128, 0.1, **failed("mismatch")),
        child(start, 256, 0, **failed("on_chip_memory")),
    ):
        history.record(row)
    history.modules["a"] = original = genomes.from_values(KNOBS, {"m": 16})
    history.seen.add(running := genomes.from_values(KNOBS, {"n": 64}))
    evidence = evidence_in(history)
    times = {genome[0]: ms for genome, ms in evidence.ms.items()}
    assert times == {32: start.latency_ms, 16: 2.0, 128: math.inf}
    assert evidence.twins == {genomes.from_values(KNOBS, {"m": 64}): original}
    assert ([genome[0] for genome in evidence.unbuilt], evidence.pending) == ([256], [running])


def test_the_surrogate_follows_a_slope_and_keeps_away_from_what_is_running():
    knobs = [Knob(name, "tile", 2, (1, 2, 3, 4, 5)) for name in "ab"]
    slope = Evidence(knobs, ms={(2, 2): 1.3, (3, 2): 1.0, (2, 3): 1.6})
    assert most_promising([(1, 2), (4, 2), (3, 3)], slope) == (4, 2)
    for running, other in (((1, 2), (5, 3)), ((5, 2), (1, 3))):
        level = Evidence(knobs, ms={(3, 3): 1.0}, pending=[running])
        assert most_promising([(1, 3), (5, 3)], level) == other


def test_the_surrogate_passes_over_a_knob_that_changed_nothing():
    knobs = [Knob(name, "tile", 2, (1, 2, 3)) for name in "ab"]
    for twin, other in (((3, 2), (2, 1)), ((2, 3), (1, 2))):
        evidence = Evidence(knobs, ms={(2, 2): 1.0}, twins={twin: (2, 2)})
        assert most_promising([(1, 2), (2, 1)], evidence) == other


def test_a_cell_is_a_tile_volume_and_a_structure():
    assert archive.cell(KNOBS, DEFAULT, 40_000) == "<=64KiB stages=2 specialise=False"
    assert archive.cell(KNOBS, DEFAULT, 65_537).startswith("<=128KiB")
    assert archive.cell(KNOBS, DEFAULT, None).startswith(f"tiles<={32**3} ")


def test_each_cell_keeps_its_fittest_checked_candidate(db):
    start = first_port(db, Space(), SimulatedMeasurer())
    rows = [
        child(start, 0, 1.000, cell="a", tile_volume=900),
        child(start, 1, 1.003, cell="a", tile_volume=800),
        child(start, 2, 1.100, cell="a", tile_volume=700),
        child(start, 3, 0.500, cell="a", verdict="timed"),
        child(start, 4, 2.000, cell="b"),
        child(start, 5, 0.500, cell="c", verdict="failed"),
    ]
    assert archive.elites(rows) == [rows[1], rows[4]]
