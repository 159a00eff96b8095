"""Several SIMULATED devices as one rig."""

from dataclasses import replace

import pytest

from max_evol.tools.failure import FailureError
from max_evol.tools.search.fleet import Fleet
from tests.tools.search import simulated


class Member(simulated.Rig):
    def start(self): ...
    def close(self): ...


def lost_after(calls):
    def fault(_):
        return "unavailable" if len(rig.calls) > calls else None

    rig = Member(2, faults=dict.fromkeys(("time", "check", "compare"), fault))
    return rig


def test_another_kind_of_device_takes_no_part_and_finals_share_one_card(db):
    rigs = [Member(2), Member(2), Member(2)]
    rigs[0].card = replace(simulated.CARD, name="other")
    with Fleet(rigs, simulated.CARD.name) as fleet:
        assert fleet.lanes == 4
        code = simulated.Space().write(simulated.Schedule())
        assert len(fleet.compare([code, code, code])) == 3
    assert sorted(len(rig.calls) for rig in rigs) == [0, 0, 3] and not rigs[0].calls
    assert "cannot be compared" in fleet.notes[0]
    with pytest.raises(FailureError, match="cannot be compared"), Fleet(rigs[:1], "simulated"):
        pass


def test_a_lost_device_costs_no_candidate(db):
    space, rigs = simulated.Space(), [lost_after(5), Member(2)]
    start = simulated.first_port(db, space, rigs[1])
    with Fleet(rigs, simulated.CARD.name) as fleet:
        outcome = simulated.search(space, fleet, db, start, simulated.Options(600, candidates=30))
    assert fleet.lanes == 2 and len(fleet.notes) == 1
    assert outcome.stopped == "candidates" and outcome.best.latency_ms < start.latency_ms
    assert "unavailable" not in {row.failure.kind for row in db.candidates("run") if row.failure}


def test_losing_the_last_device_ends_the_search():
    with Fleet([lost_after(0), lost_after(0)], "simulated") as fleet:
        with pytest.raises(FailureError) as caught:
            fleet.check("{}")
        assert caught.value.failure.kind == "unavailable"
