"""Guards that the example's arguments, parameter, offsets and cotangents all leave on one side."""

import torch
import triton
import triton.language as tl


@triton.jit
def forward_kernel(x_ptr, w_ptr, gain_ptr, shift_ptr, out_ptr, n, heat, reach, N: tl.constexpr):
    row, col = tl.program_id(0), tl.arange(0, N)
    x = tl.load(x_ptr + row * n + col, mask=col < n)
    weight = tl.abs(tl.load(w_ptr + col, mask=col < n)) * tl.minimum(tl.load(gain_ptr), 50.0)
    y = x * weight + tl.load(shift_ptr + row)
    if heat == 0.0:
        y = -y
    tl.store(out_ptr + row * n + col, tl.where(col < reach, y + heat, 0.0), mask=col < n)


@triton.jit
def backward_kernel(g_ptr, out_ptr, n, N: tl.constexpr):
    at = tl.program_id(0) * n + tl.arange(0, N)
    live = tl.arange(0, N) < n
    tl.store(out_ptr + at, tl.clamp(tl.load(g_ptr + at, mask=live), -20.0, 30.0), mask=live)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, gain, shifts, temperature, window):
        out, (rows, n) = torch.empty_like(x), x.shape
        block = triton.next_power_of_2(n)
        forward_kernel[(rows,)](x, w, gain, shifts, out, n, temperature, window, block)
        return out

    @staticmethod
    def backward(ctx, g):
        out, (rows, n) = torch.empty_like(g), g.shape
        backward_kernel[(rows,)](g.contiguous(), out, n, triton.next_power_of_2(n))
        return out, None, None, None, None, None


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("gain", torch.tensor([2.0]))

    def forward(self, x, w, shifts, temperature=0.7, window=100_000, blend=0.5, mode="plain"):
        y = StraightThrough.apply(x, w, self.gain, shifts, temperature, window)
        if blend == 1.0:
            y = y + x
        if mode == "double":
            y = y * 2
        if mode == "half":
            y = y / 2
        return y * blend


def get_inputs():
    rows, n = 4, 24
    return [torch.randn(rows, n), torch.rand(n), torch.zeros(rows, dtype=torch.int32)]
