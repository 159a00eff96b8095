import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_dyt


class Model(torch.nn.Module):
    def forward(self, x, alpha, gamma, beta):
        return liger_dyt(x, alpha, gamma, beta)


def get_inputs():
    return [normal(2, 8, 64), normal(1), normal(64), normal(64)]
