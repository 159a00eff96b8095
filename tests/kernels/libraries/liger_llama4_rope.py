import torch
from _draws import normal
from liger_kernel.ops.llama4_rope import LigerLlama4RopeFunction


class Model(torch.nn.Module):
    def forward(self, q, k, freqs_cis):
        return LigerLlama4RopeFunction.apply(q, k, freqs_cis)


def get_inputs():
    return [normal(1, 8, 4, 16), normal(1, 8, 2, 16), torch.polar(torch.ones(8, 8), normal(8, 8))]
