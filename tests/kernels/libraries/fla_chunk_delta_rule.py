import torch
from _draws import normal, uniform, unit_vectors
from fla.ops.delta_rule import chunk_delta_rule


class Model(torch.nn.Module):
    def forward(self, q, k, v, beta):
        return chunk_delta_rule(q, k, v, beta)


def get_inputs():
    return [normal(1, 64, 2, 16).half(), unit_vectors(1, 64, 2, 16).half(), normal(1, 64, 2, 16).half(), uniform(1, 64, 2).half()]
