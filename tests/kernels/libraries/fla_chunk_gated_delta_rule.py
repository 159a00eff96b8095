import torch
from _draws import log_gates, normal, uniform, unit_vectors
from fla.ops.gated_delta_rule import chunk_gated_delta_rule


class Model(torch.nn.Module):
    def forward(self, q, k, v, g, beta):
        return chunk_gated_delta_rule(q, k, v, g, beta)


def get_inputs():
    return [normal(1, 64, 2, 16), unit_vectors(1, 64, 2, 16), normal(1, 64, 2, 16), log_gates(1, 64, 2), uniform(1, 64, 2)]
