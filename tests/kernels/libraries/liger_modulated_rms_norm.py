import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_modulated_rms_norm


class Model(torch.nn.Module):
    def forward(self, x, w, scale, shift):
        return liger_modulated_rms_norm(x, w, scale, shift)


def get_inputs():
    return [normal(2, 8, 64), normal(64), normal(2, 64), normal(2, 64)]
