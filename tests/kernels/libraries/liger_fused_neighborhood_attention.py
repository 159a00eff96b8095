import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_fused_neighborhood_attention


class Model(torch.nn.Module):
    def forward(self, query, key, value, kernel_size):
        return liger_fused_neighborhood_attention(query, key, value, kernel_size)


def get_inputs():
    return [normal(1, 2, 16, 16), normal(1, 2, 16, 16), normal(1, 2, 16, 16), 3]
