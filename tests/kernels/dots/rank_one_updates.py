"""A matmul as one rank-one update for each position, through pointers that the loop moves."""

import torch
import triton
import triton.language as tl


@triton.jit
def rank_one_kernel(a_ptr, b_ptr, c_ptr, M, N, K, BM: tl.constexpr, BN: tl.constexpr):
    rows = tl.program_id(0) * BM + tl.arange(0, BM)
    cols = tl.program_id(1) * BN + tl.arange(0, BN)
    a_ptrs, b_ptrs = a_ptr + rows[:, None] * K, b_ptr + cols[None, :]
    acc = tl.zeros((BM, BN), tl.float32)
    for _ in range(K):
        a = tl.load(a_ptrs, rows[:, None] < M, 0.0).to(tl.float32)
        b = tl.load(b_ptrs, cols[None, :] < N, 0.0).to(tl.float32)
        acc = tl.fma(a, b, acc)
        a_ptrs += 1
        b_ptrs += N
    mask = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(c_ptr + rows[:, None] * N + cols[None, :], acc, mask)


def run(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N)
    rank_one_kernel[triton.cdiv(M, 64), triton.cdiv(N, 64)](a, b, c, M, N, K, 64, 64)
    return c


class Model(torch.nn.Module):
    def forward(self, a, b):
        return run(a, b)


def get_inputs():
    return [torch.randn(70, 150).half(), torch.randn(150, 40).half()]


def get_bench_inputs():
    return [torch.randn(2048, 1024).half(), torch.randn(1024, 2048).half()]


def get_init_inputs():
    return []
