"""Faults planted in the compiler's own ports. Whatever passes must not have changed the result."""

from collections import Counter

import pytest

from tests.tools.verify.hunt import SAMPLES, SOURCES, change, hunt
from tests.tools.verify.mutants import Mutant
from tests.tools.verify.rig import ROOT, VERDICTS, failure_of
from tests.tools.verify.source_mutants import without_a_guard

# How many faults must get as far as the numerics. One that does not even compile is too easy.
LEAST = {"gpu-triton": 200, "gpu": 50, "tpu": 50}


def test_a_sample(rig):
    source = "tests/kernels/verdicts/softmax.py"
    endings = Counter(each.ending for each in hunt(rig, source, "gpu-triton", sample=8))
    assert not (endings["missed"] or endings["undecided"]) and endings["forward"] >= 6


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
    ended = [each for source in SOURCES for each in hunt(rig, source, target, SAMPLES[target])]
    assert not [each for each in ended if each.ending in ("undecided", "missed")]
    counts = Counter((each.origin, each.ending) for each in ended)
    assert counts["planted", "forward"] + counts["planted", "backward"] >= LEAST[target]
    assert counts["planted", "backward"] and counts["unguarded", "backward"]


@pytest.mark.slow
def test_a_wrong_row_for_a_label_that_leaves_its_own_is_caught(rig):
    source = "tests/kernels/verdicts/cross_entropy.py"
    wrong = rig.write(rig.emit(source), ("+ lax.div(y - remainder", "- lax.div(y - remainder"))
    assert "(case stray_" in failure_of(rig.ladder(source).verify, wrong).message


@pytest.mark.slow
def test_a_backward_fault_between_blocks_is_caught_though_one_block_holds_the_input(rig):
    source = "tests/kernels/guards/fake_quant.py"
    block = "x_block = pl.BlockSpec((block_rows, x.shape[1]), lambda i: ({}, 0))"
    wrong = rig.write(rig.emit(source, "tpu"), (block.format("i"), block.format(0)))
    failure = failure_of(rig.ladder(source, "tpu").numerics, wrong)
    assert failure.evidence["case"].startswith("gradient_")


@pytest.mark.slow
def test_a_backward_fault_between_blocks_is_caught_where_only_a_held_out_case_spans_two(rig):
    source = "tests/kernels/guards/hidden_guards.py"
    block = "g_block = pl.BlockSpec((config.backward_block_rows, n), lambda i: ({}))"
    wrong = rig.write(rig.emit(source, "tpu"), (block.format("i, 0"), block.format("0, i")))
    failure = failure_of(rig.ladder(source, "tpu").numerics, wrong)
    assert failure.evidence["case"] == "gradient_tall"
