"""Causal linear attention, as a scan over chunks that carries a matrix of state."""

import torch
import triton
import triton.language as tl

CHUNK = 64


@triton.jit
def causal(scores, SIZE: tl.constexpr):
    steps = tl.arange(0, SIZE)
    return tl.where(steps[:, None] >= steps[None, :], scores, 0.0)


@triton.autotune(
    configs=[
        triton.Config({"BV": bv}, num_warps=w, num_stages=s)
        for bv, w, s in [(32, 4, 2), (64, 4, 2), (64, 4, 3), (128, 4, 2), (128, 8, 3)]
    ],
    key=["DK", "DV"],
)
@triton.jit
def scan_kernel(
    q, k, v, o, T, H,
    DK: tl.constexpr, DV: tl.constexpr, BT: tl.constexpr, BV: tl.constexpr,
):  # fmt: skip
    part, batch_head = tl.program_id(0), tl.program_id(1)
    first = (batch_head // H) * T * H + batch_head % H
    keys = tl.arange(0, DK)[None, :]
    values = (part * BV + tl.arange(0, BV))[None, :]
    state = tl.zeros([DK, BV], dtype=tl.float32)
    for chunk in range(tl.cdiv(T, BT)):
        t = (chunk * BT + tl.arange(0, BT))[:, None]
        token = first + t * H
        b_q = tl.load(q + token * DK + keys, mask=t < T, other=0.0)
        b_k = tl.load(k + token * DK + keys, mask=t < T, other=0.0)
        b_v = tl.load(v + token * DV + values, mask=(t < T) & (values < DV), other=0.0)
        scores = causal(tl.dot(b_q, tl.trans(b_k)), BT)
        b_o = tl.dot(b_q, state.to(b_q.dtype)) + tl.dot(scores.to(b_v.dtype), b_v)
        tl.store(o + token * DV + values, b_o.to(b_v.dtype), mask=(t < T) & (values < DV))
        state += tl.dot(tl.trans(b_k), b_v)


def linear_attention(q, k, v):
    """q, k: [batch, time, heads, dk]. v: [batch, time, heads, dv]."""
    batch, time, heads, dk = q.shape
    dv = v.shape[-1]
    o = torch.empty_like(v)
    scan_kernel[lambda meta: (triton.cdiv(dv, meta["BV"]), batch * heads)](
        q, k, v, o, time, heads, DK=dk, DV=dv, BT=CHUNK
    )
    return o


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return linear_attention(q, k, v)


def _inputs(batch, time, heads):
    return [torch.randn(batch, time, heads, width).bfloat16() for width in (64, 64, 128)]


def get_inputs():
    return _inputs(1, 150, 2)


def get_bench_inputs():
    return _inputs(16, 2048, 32)


def get_init_inputs():
    return []


def expected(q, k, v):
    scores = torch.einsum("bthd,bshd->bhts", q.float(), k.float()).tril()
    return torch.einsum("bhts,bshd->bthd", scores, v.float()).to(v.dtype)
