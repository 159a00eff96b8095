"""A spin lock around a plain read and write, with a flag that says who came first."""

import torch
import triton
import triton.language as tl


@triton.jit
def sum_kernel(x_ptr, out_ptr, locks_ptr, width, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    row, cols = tl.program_id(0), tl.arange(0, BLOCK)
    lock = locks_ptr + row % GROUPS
    out = out_ptr + row % GROUPS * width + cols
    total = tl.load(x_ptr + row * width + cols, cols < width)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    if tl.load(lock + GROUPS) == 0:
        tl.atomic_xchg(lock + GROUPS, 1)
    else:
        total += tl.load(out, cols < width)
    tl.store(out, total, cols < width)
    tl.debug_barrier()
    tl.atomic_xchg(lock, 0)


class Model(torch.nn.Module):
    def forward(self, x):
        rows, width = x.shape
        out, locks = x.new_zeros(2, width), x.new_zeros(4, dtype=torch.int32)
        sum_kernel[(rows,)](x, out, locks, width, GROUPS=2, BLOCK=triton.next_power_of_2(width))
        return out


def get_inputs():
    return [torch.randint(-99, 99, (7, 20), dtype=torch.int32)]
