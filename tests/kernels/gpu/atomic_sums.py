"""Atomic sums of a long row and of a matrix, under masks that are more than the arrays' edges."""

import torch
import triton
import triton.language as tl


@triton.jit
def rows_kernel(x_ptr, out_ptr, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + tl.program_id(0) * width + cols, cols < width)
    tl.atomic_add(out_ptr + cols, x, (cols < width) & (x > 0))


@triton.jit
def tiles_kernel(x_ptr, out_ptr, height, width, BLOCK: tl.constexpr):
    rows = tl.arange(0, BLOCK)[:, None]
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    first = tl.program_id(0) * BLOCK
    x = tl.load(x_ptr + (first + rows) * width + cols, (first + rows < height) & (cols < width), 0.0)
    tl.atomic_add(out_ptr + rows * width + cols, x, (cols < width) & ~(cols < rows))


class Model(torch.nn.Module):
    def forward(self, x):
        height, width = x.shape
        positive, folded = x.new_ones(width), x.new_zeros(16, width)
        rows_kernel[(height,)](x, positive, width, BLOCK=triton.next_power_of_2(width))
        grid = triton.cdiv(height, 16), triton.cdiv(width, 16)
        tiles_kernel[grid](x, folded, height, width, BLOCK=16)
        return positive, folded


def get_inputs():
    return [torch.randn(19, 270)]
