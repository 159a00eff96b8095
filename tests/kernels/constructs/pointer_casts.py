"""Reads and writes through pointers cast to a narrower, an equal and a wider type."""

import torch
import triton
import triton.language as tl


@triton.jit
def cast_kernel(x_ptr, bytes_ptr, out_ptr, halves_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < size
    bits = tl.load(x_ptr.to(tl.pointer_type(tl.int32)) + at, inside, 0)
    top = tl.load((x_ptr + at).to(tl.pointer_type(tl.int8)) + 3, inside, 0)
    word = tl.load(bytes_ptr.to(tl.pointer_type(tl.int32)) + at, inside, 0)
    tl.store(out_ptr + at, (bits ^ word) + top, inside)
    tl.store(halves_ptr.to(tl.pointer_type(tl.int32)) + at, bits, inside)


class Model(torch.nn.Module):
    def forward(self, x, packed):
        size = x.numel()
        out, halves = x.new_empty(size, dtype=torch.int32), x.new_empty(2 * size, dtype=torch.int16)
        cast_kernel[(triton.cdiv(size, 16),)](x, packed, out, halves, size, BLOCK=16)
        return out, halves


def get_inputs():
    size = 37
    return [torch.randn(size), torch.randint(256, (size, 4), dtype=torch.uint8)]
