import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_poly_norm


class Model(torch.nn.Module):
    def forward(self, x, w, b):
        return liger_poly_norm(x, w, b)


def get_inputs():
    return [normal(2, 8, 64), normal(3), normal()]
