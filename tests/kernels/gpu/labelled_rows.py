"""Rows that are rewritten in place, around one element that a label picks."""

import torch
import triton
import triton.language as tl


@triton.jit
def centre_kernel(x_ptr, label_ptr, picked_ptr, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    x_ptr += row * width
    label = tl.load(label_ptr + row)
    picked = tl.load(x_ptr + label)
    for first in range(0, width, BLOCK):
        cols = first + tl.arange(0, BLOCK)
        tl.store(x_ptr + cols, tl.load(x_ptr + cols, cols < width) - picked, cols < width)
    tl.debug_barrier()
    tl.store(x_ptr + label, 7.0)
    tl.store(picked_ptr + row, picked)


class Model(torch.nn.Module):
    def forward(self, x, labels):
        picked = x.new_empty(len(x))
        centre_kernel[(len(x),)](x, labels, picked, x.shape[1], BLOCK=128)
        return picked


def get_inputs(rows=3, width=301):
    return [torch.randn(rows, width), torch.randint(width, (rows,), dtype=torch.int32)]
