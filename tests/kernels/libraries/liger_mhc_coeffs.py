import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_mhc_coeffs


class Model(torch.nn.Module):
    def forward(self, x, phi, b, alpha_pre, alpha_post, alpha_res):
        return liger_mhc_coeffs(x, phi, b, alpha_pre, alpha_post, alpha_res, allow_fp32=True, tmax=3)


def get_inputs():
    return [normal(1, 4, 4, 32), normal(128, 24), normal(24), normal(), normal(), normal()]
