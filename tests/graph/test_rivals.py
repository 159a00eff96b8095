"""The choice of a back end and of each kernel's config: a real compiler, and SIMULATED times."""

import re
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch

from max_evol.capture.call import CallInputs
from max_evol.capture.cases import outline
from max_evol.capture.load import load
from max_evol.capture.records import Capture, Gradient, Scalar, Source
from max_evol.compiler import build
from max_evol.compiler.host.trace import trace
from max_evol.compiler.ir.program import Program
from max_evol.compiler.refusals import RefusedError
from max_evol.graph import context, search_devices
from max_evol.graph.properties import FinalChecks
from max_evol.tools.bench.records import CallProfile, Measurement, Timing
from tests.graph.world import GPU, refuse

NORM = Path(__file__).parents[1] / "kernels/gradients/scaled_norm.py"
TUNED = "@triton.autotune([triton.Config({}, num_warps=w) for w in (1, 2, 8)], [])\n@triton.jit"
REAL = dict(vars(build))


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    path = tmp_path_factory.mktemp("rivals") / "tuned_norm.py"
    path.write_text(NORM.read_text().replace("@triton.jit", TUNED))
    source = Source(str(path))
    inputs = CallInputs((torch.ones(2, 4, 24), torch.ones(24)), load(source).parameters)
    case = outline("bench", "given", 0, inputs)[0]
    gradient = replace(case, name="gradient", gradient=Gradient(Scalar(None), {}, ()))
    capture = Capture(source, "scale", "digest", (), (), (gradient,), case, "cpu", {})
    return capture, trace(capture)


def warps(code, kernel):
    return int(re.search(rf"{kernel}_num_warps: int = (\d+)", code)[1])


def on_triton(code):
    """The kernels that a mixed port's docstring says are not on Mosaic GPU."""
    return re.findall(r"`(\w+)`", code.partition("has deprecated:")[2].partition(".")[0])


class Card:
    """On gpu-triton, the forward kernel is fastest with 8 warps and the backward one with 16."""

    chosen: ClassVar = {"norm_kernel": "num_warps=8, num_stages=3"}

    def __init__(self, world):
        self.world, self.mosaic_ms, self.mosaic_trains, self.wrong = world, 1.0, True, False
        self.mosaic_backward_ms = None
        self.fault = lambda code, training: None  # it may raise
        self.rejects = lambda code: False

    def kernel_times(self, path, *, sha256, training):
        return self.times(path.read_text(), training=training)

    def times(self, code, *, training):
        self.fault(code, training)
        if training and "mosaic_gpu" in code and not self.mosaic_trains:
            refuse("compile", "on_chip_memory")
        kernels = ["norm_kernel", "norm_backward_kernel"][: 1 + training]
        return {kernel: self._ms(code, kernel) for kernel in kernels}

    def _ms(self, code, kernel):
        is_forward = kernel == "norm_kernel"
        if "mosaic_gpu" in code and kernel not in on_triton(code):
            return self.mosaic_ms if is_forward else self.mosaic_backward_ms or self.mosaic_ms
        if is_forward:
            return 1 + abs(warps(code, "norm") - 8)
        return 1 + abs(warps(code, "backward") - 16) / 16

    def measure(self, path, work, *, sha256):
        ms = self.kernel_times(path, sha256=sha256, training=False)["norm_kernel"]
        return Measurement(
            sha256, GPU, Timing(ms, 0, 8), Timing(1, 0, 8), 1 / ms, None, self.chosen
        )

    def profile(self, entry, training):
        port = self.kernel_times(entry.path, sha256=entry.sha256, training=training)
        source = dict.fromkeys(port, 1.0) | {"vectorized_elementwise_kernel": 0.25}
        return CallProfile({f"{name}_0": ms for name, ms in port.items()}, 0), CallProfile(
            source, 0
        )

    def training_configs(self):
        return {"norm_backward_kernel": "num_warps=2, num_stages=3"}

    def warm_up(self): ...

    def shared_memory(self):
        return 1 << 20

    def check(self, candidate):
        if self.wrong and b"mosaic_gpu" not in candidate.read("numerics"):
            refuse("numerics", "mismatch")
        if self.rejects(candidate.read("numerics").decode()):
            refuse("numerics", "mismatch")
        return self.world.proof(candidate.sha256)


@pytest.fixture
def card(world, traced, monkeypatch):
    card, (capture, program) = Card(world), traced
    for name, value in REAL.items():
        monkeypatch.setattr(build, name, value)
    steps = ("syntax", "lint", "compile", "shapes", "numerics", "verify", "recheck")
    ladder = SimpleNamespace(
        close=lambda: None, on_hardware=True, **dict.fromkeys(steps, card.check)
    )
    monkeypatch.setattr(context, "Ladder", lambda *a, **k: ladder)
    monkeypatch.setattr(context, "Bench", lambda *a: card)
    timer = SimpleNamespace(workers=1, kernel_times=card.times, interrupt=lambda: None)
    monkeypatch.setattr(search_devices, "DeviceMeasurer", lambda *a, **k: nullcontext(timer))
    answers = {Program: lambda: program, Capture: lambda: replace(capture, device=world.device)}
    world.worker.call = lambda target, kind, *a, step: answers.get(kind, str)()
    monkeypatch.delenv("MAX_EVOL_NARROW")
    for check in ("_widen", "_transform"):
        monkeypatch.setattr(FinalChecks, check, lambda _: None)
    world.device = GPU
    return card


@pytest.mark.parametrize(
    ("forward_ms", "backward_ms", "target", "moved"),
    [
        (1.02, 1.99, "gpu", []),
        (3.0, 3.0, "gpu-triton", []),
        (1.25, 1.25, "gpu-mixed", ["norm_kernel"]),
        (0.5, 4.0, "gpu-mixed", ["norm_backward_kernel"]),
    ],
)
def test_auto_keeps_each_kernel_on_mosaic_gpu_unless_the_other_is_clearly_faster(
    world, card, forward_ms, backward_ms, target, moved
):
    card.mosaic_ms, card.mosaic_backward_ms = forward_ms, backward_ms  # against 1 and 1.94
    result = world.port(effort="none")
    assert (result.status, result.target) == ("verified", target)
    assert on_triton(world.module.read_text()) == moved
    kept = "Kept gpu for every kernel. The port for gpu-triton took 1 ms forward."
    assert (kept in result.notes) == (target == "gpu")
    assert result.timing.port.median_ms == (forward_ms if forward_ms < 1.05 else 1)


def test_a_target_that_is_named_is_never_mixed(world, card):
    card.mosaic_ms, card.mosaic_backward_ms = 0.5, 4.0
    assert world.port(effort="none", target="gpu").target == "gpu"


def test_a_training_step_that_fails_at_full_size_loses(world, card):
    card.mosaic_ms, card.mosaic_trains = 0.1, False
    assert world.port(effort="none").target == "gpu-triton"


def test_a_faster_rival_that_is_wrong_is_not_delivered(world, card):
    card.mosaic_ms, card.wrong = 9.0, True
    result = world.port(effort="none")
    assert result.target == "gpu" and "mosaic_gpu" in world.module.read_text()
    assert any("promised more, but failed" in note for note in result.notes)


@pytest.mark.parametrize(("effort", "backward"), [("none", 1), ("quick", 16)])
def test_each_kernel_starts_from_tritons_choice_and_is_tuned_alone(world, card, effort, backward):
    result = world.port(
        target="gpu-triton", effort=effort, budget=600 if effort == "quick" else None
    )
    code = world.module.read_text()
    assert (warps(code, "norm"), warps(code, "backward")) == (8, backward)
    assert {row.training for row in result.launches} == {False, effort != "none"}


def tuned_warps(world):
    result = world.port(target="gpu-triton", budget=600)
    assert result.status == "verified"
    code = world.module.read_text()
    return warps(code, "norm"), warps(code, "backward"), " ".join(result.notes)


def test_the_report_has_each_launch_and_begins_with_a_slow_training_step(world, card):
    card.rejects = lambda code: warps(code, "backward") > 2
    result = world.port(target="gpu-triton", budget=600)
    rows = [(row.kernel, row.source_ms, row.port_ms) for row in result.launches if row.training]
    assert rows == [("norm_kernel", 1, 1), ("norm_backward_kernel", 1, 1.875), (None, 0.25, 0)]
    page = result.report.read_text()
    assert '"lead">Slower than the source, at 0.78 times its speed in a training step. The' in page
    assert "0.53, slower" in page and page.count('class="launches"') == 2


def test_a_wrong_kernel_does_not_cost_the_others_their_gains(world, card, monkeypatch):
    monkeypatch.setattr(Card, "chosen", {})
    card.rejects = lambda code: warps(code, "backward") > 2
    forward, backward, notes = tuned_warps(world)
    assert (forward, backward) == (8, 2) and "promised more, but failed" in notes


@pytest.mark.slow
def test_the_forward_kernels_are_tuned_where_no_training_step_runs(world, card, monkeypatch):
    monkeypatch.setattr(Card, "chosen", {})
    card.fault = lambda code, training: training and refuse("benchmark", "memory")
    forward, _, notes = tuned_warps(world)
    assert forward == 8 and "training step fails" in notes and "could not be profiled" in notes


@pytest.mark.slow
def test_the_contest_compiles_no_training_step_that_tuning_has_timed(world, card, monkeypatch):
    monkeypatch.setattr(Card, "chosen", {})
    monkeypatch.setenv("MAX_EVOL_NARROW", "1")
    monkeypatch.setattr(Card, "training_configs", lambda _: {})
    seen = []
    card.fault = lambda code, training: training and seen.append(code)
    assert tuned_warps(world)[:2] == (8, 16)
    assert sorted(Counter(seen).values())[-2:] == [1, 2] and seen[0] == seen[1]


def test_ctrl_c_delivers_the_best_kernels_so_far(world, card):
    seen = []

    def impatient(code, training):
        seen.append(warps(code, "backward"))
        if len(seen) == 5:
            raise KeyboardInterrupt

    card.fault = impatient
    *found, notes = tuned_warps(world)
    assert found == [8, min(seen[:4], key=lambda n: abs(n - 16))] and "interrupted" in notes


@pytest.mark.slow
def test_a_fault_of_the_compiler_at_one_schedule_is_told_and_costs_no_other(
    world, card, monkeypatch
):
    backend = build.backend("gpu-triton")
    emit = backend.emit

    def faulty(program, schedule):
        assert schedule.values.get("norm_backward_num_warps") != 4, "scripted"
        return emit(program, schedule)

    monkeypatch.setattr(backend, "emit", faulty)
    *found, notes = tuned_warps(world)
    assert found == [8, 16] and "the compiler raised AssertionError: scripted" in notes


@pytest.mark.slow
def test_a_later_run_starts_from_the_last_ones_kernels(world, card):
    tuned_warps(world)
    seen = []
    card.fault = lambda code, training: training and seen.append(warps(code, "backward"))
    tuned_warps(world)
    assert seen[:3] == [2, 2, 16]


def test_auto_does_not_give_up_gradients_for_a_back_end(world, card, monkeypatch):
    emit = build.backend("gpu").emit

    def forward_alone(program, schedule):
        if any(function.backward for function in program.functions):
            raise RefusedError("no backward kernel here")
        return emit(program, schedule)

    monkeypatch.setattr(build.backend("gpu"), "emit", forward_alone)
    card.mosaic_ms = 0.1
    result = world.port(effort="none")
    assert result.target == "gpu-triton" and "would lose the gradients" in result.notes[0]


def test_gradients_that_fail_their_checks_move_the_port_too(world, card, monkeypatch):
    def numerics(candidate):
        if {b"mosaic_gpu", b"_with_vjp"} <= set(re.findall(rb"\w+", candidate.read("numerics"))):
            refuse("numerics", "mismatch", evidence={"case": "gradient_example"})
        return world.proof(candidate.sha256)

    monkeypatch.setattr(context.Ladder(), "numerics", numerics)
    world.device = "cpu"
    assert world.port().target == "gpu-triton"
    assert "_with_vjp" in world.module.read_text()


@pytest.mark.parametrize(("device", "target"), [("cpu", "gpu-triton"), (GPU, "gpu")])
def test_a_slow_lowering_is_passed_over_if_nothing_can_time_it(
    world, card, monkeypatch, device, target
):
    monkeypatch.setattr(build.backend("gpu"), "decisions", lambda *a: ["Slow: one lane at a time."])
    world.device = device
    assert world.port(effort="none").target == target
