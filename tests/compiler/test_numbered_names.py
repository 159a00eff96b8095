"""Variables that differ only by a number are written once or named apart, and mean the same."""

import ast
import textwrap

import numpy as np
import pytest

from max_evol.compiler.emit.tidy.numbered import name_numbered
from max_evol.compiler.emit.tidy.repeats import write_once
from max_evol.compiler.emit.trees import written
from max_evol.compiler.notes import with_new_names


def functions(text):
    return {each.name: each for each in ast.parse(textwrap.dedent(text)).body}


def result(trees, *args):
    names = {
        "_arange": lambda shape, axis=0: np.indices(shape)[axis],
        "_saving": lambda pullback, **saved: pullback(**saved),
    }
    exec("\n".join(map(written, trees.values())), names)
    return repr(names["f"](*args))


def once(*lines):
    """Tidy a kernel, see that it gives what it gave, and return its text."""
    trees = functions("\n    ".join(["def f(n, cell):", *lines]))
    before = result(trees, 5, [1])
    write_once(trees["f"])
    assert result(trees, 5, [1]) == before
    return written(trees["f"])


def test_a_repeated_assignment_goes():
    assert "slot_2" not in once("slot = max(n, 2)", "slot_2 = max(n, 2)", "return slot, slot_2")


@pytest.mark.parametrize(
    "lines",
    [
        ["slot = n + 1", "n = 0", "slot_2 = n + 1"],
        ["slot = n + 1", "slot_2 = n + 1", "slot = 0"],
        ["slot = cell[0]", "cell[0] = 7", "slot_2 = cell[0]"],
        ["slot = n + 1", "slot_2 = n + 1", "def g(slot): return slot_2", "slot_2 = g(0)"],
        ["slot = n + 1", "slot_2 = n + 1", "n = (lambda slot: slot_2)(0)"],
        ["slot = n + 1", "slot_2 = n + 1", "cell = (lambda slot: slot_2)(0)"],
    ],
)
def test_one_that_could_differ_stays(lines):
    assert "slot_2 = " in once(*lines, "return slot, slot_2, n, cell")


ROWS = [
    "rows = n + _arange((2, 3), 0)",
    "rows_2 = n + _arange((2, 4), 0)",
    "rows_3 = n + _arange((3, 2), 1)",
    *(f"live{end} = rows{end} < 6" for end in ("", "_2", "_3")),
]


def test_the_forms_of_an_index_vector_are_one_function():
    text = once(*ROWS, "def g(): return rows_2, live_3", "return g(), rows, live, live_2")
    assert "_2" not in text and "_3" not in text
    assert "return rows(shape, axis) < 6" in text
    assert "live((3, 2), 1)" in text


@pytest.mark.parametrize(
    "lines",
    [
        ["n = 0", "other = rows_2"],
        ["def g(rows): return rows + rows_2", "other = g(1)"],
        ["def g():", "    rows_2 = 9", "    return rows_2", "other = g()"],
    ],
)
def test_no_variable_is_captured_or_read_late(lines):
    once(*ROWS, *lines, "return other, rows, rows_2, rows_3, live, live_2, live_3")


HOSTS = """
def backward(*, K, K_2, x_2):
    return K, K_2, x_2.shape

def f(q, k, x):
    K = q.shape[1]
    H_2, K_2 = k.shape
    x_2 = x.reshape(-1, K)
    tile_1, tile_2 = x.shape[0], x.shape[1]
    if H_2 == 0:
        raise ValueError("f was ported for H_2 != 0 only")
    return H_2, tile_1, tile_2, x.shape, _saving(backward, K=K, K_2=K_2, x_2=x_2)
"""


def test_host_variables_are_named_for_what_they_hold():
    trees, args = functions(HOSTS), (np.ones((1, 2)), np.ones((3, 4)), np.ones((2, 3, 2)))
    before = result(trees, *args)
    renamed = name_numbered(trees, ["backward"])
    assert result(trees, *args) == before
    assert "def backward(*, K, K_of_k, x_2d):" in written(trees["backward"])
    assert "H, K_of_k = k.shape" in (text := written(trees["f"]))
    assert "tile_2" in text and "ported for H != 0" in text
    note = "f is specialised on {} != 0, because of a_2.py:3."
    assert with_new_names(note.format("H_2"), renamed) == note.format("H")
