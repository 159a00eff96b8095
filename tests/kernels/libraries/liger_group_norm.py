import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_group_norm


class Model(torch.nn.Module):
    def forward(self, x, affine_scaling_weight, affine_shifting_bias, num_channels, num_groups, eps):
        return liger_group_norm(x, affine_scaling_weight, affine_shifting_bias, num_channels, num_groups, eps)


def get_inputs():
    return [normal(2, 8, 16), normal(8), normal(8), 8, 2, 1e-06]
