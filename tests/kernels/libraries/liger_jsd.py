import torch
from _draws import log_probabilities
from liger_kernel.transformers.functional import liger_jsd


class Model(torch.nn.Module):
    def forward(self, input, target):
        return liger_jsd(input, target)


def get_inputs():
    return [log_probabilities(8, 50), log_probabilities(8, 50)]
