import torch
from _draws import ids, normal
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy


class Model(torch.nn.Module):
    def forward(self, input, weight, target):
        return liger_fused_linear_cross_entropy(input, weight, target)


def get_inputs():
    return [normal(8, 32), normal(50, 32), ids(50, 8)]
