"""The gradient of a bias: a sum over all tokens, one block of columns per program."""

import torch
import triton
import triton.language as tl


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


def bias_gradient(dy):
    tokens, width = dy.shape
    db = torch.empty(width, dtype=torch.float32, device=dy.device)
    bias_gradient_kernel[lambda meta: (triton.cdiv(width, meta["BLOCK_N"]),)](dy, db, tokens, width)
    return db


class Model(torch.nn.Module):
    def forward(self, dy):
        return bias_gradient(dy)


def get_inputs():
    return [torch.randn(600, 80).bfloat16()]


def get_bench_inputs():
    return [torch.randn(65536, 768).bfloat16()]


def get_init_inputs():
    return []


def expected(dy):
    return dy.float().sum(0)
