import torch
from _draws import normal
from fla.modules.norm.l2norm import l2norm


class Model(torch.nn.Module):
    def forward(self, x):
        return l2norm(x)


def get_inputs():
    return [normal(8, 64)]
