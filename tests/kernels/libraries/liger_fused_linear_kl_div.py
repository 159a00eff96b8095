import torch
from _draws import normal, probabilities
from liger_kernel.transformers.functional import liger_fused_linear_kl_div


class Model(torch.nn.Module):
    def forward(self, student_input, student_weight, target):
        return liger_fused_linear_kl_div(student_input, student_weight, target)


def get_inputs():
    return [normal(8, 32), normal(50, 32), probabilities(8, 50)]
