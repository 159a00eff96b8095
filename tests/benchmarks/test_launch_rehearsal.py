"""A whole run that tunes each kernel: real workers and checks, and a SIMULATED instrument."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks.command import ROOT
from max_evol import api
from max_evol.graph.steps import capture, tuning
from max_evol.tools.bench.records import CallProfile
from max_evol.tools.executors.worker import Worker
from max_evol.tools.verify.ladder import Ladder
from tests.benchmarks.test_rehearsal import ANSWERS

pytestmark = pytest.mark.slow

BEST = {"norm": 8, "norm_backward": 16}


def warps(code):
    found = re.findall(r"(\w+)_num_warps: int = (\d+)", code)
    return {kernel: int(count) for kernel, count in found}


def made_up(job):
    chosen = warps(Path(job.path).read_text())
    run = BEST if job.case.gradient else ["norm"]
    return {f"{kernel}_kernel": 1 + abs(chosen[kernel] - BEST[kernel]) / 8 for kernel in run}


def test_each_kernel_is_tuned_in_workers_of_which_one_dies(tmp_path, monkeypatch):
    real, captured, compilers, killed = Worker.call, capture.capture_source, set(), []

    def call(worker, target, result, *args, **keywords):
        function = target.removeprefix("max_evol.tools.bench.")
        if function == "port_worker:prepare" and "launches" in worker.scratch.parts:
            compilers.add(worker.scratch)
            if warps(Path(args[0].path).read_text())["norm"] == 2:
                killed.append(worker.start().pid)
                return real(worker, "os:abort", None, **keywords)
        if function == "port_worker:profile":
            return CallProfile(made_up(args[0]), 0)
        if function == "port_worker:time_round":
            return [sum(made_up(args[0]).values())]
        if function == "source_worker:profile":
            return CallProfile({f"{kernel}_kernel": 1.0 for kernel in BEST}, 0)
        if function in ANSWERS:
            return ANSWERS[function]
        return real(worker, target, result, *args, **keywords)

    def with_data(*arguments):
        found = captured(*arguments)
        return replace(found, bench=replace(found.cases[0], name="bench"))

    monkeypatch.setattr(Worker, "call", call)
    monkeypatch.setattr(Ladder, "recheck", Ladder.numerics)
    monkeypatch.setattr(capture, "capture_source", with_data)
    monkeypatch.setattr(tuning, "_obstacle", lambda *_: None)
    for name, value in {"HOME": tmp_path / "home", "LANES": 2, "NARROW": 1}.items():
        monkeypatch.setenv(f"MAX_EVOL_{name}", str(value))
    source = ROOT / "tests/kernels/gradients/scaled_norm.py"
    result = api.port(source, target="gpu-triton", budget=900, out=tmp_path / "out")
    assert (result.exit_code, warps(result.module.read_text())) == (0, BEST), result.notes
    assert len(compilers) == 2 and killed
    assert "1 failed" in result.notes[0] and "nothing new was left" in result.notes[0]
