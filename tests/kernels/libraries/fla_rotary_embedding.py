import torch
from _draws import normal
from fla.modules.rotary import rotary_embedding


class Model(torch.nn.Module):
    def forward(self, x, cos, sin):
        return rotary_embedding(x, cos, sin)


def get_inputs():
    return [normal(1, 16, 2, 16), normal(16, 8), normal(16, 8)]
