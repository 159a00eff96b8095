import torch
from _draws import block_triangle, normal
from torch.sparse._triton_ops import bsr_dense_addmm


class Model(torch.nn.Module):
    def forward(self, input, bsr, dense):
        return bsr_dense_addmm(input, bsr, dense)


def get_inputs():
    return [normal(64, 32), block_triangle(64), normal(64, 32)]
