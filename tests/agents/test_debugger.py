import pytest

from max_evol.agents.debugger import RuleDebugger
from max_evol.agents.records import Attempt, Briefing, Plan, PortModule
from max_evol.compiler.schedule import Schedule
from max_evol.failure import Failure
from tests.graph.world import refuse


def repair(kind, schedule, plan=None):
    module = PortModule(path="port.py", sha256="", target="gpu", schedule=schedule, mutation="")
    attempt = Attempt(module=module, fingerprint="", failure=Failure("compile", kind, ""))
    return RuleDebugger().repair(Briefing(None, None, (attempt,), plan=plan))


@pytest.mark.parametrize(
    ("kind", "before", "after"),
    [
        ("on_chip_memory", (128, 3), (128, 2)),
        ("on_chip_memory", (128, 1), (64, 1)),
        ("illegal_tile", (100, 3), (128, 3)),
        ("illegal_tile", (8, 3), (16, 3)),
    ],
)
def test_it_changes_the_knob_at_fault(world, kind, before, after):
    draft = repair(kind, Schedule(dict(zip(("BLOCK", "num_stages"), before, strict=True))))
    assert tuple(draft.schedule.values.values()) == after


def test_it_passes_over_a_schedule_that_the_compiler_refuses(world):
    world.hooks["translate"] = lambda v: v["num_stages"] < 3 and refuse("translate", "unsupported")
    draft = repair("on_chip_memory", Schedule({"BLOCK": 128, "num_stages": 3}))
    assert draft.schedule.values == {"BLOCK": 64, "num_stages": 3}


def test_it_first_takes_back_what_the_plan_did_for_speed(world, monkeypatch):
    plain = Schedule({"BLOCK": 128, "num_stages": 3})
    monkeypatch.setattr("max_evol.compiler.build.completed", lambda *_: plain)
    plan = Plan(target="gpu", schedules=(plain,), for_speed={"BLOCK": 256})
    assert plan.starting_points == (Schedule({"BLOCK": 256, "num_stages": 3}), plain)
    assert repair("mismatch", plan.starting_points[0], plan).schedule == plain


def test_it_gives_up_when_no_rule_applies(world):
    assert repair("on_chip_memory", Schedule({"BLOCK": 16, "num_stages": 1})) is None
    assert repair("syntax", Schedule({"BLOCK": 128, "num_stages": 3})) is None
    assert repair("mismatch", None) is None
