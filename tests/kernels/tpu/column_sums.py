"""Atomics from every row into one vector and one scalar."""

import torch
import triton
import triton.language as tl


@triton.jit
def sums_kernel(x, sums, peak, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * width + cols, mask=cols < width, other=0.0)
    tl.atomic_add(sums + cols, row * row, mask=cols < width)
    tl.atomic_max(peak, tl.sum(row * row, 0))


class Model(torch.nn.Module):
    def forward(self, x):
        rows, width = x.shape
        sums, peak = x.new_ones(width), x.new_zeros(1)
        sums_kernel[(rows,)](x, sums, peak, width, BLOCK=triton.next_power_of_2(width))
        return sums, peak


def get_inputs():
    return [torch.randn(21, 45)]


def get_init_inputs():
    return []
