"""Joins two ragged batches row by row, reading through a pointer that is chosen at run time."""

import torch
import triton
import triton.language as tl


@triton.jit
def join_rows_kernel(a_ptr, b_ptr, out_ptr, norm_ptr, a_width, b_width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.arange(0, BLOCK)
    width = a_width + b_width
    source = tl.where(cols < a_width, a_ptr + row * a_width + cols, b_ptr + row * b_width + cols - a_width)
    x = tl.load(source, mask=cols < width, other=0.0)
    tl.store(out_ptr + row * width + cols, x, mask=cols < width)
    tl.store(norm_ptr + row, tl.sqrt(tl.sum(x * x, axis=0)))


def join_rows(a, b):
    a, b = a.contiguous(), b.contiguous()
    rows, width = a.shape[0], a.shape[1] + b.shape[1]
    out, norm = a.new_empty(rows, width), a.new_empty(rows)
    join_rows_kernel[(rows,)](a, b, out, norm, a.shape[1], b.shape[1], BLOCK=triton.next_power_of_2(width))
    return out, norm


class Model(torch.nn.Module):
    def forward(self, a, b):
        return join_rows(a, b)


def get_inputs():
    return [torch.randn(9, 70), torch.randn(9, 45)]


def get_init_inputs():
    return []
