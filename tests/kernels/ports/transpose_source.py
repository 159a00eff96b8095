"""A source whose kernel computes nothing: it only moves its data."""

import torch
import triton
import triton.language as tl


@triton.jit
def transpose_kernel(x_ptr, out_ptr, n_rows, n_cols, BLOCK: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * n_cols + col, mask=col < n_cols)
    tl.store(out_ptr + col * n_rows + row, x, mask=col < n_cols)


def transpose(x):
    n_rows, n_cols = x.shape
    out = torch.empty((n_cols, n_rows), dtype=x.dtype, device=x.device)
    transpose_kernel[(n_rows,)](x, out, n_rows, n_cols, BLOCK=triton.next_power_of_2(n_cols))
    return out


class Model(torch.nn.Module):
    def forward(self, x):
        return transpose(x)


def get_inputs():
    return [torch.randn(9, 21)]


def get_init_inputs():
    return []
