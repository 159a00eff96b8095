import torch
from _draws import log_probabilities, probabilities
from liger_kernel.transformers.functional import liger_kl_div


class Model(torch.nn.Module):
    def forward(self, input, target):
        return liger_kl_div(input, target)


def get_inputs():
    return [log_probabilities(8, 50), probabilities(8, 50)]
