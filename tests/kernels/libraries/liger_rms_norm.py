import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_rms_norm


class Model(torch.nn.Module):
    def forward(self, x, w, eps):
        return liger_rms_norm(x, w, eps)


def get_inputs():
    return [normal(2, 8, 64), normal(64), 1e-06]
