"""Splits float32 into a bfloat16 part, rounded toward zero, and the remainder."""

import torch
import triton
import triton.language as tl


@triton.jit
def split_kernel(x_ptr, high_ptr, low_ptr, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = offsets < n
    x = tl.load(x_ptr + offsets, mask=mask)
    high = x.to(tl.bfloat16, fp_downcast_rounding="rtz")
    tl.store(high_ptr + offsets, high, mask=mask)
    tl.store(low_ptr + offsets, x - high.to(tl.float32), mask=mask)


def split(x):
    x = x.contiguous()
    high, low = torch.empty_like(x, dtype=torch.bfloat16), torch.empty_like(x)
    split_kernel[(triton.cdiv(x.numel(), 256),)](x, high, low, x.numel(), BLOCK=256)
    return high, low


class Model(torch.nn.Module):
    def forward(self, x):
        return split(x)


def get_inputs():
    return [torch.randn(13, 77)]


def get_init_inputs():
    return []
