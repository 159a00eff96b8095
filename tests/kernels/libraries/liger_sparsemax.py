import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_sparsemax


class Model(torch.nn.Module):
    def forward(self, input):
        return liger_sparsemax(input)


def get_inputs():
    return [normal(8, 50)]
