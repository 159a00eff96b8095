import torch
from _draws import normal
from fla.modules.activations import swiglu


class Model(torch.nn.Module):
    def forward(self, x0, x1):
        return swiglu(x0, x1)


def get_inputs():
    return [normal(8, 64), normal(8, 64)]
