"""The search for differences between the evaluator and a card, in `fuzz.py`."""

from dataclasses import replace

import numpy as np
import pytest

from max_evol.capture.ttir.state import Mode
from tests.capture.compiled import compare, fuzz, generated


def test_an_answer_that_is_not_the_evaluators_is_reported_unless_it_is_undefined(tmp_path):
    kernel = replace(generated.kernel(7), results=["a + b", "a - b", "i // (j * 0)"])
    function = kernel.load(tmp_path)
    answers = fuzz.evaluated(kernel, function, Mode())
    assert fuzz.differences(kernel, function, answers) == []
    answers["results"].view(np.int32).reshape(3, -1)[1:, 5] = 12345
    (line,) = fuzz.differences(kernel, function, answers)
    assert "a - b, 1 times" in line


# Each is the kernel of a seed, with an expression on which an H200 and the evaluator differed.
LEFT_OPEN = {
    "the sign of a NaN in float64": (
        228,
        "tl.clamp(tl.maximum(b, a, ALL).to(tl.float32), -1.0, 1.0)",
    ),
    "the negative of the least int16": (201, "j >= -j"),
    "its absolute value": (131, "tl.abs(i).to(tl.int32) > 0"),
    "a constant that no integer holds": (242, "tl.where(i > 0, 1.0, float('-inf')).to(tl.int32)"),
}


@pytest.mark.parametrize("case", LEFT_OPEN)
def test_what_the_card_does_not_settle_changes_in_a_contrary_run(case, tmp_path):
    seed, expression = LEFT_OPEN[case]
    kernel = replace(generated.kernel(seed), results=[expression])
    function = kernel.load(tmp_path)
    runs = (fuzz.evaluated(kernel, function, mode) for mode in (Mode(), Mode(contrary=True)))
    usual, contrary = (compare.outputs(kernel, run)[0][1] for run in runs)
    assert 0 < (usual != contrary).float().mean() < 0.6
