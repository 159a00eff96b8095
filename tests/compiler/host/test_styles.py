import inspect
import math
import sys

import numpy as np
import pytest
import torch
import triton

from max_evol import wire
from max_evol.capture.records import Source
from max_evol.compiler.ir import static
from max_evol.compiler.ir.program import Branch, Program, launches
from max_evol.failure import FailureError
from tests.compiler.host.harness import assert_matches_source, ported, run, traced
from tests.kernels.launchers import styles


def source(name):
    return Source(styles.__name__, name)


def r(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def labels(count):
    return torch.arange(count) % 3 - 1


# Each row is (the calls that are traced, calls at other sizes that the port must get right).
STYLES = {
    "row_mean": ([[r(2, 3, 10)]], [[r(1, 2, 600)]]),
    "sized_by_python": ([[r(4, 5)]], [[r(900, 3)]]),
    "sized_by_numpy": ([[r(4, 5)]], [[r(9, 30)]]),
    "doubling": ([[r(3, 40)]], [[r(2, 5)], [r(2, 300)]]),
    "two_stage": ([[r(3, 20)], [r(3, 70)]], [[r(2, 32)], [r(5, 33)]]),
    "padded": ([[r(3, 20)], [r(3, 32)]], [[r(2, 7)], [r(2, 16)]]),
    "through_views": ([[r(4, 7), r(5, 4)]], [[r(3, 10), r(6, 3)]]),
    "same_twice": ([[r(3, 5)]], [[r(2, 9)]]),
    "halves": ([[r(3, 6)]], [[r(2, 10)]]),
    "flattened_in_place": ([[r(3, 5)]], [[r(9, 9)]]),
    "alias_then_write": ([[r(3, 5)]], [[r(9, 9)]]),
    "in_memory_order": ([[r(3, 5)]], [[r(4, 9)]]),
    "column_major": ([[r(3, 5).t()]], [[r(4, 9).t()]]),
    "chunked": ([[r(10, 3)]], [[r(12, 5)], [r(9, 2)]]),
    "by_count": ([[r(6, 3), labels(6)]], [[r(8, 9), labels(8)], [r(1, 2), labels(1)]]),
    "each_option": ([[r(3, 5), r(5)]], [[r(2, 7), r(7)]]),
    "objects": ([[[r(4), r(4)], {"scale": 2.0}]], [[[r(7), r(1)], {"scale": -3.0}]]),
    "cached": ([[r(2, 3)]], [[r(5, 3)]]),
    "tuned_total": ([[r(40)]], [[r(100)]]),
    "grid_by_config": ([[r(40)]], [[r(9)], [r(200)]]),
    "by_occupancy": ([[r(3, 5)]], [[r(20, 9)]]),
    "stretched": ([[r(8), r(8)], [r(8), r(1)]], [[r(16), r(16)], [r(4), r(1)]]),
    "merged_heads": ([[r(1, 1, 4, 8)]], [[r(2, 3, 5, 4)]]),
    "through_an_operator": ([[r(4)]], [[r(70)]]),
    "layers": ([[r(2, 5)]], [[r(7, 5)]]),
}


@pytest.mark.parametrize("name", STYLES)
def test_a_port_is_right_at_sizes_that_were_not_traced(name):
    calls, others = STYLES[name]
    program = wire.loads(Program, wire.dumps(traced(source(name), *calls)))
    port = ported(program)
    for args in others:
        assert_matches_source(port, source(name), args)


def test_a_launcher_keeps_its_name_its_arguments_and_its_words():
    port = ported(traced(source("optional"), [r(3, 5)]))
    parameters = inspect.signature(port.scaled).parameters
    assert {name: p.default for name, p in parameters.items()} == {
        "x": inspect.Parameter.empty,
        "scale": 2.0,
        "config": None,
    }
    assert port.scaled.__doc__ == "Multiplies x by a number."
    assert "n = x.size" in port.text
    assert port.forward is port.optional


def test_a_launcher_that_is_passed_a_view_is_defined_too_and_the_launch_reads_the_storage():
    program = traced(source("through_views"), [r(4, 7), r(5, 4)])
    alone, inside = launches(program)
    assert [function.name for function in program.functions] == ["add_into", "through_views"]
    assert "bench" in inside.hints and "bench" not in alone.hints
    odd = inside.args["y_ptr"]
    assert (odd.buffer, odd.offset, odd.strides[1]) == ("out", 1, 2)
    assert any("not add_into itself" in note for note in program.notes)


@pytest.mark.parametrize(
    ("name", "example", "args", "error", "words"),
    [
        (
            "scaled",
            [r(3)],
            [r(3).half()],
            TypeError,
            r"x was ported as a 1-D float32.*float16\[3\]",
        ),
        ("scaled", [r(3)], [r(3, 2)], TypeError, "1-D"),
        ("scaled", [r(3), 2], [r(3), 0.5], TypeError, "scale was ported as a Python int"),
        ("optional", [r(3)], [r(3), r(3)], ValueError, "bias was ported as None only"),
        ("optional", [r(3)], [r(3), None, True], ValueError, "negate was ported as False only"),
        ("optional", [r(3), r(3)], [r(3)], TypeError, "got None"),
        (
            "row_mean",
            [r(2, 9)],
            [r(1, 5000)],
            RuntimeError,
            '^5000 is "too wide" {for} one block\n',
        ),
        ("sized_by_python", [r(4, 5)], [r(4, 4)], ValueError, r"x.shape\[-1\] in {3, 5, 7}"),
        ("two_stage", [r(3, 20)], [r(3, 33)], ValueError, r"cols <= 32 only \(see styles.py:"),
        ("chunked", [r(10, 3)], [r(13, 3)], ValueError, "== 3 only"),
        ("tuned_total", [r(40)], [r(7)], ValueError, "early_config_prune rejects"),
        ("by_table", [r(5)], [r(6)], ValueError, "== 5 only"),
    ],
)
def test_what_a_port_is_specialised_on_it_checks(name, example, args, error, words):
    port = ported(traced(source(name), example))
    with pytest.raises(error, match=words):
        run(port, args)


def test_sizes_that_choose_only_numbers_share_one_launch():
    program = traced(source("row_mean"), [r(2, 10)], bench=[r(2, 3000)])
    (launch,) = launches(program)
    assert launch.hints["bench"]["cols"] == 3000
    warps = [static.evaluate(launch.options["num_warps"], {"cols": n}) for n in (256, 257, 1025)]
    assert warps == [4, 8, 16]
    assert [static.evaluate(fact, {"cols": 4097}) for fact in launch.facts] == [False]


def test_the_benchmark_sizes_get_their_own_branch():
    program = traced(source("two_stage"), [r(3, 20)], bench=[r(3, 70)])
    assert any(isinstance(statement, Branch) for statement in program.functions[0].body)
    assert [list(launch.hints) for launch in launches(program)] == [["given0"], ["bench"]]
    (note,) = program.notes
    assert "Only the benchmark sizes reach one launch of partial_sum_kernel" in note


def test_best_config_follows_the_ports_config():
    port, x = ported(traced(source("by_best_config"), [r(40)])), np.ones(40, np.float32)
    for block in (16, 128):
        assert (port.forward(x, config=port.Config(BLOCK=block)) == 2 * block).all()


def test_tuned_values_are_symbols_and_pruned_configs_are_left_out():
    _, total = sorted(launches(traced(source("tuned_total"), [r(40)])), key=lambda x: x.prefix)
    assert total.args["BLOCK"].value == static.Sym("config.total_BLOCK")
    assert [config["BLOCK"] for config in total.configs] == [16, 32]
    assert total.args["out_ptr"].fill == 0
    assert "num_warps" not in repr(total.facts)  # which a `Config` need not have


def test_a_pruner_that_clamps_a_tile_clamps_the_ports():
    program = traced(source("clamped_total"), [r(32)])
    block = launches(program)[0].args["BLOCK"].value
    assert str(static.code(block)) == "min(config.BLOCK, n)"
    for n in (16, 256):
        assert_matches_source(ported(program), source("clamped_total"), [r(n)])


def test_where_symbols_fail_the_port_takes_the_traced_sizes_and_says_so():
    program = traced(source("by_exact_type"), [r(5)], [r(7)])
    assert "only the sizes" in program.notes[0]
    port = ported(program)
    assert_matches_source(port, source("by_exact_type"), [r(7)])
    with pytest.raises(ValueError, match="ported for"):
        run(port, [r(6)])


def test_a_check_of_the_data_is_left_out_with_a_note():
    program = traced(source("by_count"), [r(6, 3), labels(6)])
    assert any("check of a tensor's values" in note for note in program.notes)
    assert not program.needs_x64


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("data_sized", "size depends on a tensor's values"),
        ("data_branch", "branch depends on a tensor's values"),
        ("unknown_operation", "`linalg_inv` is not supported"),
        ("masked", "boolean mask"),
        ("by_address", "has no address"),
        ("noisy", "random numbers"),
    ],
)
def test_what_cannot_be_ported_is_refused_at_its_line(name, words):
    with pytest.raises(FailureError, match=words) as caught:
        traced(source(name), [r(4, 4)])
    failure = caught.value.failure
    line = getattr(styles, name).__code__.co_firstlineno + 1
    assert (failure.kind, failure.file, failure.line) == ("unsupported", styles.__file__, line)


def test_a_write_to_a_global_tensor_is_refused():
    with pytest.raises(FailureError, match="outlives the call"):
        traced(source("stateful"), [r(4, 4)])


def test_tracing_leaves_nothing_behind():
    def state():
        replaced = torch.empty, math.sqrt, triton.cdiv, styles.scaled.__code__, sys.getprofile()
        return replaced, {name: id(value) for name, value in vars(styles).items()}

    styles.POSITIONS.clear()
    before = state()
    traced(source("cached"), [r(2, 3)])
    with pytest.raises(FailureError):
        traced(source("data_sized"), [r(4, 4)])
    assert state() == before
    assert not styles.POSITIONS
