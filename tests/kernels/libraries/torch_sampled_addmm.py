import torch
from _draws import block_triangle, normal
from torch.sparse._triton_ops import sampled_addmm


class Model(torch.nn.Module):
    def forward(self, input, mat1, mat2):
        return sampled_addmm(input, mat1, mat2)


def get_inputs():
    return [block_triangle(64), normal(64, 32), normal(32, 64)]
