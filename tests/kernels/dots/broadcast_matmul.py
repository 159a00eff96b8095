"""A float32 matmul whose tiles are multiplied by broadcasting, and summed under a mask."""

import torch
import triton
import triton.language as tl


@triton.jit
def broadcast_kernel(a_ptr, b_ptr, c_ptr, M, N, K, B: tl.constexpr, BK: tl.constexpr):
    rows = tl.program_id(0) * B + tl.arange(0, B)
    cols = tl.program_id(1) * B + tl.arange(0, B)
    acc = tl.zeros((B, B), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        last = tl.minimum(k, K - 1)
        a = tl.load(a_ptr + rows[:, None] * K + last[None, :], rows[:, None] < M, 0.0)
        b = tl.load(b_ptr + last[:, None] * N + cols[None, :], cols[None, :] < N, 0.0)
        acc += tl.sum(tl.where(k[None, :, None] < K, a[:, :, None] * b[None, :, :], 0.0), axis=1)
    mask = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], acc, mask)


def run(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    broadcast_kernel[triton.cdiv(M, 32), triton.cdiv(N, 32)](a, b, c, M, N, K, 32, 16)
    return c


class Model(torch.nn.Module):
    def forward(self, a, b):
        return run(a, b)


def get_inputs():
    return [torch.randn(40, 50), torch.randn(50, 36)]


def get_bench_inputs():
    return [torch.randn(1024, 1024), torch.randn(1024, 1024)]


def get_init_inputs():
    return []
