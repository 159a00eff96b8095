"""A float16 product whose depth is shared between programs, which add atomically."""

import torch
import triton
import triton.language as tl


@triton.jit
def split_kernel(a, b, c, M, N, K, TILE: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    cols = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ks = tl.program_id(2) * DEPTH + tl.arange(0, DEPTH)
    x = tl.load(a + rows[:, None] * K + ks[None, :], (rows[:, None] < M) & (ks[None, :] < K), 0.0)
    y = tl.load(b + ks[:, None] * N + cols[None, :], (ks[:, None] < K) & (cols[None, :] < N), 0.0)
    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.atomic_add(c + rows[:, None] * N + cols[None, :], tl.dot(x * x, y), mask=inside)


class Model(torch.nn.Module):
    def forward(self, a, b):
        (M, K), N = a.shape, b.shape[1]
        c = torch.zeros((M, N), device=a.device)
        grid = (triton.cdiv(M, 32), triton.cdiv(N, 32), triton.cdiv(K, 128))
        split_kernel[grid](a, b, c, M, N, K, TILE=32, DEPTH=128)
        return c


def get_inputs():
    return [torch.randn(45, 300).half(), torch.randn(300, 37).half()]


def get_init_inputs():
    return []
