"""Tiles of 16 rows that are reduced along them, and float32 operands that lie across the product."""

import torch
import triton
import triton.language as tl


@triton.jit
def gram_kernel(a_ptr, b_ptr, out_ptr, top_ptr, M, N, K, BLOCK: tl.constexpr):
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK, BLOCK), tl.float32)
    for first in range(0, K, BLOCK):
        k = first + tl.arange(0, BLOCK)
        a = tl.load(a_ptr + m[:, None] + k[None, :] * M, (m[:, None] < M) & (k[None, :] < K), 0.0)
        b = tl.load(b_ptr + k[:, None] * N + n[None, :], (k[:, None] < K) & (n[None, :] < N), 0.0)
        acc += tl.dot(a, b)
    tl.store(out_ptr + m[:, None] * N + n[None, :], acc, (m[:, None] < M) & (n[None, :] < N))
    tl.store(top_ptr + tl.program_id(0) * N + n, tl.max(acc, 0) + tl.sum(acc + 1, 0), n < N)


class Model(torch.nn.Module):
    def forward(self, a, b):
        (K, M), N = a.shape, b.shape[1]
        grid = triton.cdiv(M, 16), triton.cdiv(N, 16)
        out, top = a.new_empty(M, N), a.new_empty(grid[0], N)
        gram_kernel[grid](a, b, out, top, M, N, K, BLOCK=16)
        return out, top


def get_inputs():
    return [torch.randn(40, 21), torch.randn(40, 26)]
