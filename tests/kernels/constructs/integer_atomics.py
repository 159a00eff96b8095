"""Atomics on tiles of integers, where several lanes meet at one address, and a histogram."""

import torch
import triton
import triton.language as tl


@triton.jit
def tally_kernel(x_ptr, out_ptr, own_ptr, old_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    x = tl.load(x_ptr + at, inside)
    slot = out_ptr + (x & 7)
    tl.atomic_max(slot, x, inside)
    tl.atomic_min(slot + 8, x, inside)
    tl.atomic_or(slot + 16, x, inside)
    tl.atomic_xor(slot + 24, x, inside)
    tl.atomic_and(slot + 32, x | 0x55, inside)
    tl.atomic_add(out_ptr + 40 + tl.arange(0, 8), tl.histogram(x & 7, 8, inside))
    before = tl.atomic_add(own_ptr + at, x, inside)
    tl.store(old_ptr + at, before + tl.atomic_xchg(own_ptr + at, 3 * x, inside), inside)


class Model(torch.nn.Module):
    def forward(self, x):
        out, own, old = x.new_full((48,), 0x2F), x + 1, torch.empty_like(x)
        tally_kernel[(triton.cdiv(x.numel(), 16),)](x, out, own, old, x.numel(), BLOCK=16)
        return out, own, old


def get_inputs():
    return [torch.randint(-999, 999, (37,), dtype=torch.int32)]
