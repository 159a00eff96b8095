import torch
from _draws import normal
from fla.ops.utils import chunk_local_cumsum


class Model(torch.nn.Module):
    def forward(self, g, chunk_size):
        return chunk_local_cumsum(g, chunk_size)


def get_inputs():
    return [normal(1, 64, 2), 16]
