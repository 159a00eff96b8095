"""Scores of a few queries against a paged cache, under a bias that is looked up by distance."""

import torch
import triton
import triton.language as tl


@triton.jit
def paged_scores(
    q_ptr, cache_ptr, pages_ptr, bias_ptr, out_ptr, best_ptr, keys, page_count,
    Q: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BN: tl.constexpr,
):  # fmt: skip
    sequence, rows, dims = tl.program_id(0), tl.arange(0, Q), tl.arange(0, D)
    q = tl.load(q_ptr + (sequence * Q + rows[:, None]) * D + dims[None, :])
    best = tl.full((Q,), -float("inf"), tl.float32)
    for start in range(0, keys, BN):
        key = start + tl.arange(0, BN)
        page = tl.load(pages_ptr + sequence * page_count + key // PAGE, mask=key < keys, other=0)
        at = (page * PAGE + key % PAGE)[:, None] * D + dims[None, :]
        k = tl.load(cache_ptr + at, mask=key[:, None] < keys, other=0.0)
        bias = tl.load(bias_ptr + tl.abs(rows[:, None] - key[None, :]) % 16)
        scores = tl.dot(q, tl.trans(k)) + bias
        own = (sequence * Q + rows[:, None]) * page_count * PAGE + key[None, :]
        tl.store(out_ptr + own, scores, mask=(key[None, :] < keys) & (rows[:, None] != key[None, :]))
        best = tl.maximum(best, tl.max(tl.where(key[None, :] < keys, scores, -float("inf")), 1))
    tl.store(best_ptr + rows * tl.num_programs(0) + sequence, best)


class Model(torch.nn.Module):
    def forward(self, q, cache, pages, bias):
        (count, queries, dim), page = q.shape, cache.shape[1]
        keys = pages.shape[1] * page - 3
        out = torch.zeros(count, queries, pages.shape[1] * page, device=q.device)
        best = torch.empty(queries, count, device=q.device)
        sizes = {"Q": queries, "D": dim, "PAGE": page, "BN": 32}
        paged_scores[(count,)](q, cache, pages, bias, out, best, keys, pages.shape[1], **sizes)
        return out, best


def get_inputs():
    q, cache = torch.randn(3, 16, 32).half(), torch.randn(40, 4, 32).half()
    return [q, cache, torch.randint(40, (3, 19)), torch.randn(16)]


def get_init_inputs():
    return []
