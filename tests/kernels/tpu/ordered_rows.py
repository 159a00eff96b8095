"""Sorts, flips and searches each row."""

import torch
import triton
import triton.language as tl


@triton.jit
def order_kernel(x, ordered, flipped, best, WIDTH: tl.constexpr):
    at = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(x + at)
    tl.store(ordered + at, tl.sort(row))
    tl.store(flipped + at, tl.flip(row, 0))
    tl.store(best + tl.program_id(0), tl.argmax(row, 0))


class Model(torch.nn.Module):
    def forward(self, x):
        ordered, flipped = torch.empty_like(x), torch.empty_like(x)
        best = torch.empty(x.shape[0], dtype=torch.int32, device=x.device)
        order_kernel[(x.shape[0],)](x, ordered, flipped, best, WIDTH=16)
        return ordered, flipped, best


def get_inputs():
    return [torch.randn(11, 16)]


def get_init_inputs():
    return []
