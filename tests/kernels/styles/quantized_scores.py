"""Two chained 8-bit products. The first one's result is masked, and narrowed in registers."""

import torch
import triton
import triton.language as tl


@triton.jit
def quantized_scores_kernel(q_ptr, k_ptr, vt_ptr, out_ptr, T, D: tl.constexpr, BLOCK: tl.constexpr):
    rows, d = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, D)
    q = tl.load(q_ptr + rows[:, None] * D + d[None, :], mask=rows[:, None] < T, other=0)
    acc = tl.zeros((BLOCK, D), tl.int32)
    for start in range(0, T, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        k = tl.load(k_ptr + cols[None, :] * D + d[:, None], mask=cols[None, :] < T, other=0)
        scores = tl.minimum(tl.maximum(tl.dot(q, k) >> 6, -127), 127)
        p = tl.where(rows[:, None] >= cols[None, :], scores, 0).to(tl.int8)
        v = tl.load(vt_ptr + d[None, :] * T + cols[:, None], mask=cols[:, None] < T, other=0)
        acc += tl.dot(p, v)
    tl.store(out_ptr + rows[:, None] * D + d[None, :], acc, mask=rows[:, None] < T)


def quantized_scores(q, k, vt):
    T, D = q.shape
    out = torch.empty((T, D), device=q.device, dtype=torch.int32)
    quantized_scores_kernel[(triton.cdiv(T, 64),)](q, k, vt, out, T, D, 64)
    return out


class Model(torch.nn.Module):
    def forward(self, q, k, vt):
        return quantized_scores(q, k, vt)


def _inputs(t):
    return [torch.randint(-20, 20, shape, dtype=torch.int8) for shape in [(t, 64), (t, 64), (64, t)]]


def get_inputs():
    return _inputs(192)


def get_check_inputs():
    return [_inputs(64), _inputs(144)]


def get_bench_inputs():
    return _inputs(16384)


def get_init_inputs():
    return []
