"""The gradient of a low-rank adapter's weight, x.T @ dy: a small result, summed over all tokens."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k}, num_warps=4, num_stages=s)
        for m, n, k, s in [(64, 64, 64, 4), (64, 16, 128, 4), (32, 32, 128, 5)]
    ],
    key=["tokens", "width", "rank"],
)
@triton.jit
def lora_gradient_kernel(
    x_ptr, dy_ptr, dw_ptr, tokens, width, rank,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    cols = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    for start in range(0, tokens, BLOCK_K):
        ks = start + tl.arange(0, BLOCK_K)
        x_mask = (ks[:, None] < tokens) & (rows[None, :] < width)
        dy_mask = (ks[:, None] < tokens) & (cols[None, :] < rank)
        x = tl.load(x_ptr + ks[:, None] * width + rows[None, :], mask=x_mask, other=0.0)
        dy = tl.load(dy_ptr + ks[:, None] * rank + cols[None, :], mask=dy_mask, other=0.0)
        acc = tl.dot(tl.trans(x), dy, acc)
    mask = (rows[:, None] < width) & (cols[None, :] < rank)
    tl.store(dw_ptr + rows[:, None] * rank + cols[None, :], acc, mask=mask)


def lora_gradient(x, dy):
    (tokens, width), rank = x.shape, dy.shape[1]
    dw = torch.empty(width, rank, dtype=x.dtype, device=x.device)

    def grid(meta):
        return triton.cdiv(width, meta["BLOCK_M"]), triton.cdiv(rank, meta["BLOCK_N"])

    lora_gradient_kernel[grid](x, dy, dw, tokens, width, rank)
    return dw


class Model(torch.nn.Module):
    def forward(self, x, dy):
        return lora_gradient(x, dy)


def get_inputs():
    return [torch.randn(300, 80).bfloat16(), torch.randn(300, 32).bfloat16()]


def get_bench_inputs():
    return [torch.randn(32768, 1024).bfloat16(), torch.randn(32768, 64).bfloat16()]


def get_init_inputs():
    return []


def expected(x, dy):
    return (x.float().T @ dy.float()).to(x.dtype)
