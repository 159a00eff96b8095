import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_rope


class Model(torch.nn.Module):
    def forward(self, q, k, cos, sin):
        return liger_rope(q, k, cos, sin)


def get_inputs():
    return [normal(2, 4, 8, 16), normal(2, 2, 8, 16), normal(1, 8, 16), normal(1, 8, 16)]
