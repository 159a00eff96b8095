"""LayerNorm in three passes over the columns, which also stores each row's statistics."""

import torch
import triton
import triton.language as tl


@triton.jit
def norm_kernel(X, W, Y, Mean, stride, N, eps, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    X += row * stride
    Y += row * stride
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, N, BLOCK):
        cols = first + tl.arange(0, BLOCK)
        total += tl.load(X + cols, mask=cols < N, other=0.0).to(tl.float32)
    mean = tl.sum(total) / N
    spread = tl.zeros([BLOCK], tl.float32)
    for first in range(0, N, BLOCK):
        cols = first + tl.arange(0, BLOCK)
        x = tl.load(X + cols, mask=cols < N, other=0.0).to(tl.float32)
        x = tl.where(cols < N, x - mean, 0.0)
        spread += x * x
    rstd = 1 / tl.sqrt(tl.sum(spread) / N + eps)
    tl.store(Mean + row, mean)
    for first in range(0, N, BLOCK):
        cols = first + tl.arange(0, BLOCK)
        x = tl.load(X + cols, mask=cols < N).to(tl.float32)
        tl.store(Y + cols, (x - mean) * rstd * tl.load(W + cols, mask=cols < N), mask=cols < N)


def layer_norm(x, w):
    rows, n = x.shape
    y, mean = torch.empty_like(x), torch.empty(rows, device=x.device)
    norm_kernel[(rows,)](x, w, y, mean, x.stride(0), n, 1e-5, BLOCK=min(256, triton.next_power_of_2(n)))
    return y, mean


class Model(torch.nn.Module):
    def forward(self, x, w):
        return layer_norm(x, w)


def get_inputs():
    return [torch.randn(5, 700).half(), torch.randn(700).half()]


def get_init_inputs():
    return []


def expected(x, w):
    y = torch.nn.functional.layer_norm(x.float(), w.shape, w.float())
    return y.to(x.dtype), x.float().mean(1)
