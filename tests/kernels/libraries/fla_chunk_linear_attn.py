import torch
from _draws import normal
from fla.ops.linear_attn import chunk_linear_attn


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return chunk_linear_attn(q, k, v, normalize=False)


def get_inputs():
    return [normal(1, 64, 2, 16), normal(1, 64, 2, 16), normal(1, 64, 2, 16)]
