"""Wrong ports that ordinary inputs, and each guard taken alone, do not show."""

import functools

import pytest

from max_evol.tools.verify.ladder import LadderTimeouts
from tests.compiler.sampling import sampled
from tests.tools.verify.plausible import SOURCES
from tests.tools.verify.rig import VERDICTS, failure_of

FAULTS = [f"{name}.{fault}" for name, source in SOURCES.items() for fault in source.faults]


@functools.cache
def path_of(rig, name):
    return rig.write(SOURCES[name].text).path


@pytest.mark.slow
@pytest.mark.parametrize("name", SOURCES)
def test_the_right_port_passes_on_every_case(rig, name):
    path = path_of(rig, name)
    report = rig.ladder(path).verify(rig.write(rig.emit(path, probed=True)))
    capture = rig.capture(path)
    compared = {each.case for each in report.agreements}
    assert {case.name for case in (*capture.cases, *capture.extents)} <= compared


@pytest.mark.parametrize("fault", sampled(FAULTS, "two_tables.the_other_guard_wins"))
def test_a_wrong_one_fails(rig, fault):
    name, _, fault = fault.partition(".")
    (old, new), path = SOURCES[name].faults[fault], path_of(rig, name)
    assert old in SOURCES[name].text
    wrong = rig.emit(path, text=SOURCES[name].text.replace(old, new), probed=True)
    assert failure_of(rig.ladder(path).numerics, rig.write(wrong)).kind == "mismatch"


def test_a_port_that_loses_a_single_row_fails(rig):
    right = (VERDICTS / "softmax__good_masked.py").read_text()
    wrong = rig.write(f"{right}\ndef forward(x):\n    return softmax(x).squeeze()\n")
    failure = failure_of(rig.ladder(VERDICTS / "softmax.py").numerics, wrong)
    assert failure.evidence["case"] == "one_row"


@pytest.mark.slow
def test_a_port_that_hangs_only_in_a_held_out_case_fails(rig):
    spin = "    x += jax.lax.while_loop(lambda _: pl.num_programs(0) == 1, abs, 0.0)\n"
    right = (VERDICTS / "softmax__good_masked.py").read_text()
    ladder = rig.ladder(VERDICTS / "softmax.py", patience=LadderTimeouts(simulating_extents=30))
    if ladder.on_hardware:
        pytest.skip("it would hang the card")
    failure = failure_of(ladder.numerics, rig.write(right, ("    weight =", f"{spin}    weight =")))
    assert (failure.kind, failure.evidence["case"]) == ("timeout", "one_row")
