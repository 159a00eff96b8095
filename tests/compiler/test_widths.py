"""64-bit arithmetic is narrowed only where it addresses memory, however small the example is."""

import pytest

from max_evol.failure import FailureError

KERNEL = """
@triton.jit
def kernel(a_ptr, x_ptr, out_ptr, step, N: tl.constexpr):
    lanes = tl.arange(0, N)
    row = tl.program_id(0).to(tl.int64)
    a = tl.load(a_ptr + row * N + lanes).to(tl.int64)
    x = tl.load(x_ptr + row * N + lanes)
    y = {}
    tl.store(out_ptr + row * N + lanes, y)

def run(a, x, step):
    out = torch.empty_like(x)
    kernel[(x.shape[0],)](a, x, out, step, N=128)
    return out

def get_inputs():
    return [torch.randint(9, (2, 128), dtype=torch.int32), torch.randn(2, 128), 7]
"""
LINE = 11


@pytest.mark.parametrize(
    "value",
    [
        "x + (a * step).to(tl.float32)",
        "tl.where(a * step > 20, x, 0.0)",
        "tl.where(row * step % 5 == 0, x, 0.0)",
        "tl.load(x_ptr + a * step % N)",
    ],
    ids=["stored", "compared", "folded", "hashed index"],
)
def test_a_product_that_may_pass_32_bits_keeps_them(workbench, value):
    path = workbench.case_file(KERNEL.format(value))
    for target in ("gpu-triton", "gpu"):
        assert "REQUIRES_X64 = True" in workbench.text(path, target)
    with pytest.raises(FailureError, match="64-bit") as raised:
        workbench.text(path, "tpu")
    assert raised.value.failure.line == LINE


def test_dividing_an_index_needs_none(workbench):
    value = "tl.where(row * step // 3 > 1, tl.load(x_ptr + row * step + lanes), x)"
    assert "REQUIRES_X64" not in workbench.text(workbench.case_file(KERNEL.format(value)), "gpu")
    value = "tl.where(row * step // 3 > 1, 0.0, x)"
    assert "REQUIRES_X64" in workbench.text(workbench.case_file(KERNEL.format(value)), "gpu")


def test_an_offset_needs_none(workbench):
    path = workbench.case_file(KERNEL.format("x + a"))
    for target in ("gpu-triton", "gpu", "tpu"):
        assert "REQUIRES_X64" not in workbench.text(path, target)


LOOPS = """
@triton.jit
def kernel(x_ptr, out_ptr, n, N: tl.constexpr):
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, N)
    total, at, grown = tl.zeros((N,), tl.float32), row * n + lanes, row
    for first in range(row * n, row * n + n, N):
        total += tl.load(x_ptr + at)
        at += N
        grown *= 3
    tl.store(out_ptr + row * N + lanes, {})

def run(x):
    out = x.new_empty(len(x), 128)
    kernel[(len(x),)](x, out, x.shape[1], N=128)
    return out

def get_inputs():
    return [torch.randn(2, 256)]
"""


@pytest.mark.parametrize(("stored", "wide"), [("total", False), ("total + grown", True)])
def test_a_loops_bounds_and_carries_are_followed_apart(workbench, stored, wide):
    text = workbench.text(workbench.case_file(LOOPS.format(stored)), "gpu-triton")
    assert ("REQUIRES_X64" in text) == wide


def test_a_tiles_start_in_a_loop_that_runs_backward_needs_none(workbench):
    loop = "x\n    for i in range(step - 1, -1, -1):\n        y += step - i.to(tl.int64) * N"
    assert "REQUIRES_X64" not in workbench.text(workbench.case_file(KERNEL.format(loop)), "gpu")


INDICES = """
@triton.jit
def kernel(a_ptr, out_ptr, step, N: tl.constexpr):
    lanes = tl.arange(0, N)
    a = tl.load(a_ptr + lanes)
    tl.store(out_ptr + lanes, {})

def run(a, step):
    out = torch.empty_like(a)
    kernel[(1,)](a, out, step, N=128)
    return {}

def get_inputs():
    return [torch.randint({}, (128,)), 7]
"""


@pytest.mark.parametrize(
    ("stored", "returned", "limit", "wide"),
    [
        ("tl.where(a > 4, a, lanes)", "out.reshape(2, 64)", "9", False),
        ("a + a", "out", "9", True),
        ("lanes.to(tl.int64) + step", "out", "9", True),
        ("a", "out.sum()", "9", True),
        ("a", "out", "2**40", True),
        ("tl.cumsum(lanes.to(tl.int64), 0)", "out", "9", True),
        ("lanes.to(tl.int64) * lanes", "out", "9", True),
        ("a", "torch.ones(128).gather(0, out).long()", "9", True),
    ],
    ids=[
        "chosen",
        "added",
        "shifted",
        "summed on the host",
        "large",
        "positions summed",
        "squared",
        "floats",
    ],
)
def test_an_int64_result_needs_x64_unless_it_fits(workbench, stored, returned, limit, wide):
    path = workbench.case_file(INDICES.format(stored, returned, limit))
    assert workbench.program(path).needs_x64 == wide
