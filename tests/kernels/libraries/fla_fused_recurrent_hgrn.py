import torch
from _draws import log_gates, normal
from fla.ops.hgrn import fused_recurrent_hgrn


class Model(torch.nn.Module):
    def forward(self, x, g):
        return fused_recurrent_hgrn(x, g)


def get_inputs():
    return [normal(1, 32, 32), log_gates(1, 32, 32)]
