"""Single PTX instructions, in a loop whose index is divided."""

import torch
import triton
import triton.language as tl


@triton.jit
def ptx(instruction: tl.constexpr, x):
    return tl.inline_asm_elementwise(instruction, "=f,f", [x], tl.float32, True, 1)


@triton.jit
def gate_kernel(x_ptr, y_ptr, size, every, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + at, at < size)
    for step in range(3):
        if step % every == 0:
            x = ptx("rcp.approx.ftz.f32 $0, $1;", 1 + ptx("ex2.approx.ftz.f32 $0, $1;", -x))
    tl.store(y_ptr + at, x, at < size)


class Model(torch.nn.Module):
    def forward(self, x):
        y = torch.empty_like(x)
        gate_kernel[(triton.cdiv(x.numel(), 16),)](x, y, x.numel(), 2, BLOCK=16)
        return y


def get_inputs():
    return [torch.randn(37)]
