"""Runs the source's backward pass, from cotangents that are random or all 1."""

import zlib
from collections.abc import Callable
from typing import Any

import torch

from max_evol.capture import cuda_shim, tensors
from max_evol.capture.spec import refusal
from max_evol.compat.torch_autograd import run_backward

type Tensors = dict[str, torch.Tensor]


def differentiate(
    run: Callable[[tuple[Any, ...]], Any],
    args: tuple[Any, ...],
    parameters: Tensors,
    keys: tuple[str, ...],
    ones: bool,
    scale: float = 1.0,
) -> tuple[Tensors, Tensors]:
    """Return the results and the gradients by name, and the cotangents by the key of their result.

    JAX may ask for the gradient of any float argument, so each one requires it. `keys` names the
    tensors that the source returns, in order.
    """
    given: Tensors = {}
    for number, arg in enumerate(args):
        tensors.tree_of(arg, f"arg{number}", given)
    leaves = {key: t.requires_grad_() for key, t in given.items() if t.is_floating_point()}
    leaves |= {f"parameter_{name}": t for name, t in parameters.items() if t.requires_grad}
    # From the data, so that it follows the run's seed and never repeats an input's numbers.
    with tensors.unobserved():
        first = zlib.crc32(b"".join(tensors.to_numpy(t).tobytes()[:256] for t in given.values()))
    with torch.enable_grad():
        returned = tensors.within(run(tensors.mapped(_writable, args)))
    results = {key: t for key, t in zip(keys, returned, strict=False) if t.requires_grad}
    if not results and any(tensor.is_complex() for tensor in given.values()):
        raise refusal("unsupported", "the gradients of complex arguments are not checked")
    if not results:
        raise refusal("source", "no result depends on an argument through autograd")
    with tensors.unobserved():
        cotangents = {
            key: torch.ones_like(result, memory_format=torch.contiguous_format)
            if ones
            else _drawn(result, seed) * scale
            for seed, (key, result) in enumerate(results.items(), first)
        }
        # A backward pass may reuse the memory of either.
        values = {key: result.detach().clone() for key, result in results.items()}
        spent = tuple(cotangent.clone() for cotangent in cotangents.values())
    with torch.autograd.set_multithreading_enabled(False), cuda_shim.pretend_cuda_again():
        found = run_backward(tuple(results.values()), spent, tuple(leaves.values()))
    with tensors.unobserved():
        for (key, leaf), gradient in zip(leaves.items(), found, strict=True):
            values[f"grad_{key}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return values, cotangents


def _writable(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor that requires a gradient, since autograd forbids writes to a leaf."""
    return tensor.clone() if tensor.requires_grad else tensor


def _drawn(like: torch.Tensor, seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(like.shape, generator=generator, device="cpu").to(like.device, like.dtype)
