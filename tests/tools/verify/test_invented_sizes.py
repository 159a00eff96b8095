"""Sizes that we invent may find a fault, and never fail a port that refuses them."""

import subprocess
import sys

import pytest

from max_evol.tools.verify import hazard_cases, outputs
from max_evol.tools.verify.testfile import write_tests
from tests.tools.verify.rig import VERDICTS, failure_of

SOFTMAX = (VERDICTS / "softmax__good_masked.py").read_text()
RMS = (VERDICTS / "rms_backward.py").read_text()


def guarded(rig, statement):
    return rig.write(SOFTMAX, ("def softmax(x):\n", f"def softmax(x):\n    {statement}\n"))


def test_a_port_may_refuse_them_and_the_verdict_says_so(rig, tmp_path):
    source = VERDICTS / "softmax.py"
    capture = rig.capture(source)
    refused = next(case for case in capture.cases if case.name == "smaller")
    port = guarded(rig, f"if x.shape == {refused.args[0].shape}:\n        raise ValueError('odd')")
    report = rig.ladder(source).verify(port)
    assert outputs.sizes(refused) not in report.sizes
    assert outputs.sizes(capture.cases[0]) in report.sizes
    assert any("Not checked: the case smaller" in note and "odd" in note for note in report.notes)

    test, _ = write_tests(capture, tmp_path, "softmax_pallas")
    (tmp_path / "softmax_pallas.py").write_bytes(port.read("compile"))
    command = [sys.executable, "-m", "pytest", "-q", "-k", "smaller", test.name]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "1 skipped" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize(
    ("statement", "case"),
    [
        ("if x.shape[0] == 37:\n        raise ValueError('no')", "example"),
        ("x.reshape(37, -1)", "larger"),
        ("x.shape[0] == 37 or jnp.stack([x, x[0]])", "larger"),
    ],
)
def test_the_users_size_and_a_librarys_error_are_no_refusal(rig, statement, case):
    failure = failure_of(rig.ladder(VERDICTS / "softmax.py").compile, guarded(rig, statement))
    assert failure.evidence["case"] == case


def test_gradients_are_compiled_at_the_benchmarks_size(rig, tmp_path):
    source = tmp_path / "wide.py"
    source.write_text(f"{RMS}\n\ndef get_bench_inputs():\n    return [torch.randn(99, 200), 1e-6]")
    text = (VERDICTS / "rms_backward__bad_no_eps.py").read_text()
    ladder = rig.ladder(source)
    ladder.compile(rig.write(text), quick=True)
    wrong = rig.write(text, ("(rows(bwd, x, g),)", "(rows(bwd, x, g)[:98],)"))
    failure = failure_of(lambda port: ladder.compile(port, quick=True), wrong)
    assert failure.evidence["case"] == "gradient_bench"


@pytest.mark.parametrize("name", ["cross_entropy", "rms_backward"])
def test_the_cases_for_hazards_reach_what_all_do_and_come_first(rig, name):
    capture = rig.capture(VERDICTS / f"{name}.py")
    chosen = hazard_cases.chosen(capture.cases, capture.sides)
    assert len(chosen) < len(capture.cases)
    assert not chosen[0].gradient
    first = {case.name for case in chosen[:4]}
    assert all(first.intersection(side.cases) for side in capture.sides)
    assert {*map(outputs.sizes, chosen)} == {*map(outputs.sizes, capture.cases)}


def test_small_tiles_may_refuse_a_held_out_size(rig):
    source = VERDICTS / "softmax.py"
    refused = min(rig.capture(source).extents, key=hazard_cases.cost)
    wrapper = (
        "\nSMALL_TILES = 'small'\ndef forward(x, config=None):\n"
        f"    if config and x.shape == {refused.args[0].shape}:\n        raise ValueError('odd')\n"
        "    return softmax(x)\n"
    )
    report = rig.ladder(source).verify(rig.write(SOFTMAX + wrapper))
    assert outputs.sizes(refused) in report.sizes
    assert any("under SMALL_TILES: the port refuses" in note for note in report.notes)
