import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_mhc_post_res


class Model(torch.nn.Module):
    def forward(self, x, f_out, h_post, h_res):
        return liger_mhc_post_res(x, f_out, h_post, h_res)


def get_inputs():
    return [normal(1, 4, 4, 32), normal(1, 4, 32), normal(1, 4, 4), normal(1, 4, 4, 4)]
