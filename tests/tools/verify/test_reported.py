"""Sources whose ports or verdicts were once wrong, each from its capture to its verdict."""

import os
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

from max_evol.tools.verify import outputs
from max_evol.tools.verify.testfile import write_tests
from tests.compiler.host import harness
from tests.compiler.sampling import sampled
from tests.compiler.tpu.harness import needs_libtpu
from tests.tools.verify.rig import ROOT, VERDICTS, failure_of

TPU = pytest.param("tpu", marks=(pytest.mark.slow, needs_libtpu))
TARGETS = [*sampled(["gpu-triton", "gpu"], "gpu-triton"), TPU]


def passing(rig, source, target):
    text = rig.emit(source, target)
    return text, rig.ladder(source, target).verify(rig.write(text))


@pytest.mark.parametrize("target", TARGETS)
def test_an_empty_batch_is_compared_and_the_delivered_test_passes(rig, tmp_path, target):
    source = VERDICTS / "empty_batch.py"
    text, report = passing(rig, source, target)
    capture = rig.capture(source)
    compared = {agreement.case for agreement in report.agreements}
    ran = {outputs.sizes(case) for case in outputs.checked_cases(capture) if case.name in compared}
    assert set(report.sizes) == ran and "float32[0,2,160], float32[0,2]" in ran
    test, _ = write_tests(capture, tmp_path, "mix_pallas")
    (tmp_path / "mix_pallas.py").write_text(text)
    command = [sys.executable, "-m", "pytest", "-q", "-k", "given1", test.name]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, "1 passed" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize("target", TARGETS)
def test_a_port_reads_the_weight_that_the_source_caches(rig, target):
    source = VERDICTS / "cached_weight.py"
    text, _ = passing(rig, source, target)
    x, weight = torch.randn(8, 64), torch.randn(64)
    got = harness.run(harness.imported(text), [x], {"weight": weight})
    np.testing.assert_allclose(got, runpy.run_path(source)["expected"](x, weight), 1e-6)


@pytest.mark.parametrize("target", sampled(["gpu-triton", "gpu", "tpu"], "gpu-triton"))
def test_an_index_that_leaves_its_dimension_reads_the_sources_row(rig, target):
    source = VERDICTS / "index_leaves_dimension.py"
    port, case = harness.imported(rig.emit(source, target)), runpy.run_path(source)
    for name, args in case["probes"]().items():
        np.testing.assert_array_equal(harness.run(port, args), case["expected"](*args), name)


def test_a_port_that_clips_such_an_index_fails_unless_the_source_rules_it_out(rig):
    source = VERDICTS / "index_leaves_dimension.py"
    clipped = rig.write(
        f"{rig.emit(source)}\n_right = forward\n"
        "def forward(x, pos):\n    return _right(x, pos.clip(0, x.shape[1] - 1))\n"
    )
    failure = failure_of(rig.ladder(source, delivering=False).numerics, clipped)
    assert "leaves its dimension" in failure.message
    assumed = "    tl.assume((t >= 0) & (t * st < sb))\n    col ="
    stated = rig.write(source.read_text(), ("    col =", assumed)).path
    assert rig.ladder(stated, delivering=False).numerics(clipped).agreements


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gpu-triton", "gpu"])
def test_gradients_of_host_code_are_compared_at_zeros_and_ties(rig, target):
    _, report = passing(rig, ROOT / "tests/kernels/gradients/host_gradients.py", target)
    assert {"gradient_zeros", "gradient_ties"} <= {each.case for each in report.agreements}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gpu-triton", "gpu"])
@pytest.mark.parametrize("name", ["mosaic/splitk_last_arrival", "constructs/symmetric_clamp"])
def test_a_right_port_passes_on_every_small_case(rig, name, target):
    source = ROOT / f"tests/kernels/{name}.py"
    _, report = passing(rig, source, target)
    assert {c.name for c in rig.capture(source).cases} <= {each.case for each in report.agreements}
