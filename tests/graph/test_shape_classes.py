"""Several benchmark sizes, around scripted tools. The joined text is tested with the compiler."""

import dataclasses
import json

import pytest

from max_evol import api
from max_evol.capture.records import BenchSize, Capture
from max_evol.cli import summary
from max_evol.graph import shape_classes
from tests.graph.world import GPU, refuse, settings_of

SIZES = BenchSize("prefill", ((4096, 8),)), BenchSize("decode", ((2, 8),))


@pytest.fixture
def sized(world, monkeypatch):
    """Each size gets another port. `checked` has the size and the module of each check."""
    call, emit = world.worker.call, world._emit

    def with_sizes(target, kind, *arguments, step):
        found = call(target, kind, *arguments, step=step)
        if kind is not Capture:
            return found
        world.size = arguments[0].bench_size
        return dataclasses.replace(found, bench_sizes=SIZES)

    def for_this_size(*arguments):
        return f"SETTINGS = {settings_of(emit(*arguments)) | {'name': SIZES[world.size].name}!r}\n"

    def join(classes):
        name = next((f"only {each.name}" for each in classes if not each.shapes), "joined")
        return f"SETTINGS = {settings_of(classes[0].text) | {'name': name}!r}\n"

    def numerics(settings):
        world.checked.append((world.size, settings["name"]))
        if world.checked[-1] == world.failing or settings["name"] == world.failing:
            refuse("numerics", "mismatch", "it is wrong")

    world.worker.call, world.checked, world.failing = with_sizes, [], None
    world.hooks["numerics"] = numerics
    monkeypatch.setattr("max_evol.compiler.build.emit", for_this_size)
    monkeypatch.setattr(shape_classes, "join_shape_classes", join)
    return world


def shown(result):
    return "\n".join(line.plain for line in summary.lines(result))


def test_each_size_is_ported_and_each_port_is_checked_in_the_delivered_module(sized):
    sized.device = GPU
    result = sized.port(effort="none", target="gpu")
    ports, joined = sized.checked[:2], sized.checked[2:]
    assert ports == [(0, "prefill"), (1, "decode")]
    assert joined == [(0, "only prefill"), (1, "only decode"), (0, "joined")]
    assert (result.status, result.command, sized.delivered()["name"]) == (
        "verified",
        "port",
        "joined",
    )
    stored = json.loads((sized.out / "result.json").read_text())
    assert stored["sha256"] == result.sha256 == api.files.digest(sized.module.read_bytes())
    assert [(each["name"], bool(each["timing"])) for each in stored["benchmarks"]] == [
        ("prefill", True),
        ("decode", True),
    ]
    assert "times its speed for decode" in shown(result).splitlines()[1]
    assert (sized.out / "report.2.html").exists()


@pytest.mark.parametrize("failing", ["decode", "only decode", "joined"])
def test_the_first_port_stays_unless_every_check_passes(sized, failing):
    sized.failing = failing
    result = sized.port(target="gpu")
    assert (result.status, sized.delivered()["name"]) == ("checked", "prefill")
    assert result.sha256 == api.files.digest(sized.module.read_bytes())
    assert "decode ([2,8]) has no port of its own" in shown(result)
    assert "it is wrong" in result.benchmarks[1].problem


def test_verify_checks_a_module_at_every_size(sized):
    sized.port(target="gpu")
    assert all(each.run_id for each in api.verify(sized.source, sized.module).benchmarks)
    sized.failing = 1, "joined"
    assert api.verify(sized.source, sized.module).status == "failed"


def test_optimize_says_which_sizes_it_left_out(sized):
    sized.port(target="gpu")
    result = api.optimize(sized.source, sized.module, out=sized.out / "tuned")
    assert "decode ([2,8]) was neither tuned for nor checked" in shown(result)
