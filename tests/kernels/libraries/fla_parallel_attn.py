import torch
from _draws import normal
from fla.ops.attn import parallel_attn


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return parallel_attn(q, k, v)


def get_inputs():
    return [normal(1, 64, 2, 16), normal(1, 64, 2, 16), normal(1, 64, 2, 16)]
