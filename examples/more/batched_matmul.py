"""A batch of products whose operands are both stored transposed."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"TM": tm, "TN": tn, "TK": tk}, num_warps=w, num_stages=s)
        for tm, tn, tk, w, s in [(64, 128, 32, 4, 4), (128, 128, 64, 4, 4), (128, 256, 64, 8, 3)]
    ],
    key=["m", "n", "k"],
)
@triton.jit
def bmm_kernel(a, b, c, m, n, k, TM: tl.constexpr, TN: tl.constexpr, TK: tl.constexpr):
    item = tl.program_id(2).to(tl.int64)
    i = tl.program_id(0) * TM + tl.arange(0, TM)
    j = tl.program_id(1) * TN + tl.arange(0, TN)
    depth = tl.arange(0, TK)
    a += item * k * m + (i % m)[:, None] + depth[None, :] * m
    b += item * n * k + (j % n)[None, :] * k + depth[:, None]
    total = tl.zeros((TM, TN), dtype=tl.float32)
    for done in range(tl.cdiv(k, TK)):
        left = k - done * TK
        total += tl.dot(
            tl.load(a, mask=depth[None, :] < left, other=0.0),
            tl.load(b, mask=depth[:, None] < left, other=0.0),
        )
        a += TK * m
        b += TK
    c += item * m * n + i[:, None] * n + j[None, :]
    tl.store(c, total.to(tl.float16), mask=(i[:, None] < m) & (j[None, :] < n))


def batched_matmul(a, b):
    """a: [batch, k, m]. b: [batch, n, k]. Returns [batch, m, n]."""
    batch, k, m = a.shape
    n = b.shape[1]
    c = a.new_empty(batch, m, n)
    bmm_kernel[lambda meta: (triton.cdiv(m, meta["TM"]), triton.cdiv(n, meta["TN"]), batch)](
        a, b, c, m, n, k
    )
    return c


class Model(torch.nn.Module):
    def forward(self, a, b):
        return batched_matmul(a, b)


def _inputs(batch, m, n, k):
    return [torch.randn(batch, k, m).half(), torch.randn(batch, n, k).half()]


def get_inputs():
    return _inputs(2, 136, 200, 72)


def get_bench_inputs():
    return _inputs(16, 2048, 2048, 2048)


def get_init_inputs():
    return []


def expected(a, b):
    return (a.float().mT @ b.float().mT).to(a.dtype)
