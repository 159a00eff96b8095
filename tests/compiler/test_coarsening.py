"""A loop gets a longer tile only where that keeps the source's result."""

import runpy

import pytest

from max_evol.capture.records import Source
from max_evol.compiler.ir.program import launches
from max_evol.compiler.passes.coarsening import coarsen_loops
from tests.compiler.conftest import HEAD, TAIL
from tests.compiler.host.harness import traced

ATTENTION = """
@triton.jit
def kernel(Q, K, V, O, n, BN: tl.constexpr):
    rows, d = tl.arange(0, 64), tl.arange(0, 64)
    q = tl.load(Q + rows[:, None] * 64 + d[None, :])
    top = tl.full([64], float("-inf"), tl.float32)
    total, acc = tl.zeros([64], tl.float32), tl.zeros([64, 64], tl.float32)
    for start in range(0, n, BN):
        cols = start + tl.arange(0, BN)
        k = tl.load(K + cols[None, :] * 64 + d[:, None], cols[None, :] < n, 0.0)
        v = tl.load(V + cols[:, None] * 64 + d[None, :], cols[:, None] < n, 0.0)
        s = tl.where(cols[None, :] < n, tl.dot(q, k) * 0.125, float("-inf"))
        new = tl.maximum(top, tl.max(s, 1))
        p = tl.exp(s - new[:, None])
        alpha = tl.exp(top - new)
        total = total * alpha + tl.sum(p, 1)
        acc = acc * alpha[:, None] + tl.dot(p.to(tl.float16), v)
        top = new
    tl.store(O + rows[:, None] * 64 + tl.arange(0, 64)[None, :], acc / total[:, None])

def run(q, k, v):
    out = torch.empty_like(q)
    kernel[(1,)](q, k, v, out, k.shape[0], 32)
    return out

def get_inputs():
    return [torch.randn(rows, 64).half() for rows in (64, 136, 136)]
"""
MATMUL = """
@triton.jit
def kernel(A, B, C, K, BK: tl.constexpr):
    rows, cols, ks = tl.arange(0, 64), tl.arange(0, 64), tl.arange(0, BK)
    a_at, b_at = A + rows[:, None] * K + ks[None, :], B + ks[:, None] * 64 + cols[None, :]
    acc = tl.zeros([64, 64], tl.float32)
    for k in range(tl.cdiv(K, BK)):
        a = tl.load(a_at, ks[None, :] < K - k * BK, 0.0)
        b = tl.load(b_at, ks[:, None] < K - k * BK, 0.0)
        acc += tl.dot(a, b)
        a_at += BK
        b_at += BK * 64
    tl.store(C + rows[:, None] * 64 + cols[None, :], acc)

def run(a, b):
    out = torch.empty(64, 64, device=a.device)
    kernel[(1,)](a, b, out, a.shape[1], 16)
    return out

def get_inputs():
    return [torch.randn(64, 80).half(), torch.randn(80, 64).half()]
"""


@pytest.mark.parametrize(
    ("source", "factor"), [(ATTENTION, 2), (MATMUL, 4)], ids=["softmax", "sum"]
)
def test_a_coarsened_loop_gives_the_sources_result(workbench, source, factor):
    path = workbench.case_file(source)
    assert f" * {factor}" in workbench.port(path, "gpu", coarsening=factor, by_lane=False)
    assert coarsen_loops(workbench.launch(path), factor) is not workbench.launch(path)


NOT_A_REDUCTION = {
    "the lane's number": (ATTENTION, "* 0.125", "* 0.125 + tl.arange(0, BN)[None, :]"),
    "the pass's number": (ATTENTION, "* 0.125", "* 0.125 + start"),
    "scores past the end": (ATTENTION, '0.125, float("-inf"))', "0.125, -3.0)"),
    "a tile's own maximum": (ATTENTION, "s - new[:, None]", "s - tl.max(s, 1)[:, None]"),
    "a sum that is not rescaled": (ATTENTION, "total * alpha +", "total +"),
    "two bases": (ATTENTION, "tl.exp(top - new)", "tl.exp2(top - new)"),
    "squares": (ATTENTION, "tl.sum(p, 1)", "tl.sum(p * p, 1)"),
    "columns for rows": (ATTENTION, "alpha[:, None]", "alpha[None, :]"),
    "a negative scale": (ATTENTION, "tl.max(s, 1))", "tl.max(s, 1) * -0.5)"),
    "a scan": (ATTENTION, "tl.sum(p, 1)", "tl.sum(tl.cumsum(p, 1), 1)"),
    "a decay": (MATMUL, "acc += tl.dot(a, b)", "acc = acc * 0.5 + tl.dot(a, b)"),
    "a scale for each pass": (MATMUL, "tl.dot(a, b)", "tl.dot(a, b) * tl.max(a)"),
    "tiles that overlap": (MATMUL, "b_at += BK * 64", "b_at += BK * 32"),
    "ones past the end": (MATMUL, "BK, 0.0)", "BK, 1.0)"),
    "an early end": (MATMUL, "range(tl.cdiv(K, BK))", "range(tl.cdiv(K - 32, BK))"),
    "the lanes elsewhere": (MATMUL, "cols[None, :], acc)", "cols[None, :], acc + tl.sum(ks))"),
}


@pytest.mark.parametrize("name", NOT_A_REDUCTION)
def test_a_loop_whose_tile_matters_is_left_alone(tmp_path, name):
    source, old, new = NOT_A_REDUCTION[name]
    assert old in source
    assert can_coarsen(tmp_path, source) and not can_coarsen(tmp_path, source.replace(old, new))


def can_coarsen(folder, source):
    path = folder / f"case{len(list(folder.iterdir()))}.py"
    path.write_text(HEAD + source + TAIL)
    inputs = runpy.run_path(str(path))["get_inputs"]()
    (launch,) = launches(traced(Source(str(path)), inputs))
    return coarsen_loops(launch, 2) is not launch
