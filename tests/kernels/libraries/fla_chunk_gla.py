import torch
from _draws import log_gates, normal
from fla.ops.gla import chunk_gla


class Model(torch.nn.Module):
    def forward(self, q, k, v, g):
        return chunk_gla(q, k, v, g)


def get_inputs():
    return [normal(1, 64, 2, 16), normal(1, 64, 2, 16), normal(1, 64, 2, 16), log_gates(1, 64, 2, 16)]
