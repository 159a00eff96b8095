"""A recurrence whose state lives in global memory: each pass reads what the last one stored."""

import torch
import triton
import triton.language as tl


@triton.jit
def decay_kernel(x_ptr, steps, width, BLOCK: tl.constexpr):
    cols = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = cols < width
    for t in range(1, steps):
        last = tl.load(x_ptr + (t - 1) * width + cols, inside)
        here = x_ptr + t * width + cols
        tl.store(here, 0.5 * last + tl.load(here, inside), inside)
        tl.debug_barrier()


class Model(torch.nn.Module):
    def forward(self, x):
        decay_kernel[(triton.cdiv(x.shape[1], 128),)](x, *x.shape, BLOCK=128)


def get_inputs():
    return [torch.randn(6, 150)]
