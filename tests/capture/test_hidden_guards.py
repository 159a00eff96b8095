"""Each edit of a source is a plausible wrong port of it, which some case must tell apart."""

from pathlib import Path

import numpy as np
import pytest

from max_evol.capture import data, replay, run
from max_evol.capture.call import CallInputs
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.capture.reference import required
from max_evol.tools.verify import outputs
from max_evol.tools.verify.tolerance import expectations

SOURCE = Path(__file__).parents[1] / "kernels/guards/hidden_guards.py"
EDITS = {
    "a sign that the example lacks": ("tl.abs(tl.load(w_ptr", "(tl.load(w_ptr"),
    "a limit on a parameter": ("(gain_ptr), 50.0)", "(gain_ptr), 1e30)"),
    "offsets that are all 0": ("tl.load(shift_ptr + row)", "0"),
    "a kernel's branch on a scalar": ("if heat == 0.0", "if False"),
    "a window past every row": ("col < reach", "col < 100_000"),
    "the launcher's branch on a scalar": ("if blend == 1.0", "if False"),
    "the last of three options": ('if mode == "half"', "if False"),
}


@pytest.fixture(scope="module")
def captured(tmp_path_factory):
    return run.capture(Source(str(SOURCE)), str(tmp_path_factory.mktemp("hidden")), 1)


def failing(captured, path):
    """Yield the forward cases at the example's size that another source fails."""
    loaded = load(Source(str(path)))
    cases = [c for c in outputs.checked_cases(captured) if c.args[0] == captured.cases[0].args[0]]
    for item in expectations([case for case in cases if not case.gradient]):
        found = required(loaded, CallInputs(*replay.torch_call(item.case))).first.outputs[item.key]
        if item.reference.compare(found.numpy(), item.tolerance).problem:
            yield item.case.name


def test_the_source_itself_fails_no_case(captured):
    assert not list(failing(captured, SOURCE))


@pytest.mark.parametrize("fault", EDITS)
def test_a_case_shows_the_fault(captured, tmp_path, fault):
    old, new = EDITS[fault]
    assert old in SOURCE.read_text()
    (tmp_path / "edited.py").write_text(SOURCE.read_text().replace(old, new))
    assert next(failing(captured, tmp_path / "edited.py"), None)


def test_a_clip_of_the_incoming_gradient_is_passed_on_both_sides(captured):
    (case,) = (case for case in captured.extents if case.name == "gradient_steep")
    gradient = data.load(case.reference_file)[outputs.labelled(case)["output['grad_arg0']"].key]
    assert (np.min(gradient), np.max(gradient)) == (-20, 30)
