"""Inputs for the calls into published libraries."""

import torch
from torch.nn import functional


def normal(*shape):
    return torch.randn(shape)


def uniform(*shape):
    return torch.rand(shape)


def ids(limit, *shape):
    return torch.randint(limit, shape)


def probabilities(*shape):
    return normal(*shape).softmax(-1)


def log_probabilities(*shape):
    return normal(*shape).log_softmax(-1)


def log_gates(*shape):
    return functional.logsigmoid(normal(*shape))


def unit_vectors(*shape):
    return functional.normalize(normal(*shape), dim=-1)


def block_triangle(size, block=16):
    """A block-lower-triangular matrix, in PyTorch's BSR layout."""
    blocks = torch.arange(size) // block
    return (normal(size, size) * (blocks[:, None] >= blocks)).to_sparse_bsr((block, block))
