import torch
from _draws import block_triangle, normal
from torch.sparse._triton_ops import bsr_scatter_mm


class Model(torch.nn.Module):
    def forward(self, bsr, other):
        return bsr_scatter_mm(bsr, other)


def get_inputs():
    return [block_triangle(64), normal(64, 32)]
