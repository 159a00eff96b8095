import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_layer_norm


class Model(torch.nn.Module):
    def forward(self, x, w, b, eps):
        return liger_layer_norm(x, w, b, eps)


def get_inputs():
    return [normal(2, 8, 64), normal(64), normal(64), 1e-06]
