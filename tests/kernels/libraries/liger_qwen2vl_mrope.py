import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_qwen2vl_mrope


class Model(torch.nn.Module):
    def forward(self, q, k, cos, sin, mrope_section):
        return liger_qwen2vl_mrope(q, k, cos, sin, mrope_section)


def get_inputs():
    return [normal(2, 4, 8, 16), normal(2, 2, 8, 16), normal(3, 2, 8, 16), normal(3, 2, 8, 16), [2, 3, 3]]
