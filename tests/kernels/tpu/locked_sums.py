"""Rows add into one of a few partial sums, each behind a spin lock."""

import torch
import triton
import triton.language as tl


@triton.jit
def locked_kernel(x, sums, locks, width, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * width + cols, mask=cols < width)
    lock, partial = locks + row % GROUPS, sums + row % GROUPS * width + cols
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.load(lock + GROUPS) == 0:
        tl.atomic_xchg(lock + GROUPS, 1)
    else:
        values += tl.load(partial, mask=cols < width)
    tl.store(partial, values, mask=cols < width)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


class Model(torch.nn.Module):
    def forward(self, x):
        rows, width = x.shape
        sums = x.new_zeros((4, width))
        locks = torch.zeros(8, dtype=torch.int32, device=x.device)
        locked_kernel[(rows,)](x, sums, locks, width, 4, triton.next_power_of_2(width))
        return sums


def get_inputs():
    return [torch.randn(14, 45)]


def get_init_inputs():
    return []
