"""Scores of all pairs of rows, as a sum over the last of three axes. A row sets its tile."""

import torch
import triton
import triton.language as tl


@triton.jit
def scores_kernel(q_ptr, k_ptr, out_ptr, M, N, D, B: tl.constexpr, BD: tl.constexpr):
    rows = tl.program_id(0) * B + tl.arange(0, B)
    cols = tl.program_id(1) * B + tl.arange(0, B)
    d = tl.arange(0, BD)
    q = tl.load(q_ptr + rows[:, None] * D + d[None, :], (rows[:, None] < M) & (d[None, :] < D), 0.0)
    k = tl.load(k_ptr + cols[:, None] * D + d[None, :], (cols[:, None] < N) & (d[None, :] < D), 0.0)
    scores = tl.sum(q.to(tl.float32)[:, None, :] * k.to(tl.float32)[None, :, :], axis=2)
    mask = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(out_ptr + rows[:, None] * N + cols[None, :], scores, mask)


def run(q, k):
    (M, D), N = q.shape, k.shape[0]
    out = q.new_empty(M, N)
    grid = triton.cdiv(M, 32), triton.cdiv(N, 32)
    scores_kernel[grid](q, k, out, M, N, D, 32, triton.next_power_of_2(D))
    return out


class Model(torch.nn.Module):
    def forward(self, q, k):
        return run(q, k)


def get_inputs():
    return [torch.randn(40, 24).half(), torch.randn(50, 24).half()]


def get_bench_inputs():
    return [torch.randn(4096, 64).half(), torch.randn(4096, 64).half()]


def get_init_inputs():
    return []
