"""The search for differences between the evaluator and a card, in `fuzz.py`."""

from dataclasses import replace

import numpy as np

from max_evol.capture.ttir.state import Mode
from tests.capture.compiled import fuzz, generated


def test_an_answer_that_is_not_the_evaluators_is_reported_unless_it_is_undefined(tmp_path):
    kernel = replace(generated.kernel(7), results=["a + b", "a - b", "i // (j * 0)"])
    function = kernel.load(tmp_path)
    answers = fuzz.evaluated(kernel, function, Mode())
    assert fuzz.differences(kernel, function, answers) == []
    answers["results"].view(np.int32).reshape(3, -1)[1:, 5] = 12345
    (line,) = fuzz.differences(kernel, function, answers)
    assert "a - b, 1 times" in line
