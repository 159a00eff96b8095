"""Attention whose loop ends at the diagonal, with heads inside the sequence."""

import torch
import triton
import triton.language as tl


@triton.jit
def attend_kernel(q, k, v, out, lse, length, heads, D: tl.constexpr, TILE: tl.constexpr):
    head, dims = tl.program_id(1), tl.arange(0, D)
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    own = (rows[:, None] * heads + head) * D + dims[None, :]
    query = tl.load(q + own, mask=rows[:, None] < length, other=0.0)
    top, total = tl.full((TILE,), -1e30, tl.float32), tl.zeros((TILE,), tl.float32)
    acc = tl.zeros((TILE, D), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * TILE, TILE):
        cols = start + tl.arange(0, TILE)
        at = (cols[None, :] * heads + head) * D + dims[:, None]
        scores = tl.dot(query, tl.load(k + at, mask=cols[None, :] < length, other=0.0)) * 0.2
        scores = tl.where(rows[:, None] >= cols[None, :], scores, -1e30)
        higher = tl.maximum(top, tl.max(scores, 1))
        p, decay = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        values = tl.load(v + tl.trans(at), mask=cols[:, None] < length, other=0.0)
        acc = acc * decay[:, None] + tl.dot(p.to(values.dtype), values)
        top, total = higher, total * decay + tl.sum(p, 1)
    tl.store(out + own, acc / total[:, None], mask=rows[:, None] < length)
    tl.store(lse + head * length + rows, top + tl.log(total), mask=rows < length)


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        length, heads, dim = q.shape
        out, lse = torch.empty_like(q), torch.empty((heads, length), device=q.device)
        attend_kernel[(triton.cdiv(length, 32), heads)](q, k, v, out, lse, length, heads, dim, 32)
        return out, lse


def get_inputs():
    return [torch.randn(70, 2, 32).bfloat16() for _ in range(3)]


def get_init_inputs():
    return []
