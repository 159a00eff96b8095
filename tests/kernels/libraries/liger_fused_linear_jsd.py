import torch
from _draws import normal
from liger_kernel.transformers.functional import liger_fused_linear_jsd


class Model(torch.nn.Module):
    def forward(self, student_input, student_weight, teacher_input, teacher_weight):
        return liger_fused_linear_jsd(student_input, student_weight, teacher_input, teacher_weight)


def get_inputs():
    return [normal(8, 32), normal(50, 32), normal(8, 32), normal(50, 32)]
