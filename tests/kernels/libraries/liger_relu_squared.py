import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_relu_squared


class Model(torch.nn.Module):
    def forward(self, x):
        return liger_relu_squared(x)


def get_inputs():
    return [normal(8, 64)]
