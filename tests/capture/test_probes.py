"""The cases that show what ordinary data hides: an epsilon, a flag, an empty segment, padding."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from max_evol.capture import data, input_validity
from max_evol.capture.call import CallInputs
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.capture.reference import ReferenceRun, required
from tests.capture.test_cases import model, rows
from tests.capture.test_guards import GATHER

NORM = "tl.store(out + at, x * tl.rsqrt(tl.sum(x * x) / n + 1e-12), mask=live)"
SOFTMAX = "e = tl.exp(x - tl.max(x)); tl.store(out + at, e / tl.sum(e), mask=live)"


def named(captured):
    return {case.name: case for case in (*captured.cases, *captured.extents)}


def given(case, key="arg0"):
    return data.load(case.inputs_file)[key]


def test_some_rows_are_as_small_as_the_sources_epsilon(capture, write):
    squares = (given(named(capture(write(rows(NORM), model())))["epsilon"]) ** 2).mean(1)
    assert ((squares > 1e-13) & (squares < 1e-11)).any() and (squares == 0).any()


def test_each_plain_argument_gets_another_value_where_that_changes_the_result(capture, write):
    launcher = """
    def scaled(x, negate=False, times=2, unused=7, mode="plain"):
        return launch(-x if negate else x) * (times if mode != "shifted" else 0.5)
    """
    captured = capture(f"{write(rows(), launcher)}:scaled", "f32[6,40]")
    probes = {c.name: [a.value for a in c.args[1:]] for c in captured.extents if c.args[1:]}
    assert probes == {
        "argument1": [True],
        "argument2": [False, 3],
        "argument4": [False, 2, 7, "shifted"],
        "arguments": [True, 3, 7, "shifted"],
    }


def test_a_default_is_varied_beside_a_keyword_that_is_given(capture, write):
    launcher = """
    def scaled(x, times=2.0, *, plus=1.0):
        return launch(x) * times + plus
    """
    captured = capture(f"{write(rows(), launcher)}:scaled", "f32[6,40]", "plus=3.0")
    assert named(captured)["argument_times"].kwargs["times"].value == 1.5


def test_an_option_that_only_an_annotation_names_is_tried(capture, write):
    launcher = """
    from typing import Literal

    def total(x, reduction: Literal["none", "mean", "sum"] = "none"):
        y = launch(x)
        return y if reduction == "none" else y.sum() / (y.numel() if reduction == "mean" else 1)
    """
    captured = capture(f"{write(rows(), launcher)}:total", "f32[6,40]")
    assert {c.args[1].value for c in captured.extents if c.args[1:]} == {"mean", "sum"}


@pytest.mark.parametrize("checks", ["SIZE_ON_THE_GPU", "OTHER_GRADIENT", "EXTENT_GRADIENT"])
def test_an_output_that_is_only_a_gpus_rounding_is_no_case(write, monkeypatch, checks):
    def with_noise(run):
        outputs = {key: value + 1e-7 for key, value in run.first.outputs.items()}
        return replace(run.first, outputs=outputs)

    monkeypatch.setattr(ReferenceRun, "answer", property(with_noise))
    example = required(
        load(Source(str(write(rows())), "launch")), CallInputs((torch.ones(2, 8),), {})
    )

    def admit(x):
        return input_validity.admitted(
            example, CallInputs((x,), {}), getattr(input_validity, checks)
        )

    assert admit(torch.ones(1, 8))
    with pytest.raises(input_validity.RejectedError, match="nothing but the rounding"):
        admit(torch.zeros(1, 8))


def test_a_limit_in_the_launcher_is_passed(capture, write):
    captured = capture(write(rows(), model(forward="launch(args[0].clamp(max=5e4))")))
    assert any((given(case) > 5e4).any() for case in captured.cases if "guard" in case.name)


def test_a_narrow_input_meets_its_nearest_value_to_a_limit(capture, write):
    line = "tl.store(out + at, tl.where(x > 27.3, 0.0, x), mask=live)"
    captured = capture(write(rows(line), model("[torch.randn(2, 16).half()]")))
    alike = (given(case) for case in captured.cases if "guard" in case.name)
    assert any((x == np.float16(27.3)).sum() > 1 for x in alike)


def test_a_count_in_the_launcher_is_made_zero(capture, write):
    forward = "launch(args[0]) / (args[1] != -100).sum().clamp(min=1)"
    inputs = "[torch.randn(6, 40), torch.randint(0, 40, (6,))]"
    labels = [given(c, "arg1") for c in capture(write(rows(), model(inputs, forward))).cases]
    assert any((each == -100).all() for each in labels)


def test_a_segment_is_emptied_although_no_guard_asks_for_it(capture, write):
    line = "tl.store(out + i * 8 + columns, (tl.load(slots + i + 1) - slot).to(tl.float32))"
    source = GATHER.format(line=line).replace("len(slots)", "len(slots) - 1")
    captured = capture(write(source, model("[torch.randn(12, 8), torch.arange(13) * 3]")))
    offsets = given(named(captured)["vacant"], "arg1")
    assert np.diff(offsets).min() == 0 and offsets[-1] == 36


def test_a_softmax_meets_left_padding_and_rows_that_lose_to_a_padded_zero(capture, write):
    source = rows(SOFTMAX).replace("mask=live)", "mask=live, other=-float('inf'))", 1)
    cases = named(capture(write(source, model())))
    padded, negative = given(cases["padded"]), given(cases["ragged_negative"])
    assert np.isneginf(padded[0, :-1]).all() and np.isfinite(padded[:, -1]).all()
    assert negative.max() < 0 and negative.shape[1] % 2
    assert cases["padded"].held_out and padded.shape[1] > 1000


def test_a_size_of_one_is_tried_where_only_that_takes_a_branch(capture, write):
    line = "tl.store(out + at, x / tl.where(n > 1, n - 1, 1), mask=live)"
    source = rows(line).replace("@triton.jit", "@triton.jit(do_not_specialize=['n'])")
    assert named(capture(write(source, model())))["single"].args[0].shape[1] == 1


@pytest.mark.parametrize("scale", ["1.0", "tl.max(tl.abs(x)) / 127.0"])
def test_a_source_that_rounds_meets_exact_halves(capture, write, scale):
    line = f"tl.store(out + at, libdevice.round(x / ({scale})), mask=live)"
    source = rows(line).replace("mask=live)", "mask=live, other=0.0)", 1)
    case = named(capture(write(source, model())))["halves"]
    x, rounded = given(case), data.load(case.reference_file)["out"]
    assert set(rounded[x == 2.5]) == {3} and set(rounded[x == -0.5]) == {-1}


def test_a_tie_that_the_last_bit_of_a_quotient_decides_is_left_out(capture, write):
    line = "tl.store(out + at, tl.floor(x * 41.0 / tl.full((), 41.0, tl.float32)), mask=live)"
    assert "halves" not in named(capture(write(rows(line), model())))


def test_the_backward_pass_meets_the_same_values(capture):
    cases = named(capture("tests/kernels/verdicts/rms_backward.py"))
    kinds = ("zeros", "ties", "tiny", "large", "negative", "epsilon", "argument1")
    assert all(cases[f"gradient_{kind}"].gradient for kind in kinds)
    assert cases["gradient_argument1"].args[1].value != 1e-6
