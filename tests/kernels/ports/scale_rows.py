"""The source of the example ports in the agents' prompts."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_rows_kernel(x_ptr, bias_ptr, y_ptr, width, scale, BLOCK: tl.constexpr):
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * width + cols
    x = tl.load(x_ptr + offsets, mask=cols < width)
    bias = tl.load(bias_ptr + cols, mask=cols < width)
    tl.store(y_ptr + offsets, x * scale + bias, mask=cols < width)


def scale_rows(x, bias, scale):
    y = torch.empty_like(x)
    scale_rows_kernel[(x.shape[0], triton.cdiv(x.shape[1], 256))](x, bias, y, x.shape[1], scale, BLOCK=256)
    return y


class Model(torch.nn.Module):
    def forward(self, x, bias, scale):
        return scale_rows(x, bias, scale)


def get_inputs():
    return [torch.randn(2, 300), torch.randn(300), 1.5]


def get_init_inputs():
    return []
