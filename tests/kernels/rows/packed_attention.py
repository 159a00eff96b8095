"""Causal attention over packed sequences, whose tiles start and end at any row."""

import itertools

import torch
import triton
import triton.language as tl


@triton.autotune(
    [triton.Config({"BM": m, "BN": n}, num_warps=w, num_stages=3) for m, n, w in ((64, 64, 4), (128, 64, 8), (128, 128, 8))],
    key=["D"],
)
@triton.jit
def packed_attention(
    q_ptr, k_ptr, v_ptr, edges_ptr, out_ptr, scale, H,
    D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    first, head, sequence = tl.program_id(0) * BM, tl.program_id(1), tl.program_id(2)
    begin = tl.load(edges_ptr + sequence)
    length = tl.load(edges_ptr + sequence + 1) - begin
    if first >= length:
        return
    rows, dims = first + tl.arange(0, BM), tl.arange(0, D)
    own = (begin + rows)[:, None] * H * D + head * D + dims[None, :]
    q = tl.load(q_ptr + own, mask=rows[:, None] < length, other=0.0)
    top = tl.full((BM,), -float("inf"), tl.float32)
    total, acc = tl.zeros((BM,), tl.float32), tl.zeros((BM, D), tl.float32)
    for start in range(0, tl.minimum(first + BM, length), BN):
        keys = start + tl.arange(0, BN)
        at = (begin + keys) * H * D + head * D
        k = tl.load(k_ptr + at[None, :] + dims[:, None], mask=keys[None, :] < length, other=0.0)
        v = tl.load(v_ptr + at[:, None] + dims[None, :], mask=keys[:, None] < length, other=0.0)
        scores = tl.where(rows[:, None] >= keys[None, :], tl.dot(q, k) * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = acc * decay[:, None] + tl.dot(weights.to(v.dtype), v)
        top = new_top
    tl.store(out_ptr + own, (acc / total[:, None]).to(q.dtype), mask=rows[:, None] < length)


def attend(q, k, v, edges, longest):
    out, (_, heads, dim) = torch.zeros_like(q), q.shape

    def grid(meta):
        return triton.cdiv(longest, meta["BM"]), heads, len(edges) - 1

    packed_attention[grid](q, k, v, edges, out, dim**-0.5 * 1.44269504, heads, D=dim)
    return out


class Model(torch.nn.Module):
    def forward(self, q, k, v, edges):
        return attend(q, k, v, edges, min(q.shape[0], 4096))


def inputs(lengths, heads, dim):
    edges = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return [*(torch.randn(sum(lengths), heads, dim).bfloat16() for _ in range(3)), edges]


def get_inputs():
    return inputs([37, 0, 150, 70], 2, 64)


def get_bench_inputs():
    return inputs([4001, 2977, 3500, 1203, 4096, 2611], 16, 128)


def get_init_inputs():
    return []
