"""Scales blocks of rows by their largest magnitudes, and sums each block's columns."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x, y, sums, M, N, BM: tl.constexpr, BN: tl.constexpr):
    block = tl.program_id(0)
    rows, cols = block * BM + tl.arange(0, BM), tl.arange(0, BN)
    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tile = tl.load(x + rows[:, None] * N + cols[None, :], mask=inside, other=0.0)
    top = tl.max(tl.abs(tile), axis=1, keep_dims=True)
    tl.store(y + rows[:, None] * N + cols[None, :], tile / (top + 1), mask=inside)
    tl.store(sums + block * N + cols, tl.sum(tile, axis=0), mask=cols < N)


def scale_rows(x):
    M, N = x.shape
    y, sums = torch.empty_like(x), x.new_empty(triton.cdiv(M, 128), N)
    scale_kernel[(triton.cdiv(M, 128),)](x, y, sums, M, N, BM=128, BN=triton.next_power_of_2(N))
    return y, sums


class Model(torch.nn.Module):
    def forward(self, x):
        return scale_rows(x)


def get_inputs():
    return [torch.randn(200, 50)]


def get_init_inputs():
    return []


def expected(x):
    sums = torch.stack([block.sum(0) for block in x.split(128)])
    return x / (x.abs().amax(1, keepdim=True) + 1), sums
