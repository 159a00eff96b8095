"""Two grid axes, over rows and over pieces of a row, with a scale for each row."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x, scales, out, width, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * width + cols, mask=cols < width)
    tl.store(out + row * width + cols, values * tl.load(scales + row) + 0.1, mask=cols < width)


class Model(torch.nn.Module):
    def forward(self, x, scales):
        rows, width = x.shape
        out = torch.empty_like(x)
        scale_kernel[(rows, triton.cdiv(width, 64))](x, scales, out, width, BLOCK=64)
        return out


def get_inputs():
    return [torch.randn(19, 150).half(), torch.randn(19).half()]


def get_init_inputs():
    return []
