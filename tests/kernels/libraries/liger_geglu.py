import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_geglu


class Model(torch.nn.Module):
    def forward(self, a, b):
        return liger_geglu(a, b)


def get_inputs():
    return [normal(2, 8, 64), normal(2, 8, 64)]
