import torch
from _draws import ids, normal
from liger_kernel.transformers.functional import liger_cross_entropy


class Model(torch.nn.Module):
    def forward(self, input, target):
        return liger_cross_entropy(input, target, softcap=30.0, label_smoothing=0.1)


def get_inputs():
    return [normal(8, 50), ids(50, 8)]
