"""The GPU path with real workers, ladders and ports on the CPU, and a SIMULATED instrument."""

import contextlib
import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import command
from benchmarks.command import ROOT
from benchmarks.search import table, timing
from benchmarks.session import Session
from max_evol import wire
from max_evol.capture.records import Capture
from max_evol.compiler.schedule import Schedule
from max_evol.tools.bench.records import CallProfile, Card, SourceFacts
from max_evol.tools.executors.worker import Worker
from max_evol.tools.search.db import KernelDB
from max_evol.tools.search.device_measurer import DeviceMeasurer
from max_evol.tools.search.loop import search
from max_evol.tools.search.records import Candidate, RunRecord, SearchOptions
from max_evol.tools.search.text_space import TextSpace
from max_evol.tools.verify.ladder import Ladder

pytestmark = pytest.mark.slow

ANSWERS = {
    "driver:card": Card("simulated", "0", 1 << 20, 227 << 10, "0"),
    "driver:free_memory": 80 << 30,
    "ceilings:measure": 1e12,
    "source_worker:prepare": None,
    "source_worker:autotune": SourceFacts((), {}),
    "source_worker:time_round": [1.0],
}


def made_up_ms(code):
    """More warps are faster, and so is any TILE but the right one."""
    warps = re.search(r"num_warps(?:: int)? ?= ?(\d+)", code)
    return (1 + 1 / int(warps[1]) if warps else 3.0) * (1 if "TILE = 4096" in code else 0.5)


@pytest.fixture(scope="module")
def ported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rehearsal")
    settings = {"MAX_EVOL_HOME": folder / "home", "MAX_EVOL_KEEP_DATA": 1}
    options = ("--target", "gpu-triton", "--effort", "none", "--out", folder / "out", "--json")
    source = command.EXAMPLES / "softmax.py"
    result = command.max_evol("port", source, *options, environment=settings).result()
    saved = folder / "home" / "runs" / result.run_id / "capture.json"
    capture = wire.loads(Capture, saved.read_bytes())
    saved.write_text(wire.dumps(replace(capture, bench=capture.cases[0])))
    with contextlib.ExitStack() as stack:
        yield Session(folder / "home", result, stack)


@pytest.fixture
def session(ported, monkeypatch):
    real = Worker.call

    def call(worker, target, result, *args, **keywords):
        function = target.removeprefix("max_evol.tools.bench.")
        if function == "port_worker:time_round":
            return [made_up_ms(Path(args[0].path).read_text())]
        if function == "port_worker:profile":
            return CallProfile({"kernel": made_up_ms(Path(args[0].path).read_text())}, 0)
        if function in ANSWERS:
            return ANSWERS[function]
        return real(worker, target, result, *args, **keywords)

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(Ladder, "recheck", Ladder.numerics)
    return ported


def test_the_baselines_run(session):
    session.add_baselines()
    port, rivals = session.time(3)
    assert (port.speedup, rivals["defaults"].median_ms) == (1 / 0.75, 0.625)
    assert rivals["xla"].median_ms == 1.5


def test_a_table_is_timed_and_read_back(session, monkeypatch, tmp_path):
    source, out = command.EXAMPLES / "softmax.py", tmp_path / "table.json"
    options = ["num_warps=2,4,8", "--target", "gpu-triton", "--workers", "2", "--out", str(out)]
    monkeypatch.setattr("sys.argv", ["timing", str(source), *options])
    monkeypatch.setattr(timing, "capture_source", lambda *_: session.capture)
    assert timing.main() == 0
    found = table.load(out)
    assert [found.ms_of((warps,)) for warps in (2, 4, 8)] == [0.75, 0.625, 0.5625]


def test_a_constant_that_carries_meaning_is_not_tuned_away(session):
    """In this user's port, a smaller TILE is faster and drops the last columns."""
    code = (ROOT / "tests/kernels/verdicts/softmax__good_masked.py").read_text()
    code = code.replace("< n_cols", "< min(n_cols, TILE)") + "\n\nTILE = 4096\n"
    entry, space = session.entry("given", code), TextSpace(code)
    space.seeds = lambda: [{"TILE": 1024}, {"num_warps": 16}]
    measurement = session.bench.measure(entry.path, None, sha256=entry.sha256)
    start = Candidate("run", entry.sha256, None, "given", measurement=measurement)
    folder = session.folder / "optimize"
    with (
        KernelDB(":memory:") as db,
        DeviceMeasurer(session.capture, session.target, folder, session.bench, None, 1) as measurer,
    ):
        db.save_run(RunRecord("run", "softmax.py"))
        db.record(start, code)
        outcome = search(space, measurer, db, start, SearchOptions(600, candidates=2))
        assert db.candidates("run")[1].failure.kind == "mismatch"
        assert db.code(outcome.best) == space.write(Schedule({"num_warps": 16}))
        assert measurer.report(outcome.best.sha256).agreements
