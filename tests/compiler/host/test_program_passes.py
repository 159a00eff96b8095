"""Work between kernels: what is removed, what must stay, and that the port is right either way.

The simulator poisons an unfilled array, so a fill or a copy that was wrongly dropped shows.
"""

import re
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from max_evol.capture import tensors
from max_evol.capture.call import CallInputs, call
from max_evol.capture.cases import outline
from max_evol.capture.launch import Launches
from max_evol.capture.load import load
from max_evol.capture.records import Source
from max_evol.compiler.ir.program import launches
from tests.compiler.host.harness import ported, traced
from tests.compiler.simulated import simulate

SOURCE = """
import torch
import triton
import triton.language as tl

@triton.jit
def kernel(x_ptr, y_ptr, m, n, B: tl.constexpr):
    pid, lanes = tl.program_id(0), tl.arange(0, B)
{body}

def run(x):
    m, n = x.shape[0], x.shape[-1]
    y = {output}
    kernel[({grid},)](x, y, m, n, {block})
    return {result}
"""
ROW = "at = pid * n + lanes\n"
COPY = "tl.store(y_ptr + at, tl.load(x_ptr + at, {0}) + 1, {0})"
DOUBLE = "tl.store(y_ptr + at, tl.load(y_ptr + at, {0}) * 2, {0})"
LOOP = "for i in range(0, n, B):\n    at = pid * n + i + lanes\n    "
SHAPES = [(6, 8), (5, 7), (1, 3), (9, 20)]


def made(
    folder,
    body,
    output,
    grid="m",
    block="triton.next_power_of_2(n)",
    result="y",
    shape=None,
    dtype=None,
):
    path = folder / f"{folder.name}.py"
    parts = {"output": output, "grid": grid, "block": block, "result": result}
    path.write_text(SOURCE.format(body=textwrap.indent(body, "    "), **parts))
    source = Source(str(path), "run")
    return source, traced(source, [torch.ones(shape or SHAPES[0], dtype=dtype)])


def assert_right(source, program, shapes=SHAPES, dtype=None):
    port = ported(program)
    for shape in shapes:
        inputs = CallInputs(
            (torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)),), {}
        )
        case, found = outline("case", "given", 0, inputs)
        got = simulate(port, case, {key: tensors.to_numpy(each) for key, each in found.items()})
        want = call(load(source), inputs, Launches()).outputs
        for a, b in zip(got.values(), want.values(), strict=True):
            np.testing.assert_allclose(a, b.float().numpy(), 1e-6, err_msg=str(shape))


def is_unfilled(program, shape=SHAPES[0]):
    """Whether the kernel's output starts as nothing, at this shape."""
    text = str(jax.make_jaxpr(ported(program).forward)(jnp.ones(shape)))
    return "input_output_aliases=()" in text or "empty[" in text


FILLS = {
    "rows": (True, ROW + COPY.format("lanes < n"), {}),
    "flat": (
        True,
        "at = pid * B + lanes\n" + COPY.format("at < m * n"),
        {"grid": "triton.cdiv(m * n, 16)", "block": 16},
    ),
    "loop": (True, LOOP + COPY.format("i + lanes < n"), {"block": 4}),
    "grid_stride": (
        True,
        "for row in range(pid, m, 2):\n    at = row * n + lanes\n    " + COPY.format("lanes < n"),
        {"grid": 2},
    ),
    "divided_id": (
        True,
        "at = (pid % m) * n + pid // m\ntl.store(y_ptr + at, tl.load(x_ptr + pid))",
        {"grid": "m * n"},
    ),
    "both_sides": (
        True,
        f"{ROW}if tl.load(x_ptr + pid) > 0:\n    {COPY.format('lanes < n')}\nelse:\n"
        "    tl.store(y_ptr + at, 3.0, lanes < n)",
        {},
    ),
    # These cover the example's array, and leave a gap at other sizes.
    "halves": (
        True,
        f"{ROW}{COPY.format('lanes < n // 2')}\nat += n // 2\n{COPY.format('lanes < n // 2')}",
        {},
    ),
    "short_tile": (True, ROW + COPY.format("lanes < n"), {"block": 8}),
    "short_grid": (True, ROW + COPY.format("lanes < n"), {"grid": "max(m // 2 * 2, 1)"}),
    "one_side": (
        False,
        f"{ROW}if tl.load(x_ptr + pid) > 0:\n    {COPY.format('lanes < n')}",
        {},
    ),
    "other_rows": (
        False,
        f"{ROW}if tl.load(x_ptr + pid) > 0:\n    {COPY.format('lanes < n')}\nelse:\n"
        "    tl.store(y_ptr + (m - 1 - pid) * n + lanes, 3.0, (lanes < n) & (m > 99))",
        {},
    ),
    "triangle": (False, ROW + COPY.format("(lanes < n) & (lanes <= pid)"), {}),
    "late_start": (False, ROW + COPY.format("(lanes < n) & (lanes >= 1)"), {}),
    "early_return": (False, f"{ROW}if pid >= m - 1:\n    return\n{COPY.format('lanes < n')}", {}),
    "gaps": (False, "at = pid * n + 2 * lanes\n" + COPY.format("2 * lanes < n"), {}),
    "diagonal": (
        False,
        "at = lanes * n + lanes\n" + COPY.format("(lanes < n) & (lanes < m)"),
        {"grid": 1},
    ),
    "data_mask": (
        False,
        ROW + "x = tl.load(x_ptr + at, lanes < n, 0.0)\ntl.store(y_ptr + at, x, x > 0)",
        {},
    ),
    "accumulated": (False, ROW + DOUBLE.format("lanes < n"), {}),
    "atomic": (False, ROW + "tl.atomic_add(y_ptr + at, 1.0, lanes < n)", {}),
}


@pytest.mark.parametrize("name", FILLS)
def test_a_fill_goes_only_if_it_is_overwritten(tmp_path, name):
    dropped, body, options = FILLS[name]
    source, program = made(tmp_path, body, "torch.full_like(x, 5.0)", **options)
    assert is_unfilled(program) == dropped
    assert_right(source, program, SHAPES if dropped else SHAPES[:1])


COPIES = {
    "rows": (True, ROW + DOUBLE.format("lanes < n"), {}),
    "loop": (True, LOOP + DOUBLE.format("i + lanes < n"), {"block": 4}),
    "short_tile": (True, ROW + DOUBLE.format("lanes < n"), {"block": 8}),
    "twice": (False, ROW + "\n".join([DOUBLE.format("lanes < n")] * 2), {}),
    "repeated": (False, ROW + "for _ in range(m):\n    " + DOUBLE.format("lanes < n"), {}),
    "recurrence": (
        False,
        "for i in range(n):\n    at = pid * n + i\n"
        "    tl.store(y_ptr + at, tl.load(y_ptr + at) + tl.load(y_ptr + at - 1, i > 0, 0.0))",
        {},
    ),
    "looks_ahead": (
        True,
        "for i in range(n):\n    at = pid * n + i\n"
        "    tl.store(y_ptr + at, tl.load(y_ptr + at) + tl.load(y_ptr + at + 1, i < n - 1, 0.0))",
        {},
    ),
    "part": (False, ROW + DOUBLE.format("lanes < n - 1"), {}),
}


@pytest.mark.parametrize("name", COPIES)
def test_a_copy_goes_only_if_no_load_needs_it(tmp_path, name):
    dropped, body, options = COPIES[name]
    source, program = made(tmp_path, body, "x.clone()", **options)
    assert is_unfilled(program) == dropped
    assert_right(source, program, SHAPES if dropped else SHAPES[:1])


def test_an_argument_that_the_source_writes_stays_in_place(tmp_path):
    _, program = made(tmp_path, ROW + DOUBLE.format("lanes < n"), "x")
    assert not is_unfilled(program)


SWAPPED = "x.transpose(0, 1).contiguous()"
NUMBERED = (
    "at = pid * n + lanes\ntl.store(y_ptr + at, tl.load({} + at, lanes < n) + pid, lanes < n)"
)


@pytest.mark.parametrize(
    ("read", "output", "result"),
    [
        ("y_ptr", SWAPPED, "y.transpose(0, 1)"),
        ("x_ptr", "torch.empty_like(x)", "y.permute(1, 2, 0, 3)"),
        ("x_ptr", "torch.empty_like(x); x = x.permute(2, 0, 1, 3).contiguous()", "y"),
    ],
)
def test_a_transpose_becomes_part_of_the_accesses(tmp_path, read, output, result):
    shapes = [(2, 3, 4, 8), (3, 2, 5, 6)]
    body, grid = NUMBERED.format(read), "x.numel() // n"
    source, program = made(tmp_path, body, output, grid, result=result, shape=shapes[0])
    assert ".transpose(" not in ported(program).text
    assert_right(source, program, shapes)


def test_a_transpose_stays_where_a_tile_crosses_rows(tmp_path):
    body = "at = pid * B + lanes\ntl.store(y_ptr + at, tl.load(y_ptr + at) + pid)"
    options = {"result": "y.transpose(0, 1)", "shape": (2, 3, 4)}
    source, program = made(tmp_path, body, SWAPPED, "x.numel() // 8", 8, **options)
    assert ".transpose(" in ported(program).text
    assert_right(source, program, [(2, 3, 4)])


def test_an_output_that_is_proved_whole_needs_no_test(tmp_path):
    _, program = made(tmp_path, ROW + COPY.format("lanes < n"), "torch.zeros_like(x)")
    assert launches(program)[0].args["y_ptr"].fresh
    assert "jnp.zeros" not in ported(program).text


@pytest.mark.parametrize(("result", "casts"), [("y.half()", 0), ("y.half() + y", 1)])
def test_a_cast_becomes_part_of_the_accesses(tmp_path, result, casts):
    # The masked lanes count, and their value does not fit 16 bits.
    body = ROW + "x = tl.load(x_ptr + at, lanes < n, 1e6)\n"
    body += "tl.store(y_ptr + at, x + tl.max(x) / 1e6, lanes < n)"
    output = "torch.empty(m, n, device=x.device); x = x.float()"
    source, program = made(tmp_path, body, output, result=result, dtype=torch.float16)
    tensors = launches(program)[0].tensors()
    assert [tensors[name].dtype for name in ("x_ptr", "y_ptr")].count("float32") == casts
    assert_right(source, program, dtype=torch.float16)


# The masked lanes count, and take no part in the host's arithmetic.
SHIFTED = ROW + "x = tl.load(x_ptr + at, lanes < n, 3)\n"
SHIFTED += "tl.store(y_ptr + at, x + tl.max(x), lanes < n)"


@pytest.mark.parametrize(
    ("before", "result", "left"),
    [
        ("x = 1 - x * 0.3", "y / 3", ""),
        ("x = x * n**-0.5; x = -x", "(y * 0.5).float()", ""),
        ("x = x.float() / 7; x = x - 2", "y", ""),
        ("x = x * 0.5; x = x - 2", "y", ""),
        ("z = x = x * 0.3", "y + z", "* 0.3"),
        ("pass", "y * 0.3 + y", "* 0.3"),
        ("pass", "torch.exp(y * 0.25)", "* 0.25"),
        ("x = x * x", "y", "x * x"),
    ],
)
def test_arithmetic_with_numbers_becomes_part_of_the_accesses(tmp_path, before, result, left):
    output = f"torch.empty_like(x); {before}"
    source, program = made(tmp_path, SHIFTED, output, result=result, dtype=torch.float16)
    port = ported(program)
    launcher = port.text.partition("\ndef run(")[2].partition("\n\n\n")[0].partition("launch_")
    computed = re.findall(r".* [-+*/] .*", launcher[0].rpartition("x.shape")[2] + launcher[2])
    assert any(left in line for line in computed) if left else computed == []
    if "exp" not in result:  # which may differ in its last bit
        assert_right(source, program, dtype=torch.float16)


def test_a_factor_that_changes_before_the_launch_is_not_the_later_one(tmp_path):
    output = "torch.empty_like(x); s = n**-0.5; x = x * s; s = s * m; x = x + s"
    source, program = made(tmp_path, SHIFTED, output, result="y * (s := s + 1)")
    assert_right(source, program)


def test_a_loop_of_products_keeps_its_operands_as_they_are(tmp_path):
    body = "at, acc = lanes[:, None] * n + lanes[None, :], tl.zeros((B, B), tl.float32)\n"
    body += "for i in range(0, n, B):\n    x = tl.load(x_ptr + at + i)\n    acc += tl.dot(x, x)\n"
    body += "tl.store(y_ptr + at, acc)"
    _, program = made(tmp_path, body, "torch.empty_like(x); x = x * 0.3", 1, 16, shape=(16, 16))
    assert "x * 0.3" in ported(program).text.partition("\ndef run(")[2]
