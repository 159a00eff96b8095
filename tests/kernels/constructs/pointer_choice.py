"""Chooses a tensor at run time: for each lane, and for each program."""

import torch
import triton
import triton.language as tl


@triton.jit
def deal_kernel(a_ptr, b_ptr, even_ptr, odd_ptr, width, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    source = tl.where(cols % 3 == 0, a_ptr + cols, b_ptr + width - 1 - cols) + row * width
    x = tl.load(source[None, :], (cols < width)[None, :], 1.0)
    target = even_ptr if row % 2 == 0 else odd_ptr
    tl.store(target + row * width + cols[None, :], 2 * x, (cols < width)[None, :])


class Model(torch.nn.Module):
    def forward(self, a, b):
        even, odd = torch.zeros_like(a), torch.zeros_like(a)
        deal_kernel[(a.shape[0],)](a, b, even, odd, a.shape[1], triton.next_power_of_2(a.shape[1]))
        return even, odd


def get_inputs():
    return [torch.randn(5, 20), torch.randn(5, 20)]
