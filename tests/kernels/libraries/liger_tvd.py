import torch
from _draws import probabilities
from liger_kernel.transformers.functional import liger_tvd


class Model(torch.nn.Module):
    def forward(self, input, target):
        return liger_tvd(input, target)


def get_inputs():
    return [probabilities(8, 50), probabilities(8, 50)]
