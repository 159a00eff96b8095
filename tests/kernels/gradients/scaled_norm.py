"""A module around an autograd.Function: saved tensors and numbers, a view, a detached branch."""

import torch
import triton
import triton.language as tl


@triton.jit
def norm_kernel(x_ptr, w_ptr, y_ptr, rstd_ptr, width, eps, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * width + cols, cols < width, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x) / width + eps)
    tl.store(rstd_ptr + row, rstd)
    w = tl.load(w_ptr + cols, cols < width)
    tl.store(y_ptr + row * width + cols, x * rstd * w, cols < width)


@triton.jit
def norm_backward_kernel(dy_ptr, x_ptr, w_ptr, rstd_ptr, dw_ptr, width, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    at, inside = row * width + cols, cols < width
    dy, rstd = tl.load(dy_ptr + at, inside, 0.0), tl.load(rstd_ptr + row)
    unit = tl.load(x_ptr + at, inside, 0.0) * rstd
    scaled = dy * tl.load(w_ptr + cols, inside, 0.0)
    tl.store(dw_ptr + at, dy * unit, inside)
    tl.store(dy_ptr + at, (scaled - unit * tl.sum(scaled * unit) / width) * rstd, inside)


def norm_forward(x, w, eps):
    y, rstd = torch.empty_like(x), x.new_empty(x.shape[0])
    block = triton.next_power_of_2(x.shape[1])
    norm_kernel[(x.shape[0],)](x, w, y, rstd, x.shape[1], eps, BLOCK=block)
    return y, rstd, block


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, eps):
        rows = x.reshape(-1, x.shape[-1])
        y, rstd, ctx.block = norm_forward(rows, w, eps)
        ctx.save_for_backward(rows, w, rstd)
        return y.view(x.shape)

    @staticmethod
    def backward(ctx, dy):
        rows, w, rstd = ctx.saved_tensors
        dy, dw = dy.contiguous(), torch.empty(rows.shape, device="cuda")
        grid = (rows.shape[0],)
        norm_backward_kernel[grid](dy, rows, w, rstd, dw, rows.shape[1], BLOCK=ctx.block)
        return dy, dw, None  # autograd sums `dw` over its rows


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(24))

    def forward(self, x, gate):
        return Norm.apply(x.transpose(0, 1), self.weight, 1e-5) * gate + gate.detach()


def get_inputs():
    return [torch.randn(2, 3, 24), torch.randn(24)]
