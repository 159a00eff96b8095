import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_mhc_pre


class Model(torch.nn.Module):
    def forward(self, x, h_pre):
        return liger_mhc_pre(x, h_pre)


def get_inputs():
    return [normal(1, 4, 4, 32), normal(1, 4, 4)]
