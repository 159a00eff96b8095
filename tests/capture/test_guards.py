"""The cases that a source's own guards ask for, and what is said of those that none reaches."""

import numpy as np
import pytest

from max_evol.capture import data
from max_evol.tools.report import coverage
from max_evol.tools.verify import outputs
from tests.capture.test_cases import model, rows

GATHER = """
    @triton.jit
    def kernel(table, slots, out):
        i, columns = tl.program_id(0), tl.arange(0, 8)
        slot = tl.load(slots + i)
        {line}

    def launch(table, slots):
        out = torch.zeros_like(table)
        kernel[(len(slots),)](table, slots, out)
        return out
    """
SLOTS = "[torch.randn(12, 8), torch.randperm(12)]"
COPY = "tl.load(table + i * 8 + columns)"


def found(captured, key):
    return [data.load(c.inputs_file)[key] for c in captured.cases if c.name.startswith("guard")]


def measured(captured):
    names = {case.name for case in (*captured.cases, *captured.extents)}
    return coverage.measure(captured.sides, names)


def test_a_slot_of_minus_one_is_tried_and_no_slot_is_shared(capture, write):
    line = f"tl.store(out + slot * 8 + columns, {COPY}, mask=slot >= 0)"
    captured = capture(write(GATHER.format(line=line), model(SLOTS)))
    assert any((slots == -1).any() for slots in found(captured, "arg1"))
    for slots in found(captured, "arg1"):  # two stores to one row would race
        assert len(set(slots[slots >= 0])) == (slots >= 0).sum()
    assert not measured(captured).unreached


def test_atomics_are_made_to_collide(capture, write):
    line = f"tl.atomic_add(out + slot * 8 + columns, {COPY})"
    captured = capture(write(GATHER.format(line=line), model(SLOTS)))
    assert any(len(set(slots)) < len(slots) for slots in found(captured, "arg1"))
    assert all(slots.min() >= 0 for slots in found(captured, "arg1"))


def test_values_pass_a_limit_that_no_usual_case_does(capture, write):
    captured = capture(write(rows("tl.store(out + at, tl.minimum(x, 3e4), mask=live)"), model()))
    assert any((x > 3e4).any() for x in found(captured, "arg0"))


def test_the_line_of_a_side_that_nothing_reaches_is_named(capture, write):
    line = "tl.store(out + at, tl.where(tl.abs(x) < -1, 0.0, x), mask=live)"
    path = write(rows(line), model())
    covered = measured(capture(path))
    number = next(n for n, text in enumerate(path.read_text().split("\n"), 1) if line in text)
    assert [(s.line, s.guard, s.side) for s in covered.unreached] == [(number, "where", "true")]
    assert covered.reached == covered.sides - 1
    assert f"{path.name}:{number}." in list(coverage.notes(covered))[1]


def test_a_loop_over_very_large_tiles_makes_a_second_pass(capture, write):
    line = "for at in range(0, n, 32768): tl.store(out + tl.program_id(0) * n + i, x, mask=live)"
    captured = capture(write(rows(line), model()))
    assert [case.name for case in captured.extents] == ["longer", "one_row"]
    assert not measured(captured).unreached


def test_each_axis_reaches_the_benchmarks_extent(capture, write):
    bench = "\ndef get_bench_inputs():\n    return [torch.randn(3000, 50000)]\n"
    captured = capture(write(rows(), model(), bench))
    shapes = np.array([case.args[0].shape for case in captured.extents])
    assert shapes.max(0).tolist() == [3000, 50000]
    assert shapes.prod(1).max() < 3000 * 200
    assert not outputs.short_of(captured.bench, outputs.checked_cases(captured))
    (note,) = outputs.short_of(captured.bench, captured.cases[:1])
    assert "axis 1 of arg0 past 40 (the benchmark has 50,000)" in note


@pytest.mark.parametrize(
    ("bounds", "defined"), [("x * 0 - 1, 2.0", lambda x: x == x), ("x, 0.5", lambda x: x <= 0.5)]
)
def test_a_clamp_with_its_bounds_out_of_order_is_not_compared(capture, write, bounds, defined):
    line = f"tl.store(out + at, tl.clamp(x * 2, {bounds}), mask=live)"
    example = capture(write(rows(line), model())).cases[0]
    compared = data.load(example.reference_file).get("out.defined", True)
    assert (compared == defined(data.load(example.inputs_file)["arg0"])).all()


def test_two_sizes_that_lengthen_one_axis_give_two_cases(capture, write):
    inputs = "[torch.cat([torch.randn(3, 40), torch.randn(5, 40)])]"
    bench = "def get_bench_inputs():\n    return [torch.randn(3000, 40)]\n"
    cases = capture(write(rows(), model(inputs), bench)).extents
    shapes = {c.name: data.load(c.inputs_file)["arg0"].shape for c in cases}
    assert {"extent0_0", "extent0_0_2"} <= shapes.keys()
    assert all(shapes[case.name] == case.args[0].shape for case in cases)
