"""examples/matmul.py, with its result rounded toward zero."""

import torch
import triton
import triton.language as tl


@triton.autotune(
    configs=[
        triton.Config({"BM": bm, "BN": bn, "BK": 64}, num_warps=w, num_stages=s)
        for bm, bn, w, s in [(64, 64, 4, 4), (128, 128, 4, 4), (128, 128, 8, 4), (128, 256, 8, 3)]
    ],
    key=["M", "N", "K"],
)
@triton.jit
def matmul_kernel(
    a_ptr, b_ptr, bias_ptr, c_ptr, M, N, K,
    stride_am, stride_ak, stride_bk, stride_bn, stride_cm,
    BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    pid = tl.program_id(0)
    per_group = GROUP * tl.cdiv(N, BN)
    first = pid // per_group * GROUP
    height = tl.minimum(tl.cdiv(M, BM) - first, GROUP)
    rows = (first + pid % per_group % height) * BM + tl.arange(0, BM)
    cols = pid % per_group // height * BN + tl.arange(0, BN)
    ks = tl.arange(0, BK)

    a_tile = a_ptr + rows[:, None] * stride_am + ks[None, :] * stride_ak
    b_tile = b_ptr + ks[:, None] * stride_bk + cols[None, :] * stride_bn
    acc = tl.zeros((BM, BN), tl.float32)
    for k in range(0, K, BK):
        a = tl.load(a_tile, mask=(rows[:, None] < M) & (ks[None, :] < K - k), other=0.0)
        b = tl.load(b_tile, mask=(ks[:, None] < K - k) & (cols[None, :] < N), other=0.0)
        acc = tl.dot(a, b, acc)
        a_tile += BK * stride_ak
        b_tile += BK * stride_bk

    acc += tl.load(bias_ptr + cols, mask=cols < N, other=0.0).to(tl.float32)[None, :]
    c = tl.maximum(acc, 0.0).to(c_ptr.dtype.element_ty, fp_downcast_rounding="rtz")
    inside = (rows[:, None] < M) & (cols[None, :] < N)
    tl.store(c_ptr + rows[:, None] * stride_cm + cols[None, :], c, mask=inside)


def matmul(a, b, bias):
    (M, K), N = a.shape, b.shape[1]
    c = torch.empty((M, N), device=a.device, dtype=a.dtype)

    def grid(meta):
        return (triton.cdiv(M, meta["BM"]) * triton.cdiv(N, meta["BN"]),)

    matmul_kernel[grid](a, b, bias, c, M, N, K, *a.stride(), *b.stride(), c.stride(0), GROUP=8)
    return c


class Model(torch.nn.Module):
    def forward(self, a, b, bias):
        return matmul(a, b, bias)


def _inputs(m, k, n):
    return [torch.randn(shape).bfloat16() for shape in [(m, k), (k, n), (n,)]]


def get_inputs():
    return _inputs(200, 168, 136)


def get_bench_inputs():
    return _inputs(8192, 4096, 8192)


def get_init_inputs():
    return []
