"""Tensor descriptors that the launcher makes."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor


@triton.jit
def double_kernel(x_desc, y_desc, sums_desc, BLOCK: tl.constexpr):
    row, col = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    x = x_desc.load([row, col])
    y_desc.store([row, col], 2 * x + 1)
    sums_desc.atomic_add([row, col], x)


class Model(torch.nn.Module):
    def forward(self, x):
        y, sums = torch.empty_like(x), torch.ones_like(x)
        described = [TensorDescriptor.from_tensor(t, [16, 16]) for t in (x, y, sums)]
        double_kernel[(triton.cdiv(x.shape[0], 16), triton.cdiv(x.shape[1], 16))](*described, 16)
        return y, sums


def get_inputs():
    return [torch.randn(19, 24)]
