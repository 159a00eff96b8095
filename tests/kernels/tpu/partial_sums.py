"""Rows add into one of a few partial sums, in turn."""

import torch
import triton
import triton.language as tl


@triton.jit
def partial_kernel(x, sums, width, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + cols, mask=cols < width)
    tl.atomic_add(sums + row % GROUPS * width + cols, values * values, mask=cols < width)


class Model(torch.nn.Module):
    def forward(self, x):
        rows, width = x.shape
        sums = x.new_zeros((4, width))
        partial_kernel[(rows,)](x, sums, width, GROUPS=4, BLOCK=triton.next_power_of_2(width))
        return sums


def get_inputs():
    return [torch.randn(14, 45)]


def get_init_inputs():
    return []
