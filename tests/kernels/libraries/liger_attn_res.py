import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_attn_res


class Model(torch.nn.Module):
    def forward(self, v, w_query, w_norm):
        return liger_attn_res(v, w_query, w_norm)


def get_inputs():
    return [normal(3, 2, 4, 32), normal(32), normal(32)]
