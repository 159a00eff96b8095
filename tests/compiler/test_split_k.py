"""A long sum is shared out among more programs, and a loop that is more than a sum is not."""

import runpy
from pathlib import Path

import pytest

from max_evol.capture.records import Source
from max_evol.compiler import build
from max_evol.compiler.backends.mosaic_gpu.split_k import split_reduction
from max_evol.compiler.ir.program import launches
from tests.compiler.conftest import HEAD, TAIL
from tests.compiler.host.harness import traced

slow = pytest.mark.slow
LORA, BIAS = (f"examples/rewriting/{name}_gradient.py" for name in ("lora", "bias"))
KERNEL = """
@triton.jit
def kernel(x_ptr, counts_ptr, out_ptr, N: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, N)
    count = tl.load(counts_ptr + row)
    if count == 2:
        return
    at, total, other = x_ptr + N + lanes, tl.full((N,), 5.0, tl.float32), 0.0
    for i in range(1, count):
        x = tl.load(at)
        total += x * (row + i)
        {}
        at += N
    tl.store(out_ptr + row * N + lanes, tl.maximum(total, other))

def run(x, counts):
    out = x.new_ones(len(counts), 32)
    kernel[(len(counts),)](x, counts, out, N=32)
    return out

def get_inputs():
    return [torch.randn(30, 32), torch.tensor([30, 0, 2, 1, 4, 11])]
"""


def test_a_sum_with_bounds_from_memory_and_a_moving_pointer(workbench):
    path = workbench.case_file(KERNEL.format("other += tl.sum(x)"))
    assert "def kernel_total(" in workbench.port(path, "gpu", split_k=4)


@pytest.mark.parametrize(
    "line",
    [
        "other = tl.maximum(other, tl.max(x))",
        "other += tl.sum(total)",
        "total *= 0.5",
        "tl.store(out_ptr + row * N + lanes, x)",
        "other += tl.sum(tl.load(out_ptr + row * N + lanes))",
        "other += tl.program_id(1)",
        "other += tl.num_programs(1)",
    ],
)
def test_what_is_more_than_a_sum_stays_whole(workbench, line):
    assert not split_reduction(workbench.launch(workbench.case_file(KERNEL.format(line))))


@slow
@pytest.mark.parametrize(("path", "shares"), [(LORA, "split_k"), (BIAS, "bias_gradient_split_k")])
def test_the_first_port_of_a_sum_with_few_programs_is_split(workbench, path, shares):
    values = build.backend("gpu").first_schedule(workbench.program(path))
    assert values[shares] >= 8
    assert "_kernel_total(" in workbench.port(path, "gpu", **values)


# Its sum starts at 1. The inputs have no keys at all, and a hole that covers whole shares.
SOFTMAX = """
@triton.jit
def kernel(Q, K, V, Lengths, O, Top, BN: tl.constexpr):
    head, rows, d = tl.program_id(0), tl.arange(0, 16), tl.arange(0, 16)
    q = tl.load(Q + rows[:, None] * 16 + d[None, :])
    top = tl.full([16], float("-inf"), tl.float32)
    total, acc = tl.full([16], 1.0, tl.float32), tl.zeros([16, 16], tl.float32)
    n = tl.load(Lengths + head)
    for start in range(0, n, BN):
        cols = start + tl.arange(0, BN)
        k = tl.load(K + cols[None, :] * 16 + d[:, None], cols[None, :] < n, 0.0)
        v = tl.load(V + cols[:, None] * 16 + d[None, :], cols[:, None] < n, 0.0)
        live = (cols < n) & ((cols < 20) | (cols > 100))
        s = tl.where(live[None, :], tl.dot(q, k) * 0.25, float("-inf"))
        new = tl.maximum(top, tl.max(s, 1))
        shift = new
        p = tl.exp(s - shift[:, None])
        alpha = tl.exp(top - shift)
        total = total * alpha + tl.sum(p, 1)
        acc = acc * alpha[:, None] + tl.dot(p.to(tl.float16), v)
        top = new
    tl.store(O + head * 256 + rows[:, None] * 16 + d[None, :], acc / total[:, None])
    tl.store(Top + head * 16 + rows, top)

def run(q, k, v, lengths):
    out, top = q.new_empty(len(lengths), 16, 16), q.new_empty(len(lengths), 16)
    kernel[(len(lengths),)](q, k, v, lengths, out, top, 16)
    return out, top

def get_inputs():
    lengths = torch.tensor([136, 0, 7, 60], dtype=torch.int32)
    return [*(torch.randn(rows, 16).half() for rows in (16, 136, 136)), lengths]
"""
GUARDED = ("shift = new", 'shift = tl.where(new == float("-inf"), 0.0, new)')
SOFTMAXES = {
    "plain": SOFTMAX,
    "guarded, from a hole": SOFTMAX.replace(*GUARDED).replace("cols < 20", "cols < 0"),
    "NaN, where a head begins in a hole": SOFTMAX.replace("cols < 20", "cols < 20 * (head > 0)"),
    "base 2, with a sink": SOFTMAX.replace("tl.exp(", "tl.exp2(").replace(
        '[16], float("-inf")', "[16], 0.5"
    ),
}


@slow
@pytest.mark.parametrize("name", SOFTMAXES)
def test_an_online_softmax_is_split(workbench, name):
    path = workbench.case_file(SOFTMAXES[name])
    assert "def kernel_total(" in workbench.port(path, "gpu", split_k=4)


@slow
def test_the_first_port_of_decoding_with_few_heads_is_split(workbench):
    path = "examples/rewriting/long_decode.py"
    values = build.backend("gpu").first_schedule(workbench.program(path))
    assert "decode_kernel_total(" in workbench.port(path, "gpu", **values)


@slow
def test_decoding_is_split_by_tile(workbench):
    path = workbench.folder / "few_heads.py"
    source = Path("examples/more/decode_attention.py").read_text()
    path.write_text(source.replace("_inputs(128, 4, 2048)", "_inputs(2, 8, 16384)"))
    text = workbench.port(str(path), "gpu", split_k=4)
    assert "decode_kernel_total(" in text and "copy_gmem_to_smem" in text


NOT_A_SOFTMAX = {
    "a tile's own maximum": ("s - shift[:, None]", "s - tl.max(s, 1)[:, None]"),
    "the old maximum": ("s - shift[:, None]", "s - top[:, None]"),
    "another tile than was maximised": ("s - shift[:, None]", "s * 2 - shift[:, None]"),
    "a shift across the rows": ("s - shift[:, None]", "s - shift[None, :]"),
    "a ratio across the rows": ("alpha[:, None]", "alpha[None, :]"),
    "a sum across the rows": ("tl.sum(p, 1)", "tl.sum(p, 0)"),
    "a product across the rows": ("p.to(tl.float16), v", "v, p.to(tl.float16)"),
    "a sum that is not rescaled": ("total * alpha +", "total +"),
    "a sum that is rescaled twice": ("total * alpha +", "total * alpha * alpha +"),
    "a term that is not weighted": ("tl.sum(p, 1)", "tl.sum(p + 1, 1)"),
    "squares": ("tl.sum(p, 1)", "tl.sum(p * p, 1)"),
    "a maximum of the weights": ("tl.sum(p, 1)", "tl.max(p, 1)"),
    "two bases": ("tl.exp(top - shift)", "tl.exp2(top - shift)"),
    "a load that follows the maximum": (
        "top = new",
        "top = new; acc += tl.load(Q + new.to(tl.int32))",
    ),
    "a guard of 1": (GUARDED[0], GUARDED[1].replace("0.0", "1.0")),
}


@pytest.mark.parametrize("name", NOT_A_SOFTMAX)
def test_what_only_looks_like_an_online_softmax_stays_whole(tmp_path, name):
    old, new = NOT_A_SOFTMAX[name]
    assert old in SOFTMAX
    assert can_split(tmp_path, SOFTMAX) and not can_split(tmp_path, SOFTMAX.replace(old, new))


def can_split(folder, source):
    path = folder / f"case{len(list(folder.iterdir()))}.py"
    path.write_text(HEAD + source + TAIL)
    (launch,) = launches(traced(Source(str(path)), runpy.run_path(str(path))["get_inputs"]()))
    return bool(split_reduction(launch))
