"""A convolution, channels last, whose long loop over channels lies around those over taps."""

import torch
import triton
import triton.language as tl


@triton.jit
def conv2d_kernel(x_ptr, w_ptr, y_ptr, H, W, C, F, R, BP: tl.constexpr, BF: tl.constexpr):
    pixels = tl.program_id(0) * BP + tl.arange(0, BP)
    outs = tl.program_id(1) * BF + tl.arange(0, BF)
    acc = tl.zeros((BP, BF), tl.float32)
    for c in range(C):
        for r in range(R):
            for s in range(R):
                h, w = pixels // W + r - R // 2, pixels % W + s - R // 2
                inside = (h >= 0) & (h < H) & (w >= 0) & (w < W)
                x = tl.load(x_ptr + (h * W + w) * C + c, inside, 0.0)
                weight = tl.load(w_ptr + ((r * R + s) * C + c) * F + outs, outs < F, 0.0)
                acc += weight[None, :].to(tl.float32) * x[:, None].to(tl.float32)
    mask = (pixels[:, None] < H * W) & (outs[None, :] < F)
    tl.store(y_ptr + pixels[:, None] * F + outs[None, :], tl.maximum(acc, 0.0), mask)


def run(x, weight):
    (H, W, C), (R, _, _, F) = x.shape, weight.shape
    y = x.new_empty(H, W, F)
    grid = triton.cdiv(H * W, 64), triton.cdiv(F, 64)
    conv2d_kernel[grid](x, weight, y, H, W, C, F, R, 64, 64)
    return y


class Model(torch.nn.Module):
    def forward(self, x, weight):
        return run(x, weight)


def get_inputs():
    return [torch.randn(6, 7, 20).bfloat16(), torch.randn(3, 3, 20, 24).bfloat16()]


def get_bench_inputs():
    return [torch.randn(128, 128, 128).bfloat16(), torch.randn(3, 3, 128, 128).bfloat16()]


def get_init_inputs():
    return []
