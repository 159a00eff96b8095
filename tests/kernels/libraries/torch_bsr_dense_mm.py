import torch
from _draws import block_triangle, normal
from torch.sparse._triton_ops import bsr_dense_mm


class Model(torch.nn.Module):
    def forward(self, bsr, dense):
        return bsr_dense_mm(bsr, dense)


def get_inputs():
    return [block_triangle(64), normal(64, 32)]
