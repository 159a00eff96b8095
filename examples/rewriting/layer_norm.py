"""LayerNorm for rows of any length: one loop for the mean, one for the variance, one to write."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[triton.Config({"BLOCK": b}, num_warps=w) for b, w in [(1024, 4), (2048, 8)]],
    key=["width"],
)
@triton.jit
def layer_norm_kernel(x_ptr, w_ptr, b_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
    x_ptr += tl.program_id(0) * width
    y_ptr += tl.program_id(0) * width
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        sums += tl.load(x_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
    mean = tl.sum(sums, axis=0) / width
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(x_ptr + cols, mask=cols < width, other=0.0).to(tl.float32)
        centred = tl.where(cols < width, x - mean, 0.0)
        squares += centred * centred
    rstd = tl.rsqrt(tl.sum(squares, axis=0) / width + eps)
    for start in range(0, width, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < width
        x = tl.load(x_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        w = tl.load(w_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        b = tl.load(b_ptr + cols, mask=mask, other=0.0).to(tl.float32)
        tl.store(y_ptr + cols, (x - mean) * rstd * w + b, mask=mask)


def layer_norm(x, weight, bias, eps=1e-5):
    rows, width = x.shape
    y = torch.empty_like(x)
    layer_norm_kernel[(rows,)](x, weight, bias, y, width, eps)
    return y


class Model(torch.nn.Module):
    def forward(self, x, weight, bias):
        return layer_norm(x, weight, bias)


def _inputs(rows, width):
    return [torch.randn(*shape).bfloat16() for shape in ((rows, width), (width,), (width,))]


def get_inputs():
    return _inputs(6, 1280)


def get_bench_inputs():
    return _inputs(8192, 8192)


def get_init_inputs():
    return []


def expected(x, weight, bias):
    y = torch.nn.functional.layer_norm(x.float(), x.shape[1:], weight.float(), bias.float())
    return y.to(x.dtype)
