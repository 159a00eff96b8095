import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_softmax


class Model(torch.nn.Module):
    def forward(self, x):
        return liger_softmax(x)


def get_inputs():
    return [normal(8, 50)]
