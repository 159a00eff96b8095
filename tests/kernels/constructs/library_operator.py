"""An operator that is registered for CUDA through `torch.library.Library`."""

import torch
import triton
import triton.language as tl


@triton.jit
def halve_kernel(x_ptr, out_ptr, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + at, tl.load(x_ptr + at, at < size) / 2, at < size)


def halve(x):
    out = torch.empty_like(x)
    halve_kernel[(triton.cdiv(x.numel(), 16),)](x, out, x.numel(), BLOCK=16)
    return out


library = torch.library.Library("max_evol_constructs", "FRAGMENT")
library.define("halve(Tensor x) -> Tensor")
library.impl("halve", halve, "CUDA")


class Model(torch.nn.Module):
    def forward(self, x):
        return torch.ops.max_evol_constructs.halve(x) + torch.ops.max_evol_constructs.halve.default(x)


def get_inputs():
    return [torch.randn(37)]
