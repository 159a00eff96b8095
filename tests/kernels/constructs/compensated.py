"""Sums that are written for their rounding, and atomics whose masks and values are broadcast."""

import torch
import triton
import triton.language as tl


@triton.jit
def nearest_kernel(x_ptr, out_ptr, count_ptr, height, WIDTH: tl.constexpr):
    rows = tl.program_id(0)[:, None] * 4 + tl.arange(0, 4)[:, None]
    at = rows * WIDTH + tl.arange(0, WIDTH)[None, :]
    nearest = (tl.load(x_ptr + at, rows < height) + 12582912.0) - 12582912.0
    tl.atomic_add(out_ptr + at, nearest, rows < height)
    tl.atomic_add(count_ptr + at, rows.to(tl.float32), rows < height)


class Model(torch.nn.Module):
    def forward(self, x):
        out, count = torch.zeros_like(x), torch.ones_like(x)
        nearest_kernel[(triton.cdiv(len(x), 4),)](x, out, count, len(x), WIDTH=x.shape[1])
        return out, count


def get_inputs():
    return [5 * torch.randn(7, 8)]
