import torch
from _draws import normal
from fla.ops.retention import chunk_retention


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return chunk_retention(q, k, v)


def get_inputs():
    return [normal(1, 64, 2, 16), normal(1, 64, 2, 16), normal(1, 64, 2, 16)]
