"""Finds arguments that share memory, which a port takes as separate arrays."""

import itertools
from dataclasses import dataclass

import numpy as np
import torch

from max_evol.capture import tensors


@dataclass(frozen=True)
class Overlap:
    """Two tensors of one call that share memory, and where that call is."""

    first: int  # positions among the call's tensors
    second: int
    whole: bool  # they are the same view
    file: str | None = None
    line: int | None = None


def overlaps(args: object, file: str | None, line: int | None = None) -> tuple[Overlap, ...]:
    """Return each pair of dense tensors in `args` that have a byte in common."""
    found = []
    dense = [(i, t) for i, t in enumerate(tensors.within(args)) if t.layout == torch.strided]
    for (i, a), (j, b) in itertools.combinations(dense, 2):
        if tensors.storage_id(a) != tensors.storage_id(b) or not a.numel():
            continue
        if (whole := _view(a) == _view(b)) or (_bytes(a) & _bytes(b)).any():
            found.append(Overlap(i, j, whole, file, line))
    return tuple(found)


def _view(tensor: torch.Tensor) -> object:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()


def _bytes(tensor: torch.Tensor) -> np.ndarray:
    """Return which bytes of its storage a tensor covers."""
    size, covered = tensor.element_size(), np.zeros(tensor.untyped_storage().nbytes(), bool)
    strides = (*(stride * size for stride in tensor.stride()), 1)
    start = covered[tensor.storage_offset() * size :]
    np.lib.stride_tricks.as_strided(start, (*tensor.shape, size), strides)[...] = True
    return covered
