"""A bias, whose gradient is a sum over all tokens, one block of columns per program."""

import torch
import triton
import triton.language as tl


@triton.jit
def add_bias_kernel(x_ptr, b_ptr, y_ptr, width, BLOCK: tl.constexpr):
    cols = tl.arange(0, BLOCK)
    at = tl.program_id(0) * width + cols
    x = tl.load(x_ptr + at, mask=cols < width).to(tl.float32)
    tl.store(y_ptr + at, x + tl.load(b_ptr + cols, mask=cols < width), mask=cols < width)


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_M": m, "BLOCK_N": n}, num_warps=w)
        for m, n, w in [(64, 64, 4), (256, 32, 8), (512, 16, 8)]
    ],
    key=["tokens", "width"],
)
@triton.jit
def bias_gradient_kernel(
    dy_ptr, db_ptr, tokens, width, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    cols = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, tokens, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        mask = (rows[:, None] < tokens) & (cols[None, :] < width)
        dy = tl.load(dy_ptr + rows[:, None] * width + cols[None, :], mask=mask, other=0.0)
        acc += dy.to(tl.float32)
    tl.store(db_ptr + cols, tl.sum(acc, axis=0), mask=cols < width)


class AddBias(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, bias):
        tokens, width = x.shape
        y = torch.empty_like(x)
        add_bias_kernel[(tokens,)](x, bias, y, width, BLOCK=triton.next_power_of_2(width))
        return y

    @staticmethod
    def backward(ctx, dy):
        tokens, width = dy.shape
        db = torch.empty(width, dtype=torch.float32, device=dy.device)

        def grid(meta):
            return (triton.cdiv(width, meta["BLOCK_N"]),)

        bias_gradient_kernel[grid](dy.contiguous(), db, tokens, width)
        return dy, db


def add_bias(x, bias):
    return AddBias.apply(x, bias)


class Model(torch.nn.Module):
    def forward(self, x, bias):
        return add_bias(x, bias)


def get_inputs():
    return [torch.randn(600, 80).bfloat16(), torch.randn(80)]


def get_bench_inputs():
    return [torch.randn(65536, 384).bfloat16(), torch.randn(384)]


def get_init_inputs():
    return []


def expected(x, bias):
    return (x.float() + bias).to(x.dtype)
