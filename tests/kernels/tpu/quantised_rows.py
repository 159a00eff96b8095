"""Per-row int8 quantisation, with int8 arithmetic that wraps and a boolean output."""

import torch
import triton
import triton.language as tl


@triton.jit
def quantise_kernel(x, codes, scales, negative, width, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + cols, mask=cols < width, other=0.0).to(tl.float32)
    peak = tl.max(tl.abs(values), 0)
    code = tl.where(values > peak * 0.5, 100, 3).to(tl.int8)
    tl.store(codes + row * width + cols, code + code, mask=cols < width)
    tl.store(negative + row * width + cols, values < 0, mask=cols < width)
    tl.store(scales + row, peak)


class Model(torch.nn.Module):
    def forward(self, x):
        rows, width = x.shape
        codes, negative = (torch.empty_like(x, dtype=kind) for kind in (torch.int8, torch.bool))
        scales = x.new_empty(rows)
        block = triton.next_power_of_2(width)
        quantise_kernel[(rows,)](x, codes, scales, negative, width, BLOCK=block)
        return codes, scales, negative


def get_inputs():
    return [torch.randn(13, 50).bfloat16()]


def get_init_inputs():
    return []
