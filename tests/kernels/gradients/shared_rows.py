"""A loss whose labels are checked on the host, and whose backward programs share out the rows."""

import math

import torch
import triton
import triton.language as tl

PROGRAMS = 3


@triton.jit
def forward_kernel(x_ptr, w_ptr, label_ptr, loss_ptr, N, ignored, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    label = tl.load(label_ptr + row)
    if label == ignored:
        return
    x = tl.load(x_ptr + row * N + cols, cols < N, 0.0)
    w = tl.load(w_ptr + cols, cols < N, 0.0)
    tl.store(loss_ptr + row, tl.sum(x * x * w) - tl.load(x_ptr + row * N + label))


@triton.jit
def backward_kernel(x_ptr, w_ptr, g_ptr, dx_ptr, dw_ptr, M, N, share, BLOCK: tl.constexpr):
    program, cols = tl.program_id(0), tl.arange(0, BLOCK)
    w = tl.load(w_ptr + cols, cols < N, 0.0)
    dw = tl.zeros([BLOCK], tl.float32)
    for row in range(program * share, min((program + 1) * share, M)):
        x, g = tl.load(x_ptr + row * N + cols, cols < N, 0.0), tl.load(g_ptr + row)
        tl.store(dx_ptr + row * N + cols, 2 * g * x * w, cols < N)
        dw += g * x * x
    tl.store(dw_ptr + program * N + cols, dw, cols < N)


class Loss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, labels, ignored):
        M, N = x.shape
        kept = labels != ignored
        assert (labels * kept).max() < N
        assert (labels * kept).min() >= 0
        # An ignored row keeps this zero.
        loss = torch.zeros(M, device=x.device)
        forward_kernel[(M,)](x, w, labels, loss, N, ignored, triton.next_power_of_2(N))
        ctx.save_for_backward(x, w, labels, kept)
        return loss

    @staticmethod
    def backward(ctx, g):
        x, w, labels, kept = ctx.saved_tensors
        M, N = x.shape
        g = g * kept
        # Each program has a row of its own, so none needs an atomic.
        dx, partial = torch.empty_like(x), x.new_empty(PROGRAMS, N)
        share, block = math.ceil(M / PROGRAMS), triton.next_power_of_2(N)
        backward_kernel[(PROGRAMS,)](x, w, g, dx, partial, M, N, share, block)
        # The label's own logit is subtracted.
        picked = labels[:, None] == torch.arange(N, device=x.device)
        return dx - g[:, None] * picked, partial.sum(0), None, None


class Model(torch.nn.Module):
    def forward(self, x, w, labels):
        return Loss.apply(x, w, labels, -100)


def get_inputs():
    labels = torch.randint(0, 128, (16,))
    labels[::5] = -100
    return [torch.randn(16, 128), torch.randn(128), labels]


def get_init_inputs():
    return []
