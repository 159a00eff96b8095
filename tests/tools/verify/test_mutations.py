"""Faults planted in the compiler's own ports. Whatever passes must not have changed the result."""

import pytest

from tests.tools.verify.hunt import SOURCES, change, hunt, hunt_all
from tests.tools.verify.mutants import Mutant
from tests.tools.verify.rig import ROOT, VERDICTS, failure_of
from tests.tools.verify.source_mutants import without_a_guard

# Faults for each source, and how many must get as far as the numerics. Mosaic's checks are slower.
SAMPLES = {"gpu-triton": (50, 200), "gpu": (16, 50), "tpu": (10, 50)}


def test_a_sample(rig):
    endings, missed = hunt(rig, "tests/kernels/verdicts/softmax.py", "gpu-triton", sample=8)
    assert not missed and endings["planted", "forward"] >= 6


def test_guards_are_deleted_from_each_kernel_and_from_the_launcher():
    text = (ROOT / "tests/kernels/guards/mean_loss.py").read_text()
    changes = [mutant.description.partition(": ")[2] for mutant in without_a_guard(text)]
    assert "tl.where(label != ignore, lse - picked, 0.0) -> lse - picked" in changes
    assert "if label == ignore: -> if False:" in changes
    assert (
        "(labels != ignore_index).sum().clamp(min=1) -> (labels != ignore_index).sum()" in changes
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cross_entropy__bad_no_ignore", "logsumexp__bad_no_guard"])
def test_the_search_finds_a_fault_that_ordinary_inputs_hide(rig, name):
    source = f"tests/kernels/verdicts/{name.partition('__')[0]}.py"
    text, wrong = rig.emit(source), (VERDICTS / f"{name}.py").read_text()
    assert change(rig, source, text, Mutant("", "", wrong, [100.0])).startswith("planted")
    assert not change(rig, source, text, Mutant("", "", text + "\n", [100.0]))


@pytest.mark.slow
@pytest.mark.parametrize("target", ["gpu-triton", "gpu", "tpu"])
def test_every_fault_that_changes_the_result_is_caught(rig, target):
    sample, least = SAMPLES[target]
    endings, missed = hunt_all(rig, SOURCES, target, sample)
    assert not missed
    # A mutant that does not even compile is too easy to count.
    assert endings["planted", "forward"] + endings["planted", "backward"] >= least
    assert endings["planted", "backward"] and endings["unguarded", "backward"]


@pytest.mark.slow
def test_a_wrong_row_for_a_label_that_leaves_its_own_is_caught(rig):
    source = "tests/kernels/verdicts/cross_entropy.py"
    wrong = rig.write(rig.emit(source), ("+ lax.div(y - remainder", "- lax.div(y - remainder"))
    assert "(case stray_" in failure_of(rig.ladder(source).verify, wrong).message
