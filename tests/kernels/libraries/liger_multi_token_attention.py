import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_multi_token_attention


class Model(torch.nn.Module):
    def forward(self, scores, weight):
        return liger_multi_token_attention(scores, weight, padding=1)


def get_inputs():
    return [normal(1, 2, 16, 16), normal(2, 2, 3, 3)]
