import torch
from _draws import block_triangle
from torch.sparse._triton_ops import bsr_softmax


class Model(torch.nn.Module):
    def forward(self, input):
        return bsr_softmax(input)


def get_inputs():
    return [block_triangle(64)]
