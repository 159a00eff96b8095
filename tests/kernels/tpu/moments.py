"""A reduction with its own combine, and a matrix of rows that a vector of indices picks."""

import torch
import triton
import triton.language as tl


@triton.jit
def merge(low_a, high_a, low_b, high_b):
    return tl.minimum(low_a, low_b), tl.maximum(high_a, high_b)


@triton.jit
def spread_kernel(x, picks, out, n, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    at = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    rows = tl.load(picks + at, mask=at < n, other=0)
    tile = tl.load(x + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
    low, high = tl.reduce((tile, tile), 1, merge)
    tl.store(out + at, high - low, mask=at < n)


class Model(torch.nn.Module):
    def forward(self, x, picks):
        n = picks.numel()
        out = x.new_empty(n)
        spread_kernel[(triton.cdiv(n, 8),)](x, picks, out, n, WIDTH=32, ROWS=8)
        return out


def get_inputs():
    return [torch.randn(17, 32), torch.randint(17, (21,), dtype=torch.int32)]


def get_init_inputs():
    return []
