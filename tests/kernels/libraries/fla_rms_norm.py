import torch
from _draws import normal
from fla.modules.norm.layernorm import rms_norm


class Model(torch.nn.Module):
    def forward(self, x, weight, bias):
        return rms_norm(x, weight, bias)


def get_inputs():
    return [normal(8, 64), normal(64), None]
