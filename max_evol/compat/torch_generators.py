"""Makes the seed and the offset that a launcher reads from CUDA's generator a draw like any other.

Or else they would be constants, and a port would drop out the same elements in every call.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from max_evol.compat.torch_cuda import is_users_frame

_LIMIT = 1 << 20
_STATE_BYTES = 16


class _State(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def view(self, *args: Any) -> Any:
        return torch.randint(_LIMIT, (2,)) if args == (torch.int64,) else super().view(*args)

    def clone(self, **options: Any) -> Any:
        return torch.Tensor._make_subclass(_State, super().clone(**options))


class _DefaultGenerator:
    """A card's own generator, or without a card one that keeps nothing."""

    def __init__(self, real: Any) -> None:
        self.real = real

    def __getattr__(self, name: str) -> Any:
        if name in ("initial_seed", "get_offset") and is_users_frame(sys._getframe(1)):
            return lambda: torch.randint(_LIMIT, ()).item()
        if self.real is None and name in ("set_state", "set_offset", "manual_seed"):
            return lambda value: self
        return getattr(self.real, name)

    def get_state(self) -> torch.Tensor:
        with torch._C.DisableTorchFunction():
            none = torch.zeros(_STATE_BYTES, dtype=torch.uint8, device="cpu")
            return torch.Tensor._make_subclass(_State, self.real.get_state() if self.real else none)


@contextlib.contextmanager
def drawn_states(has_gpu: bool) -> Iterator[None]:
    """Give a block generators whose seed and offset are drawn as the user's code reads them."""
    if has_gpu:
        torch.cuda.init()
    reals = [getattr(each, "real", each) for each in torch.cuda.default_generators] or [None]
    generators = tuple(map(_DefaultGenerator, reals))
    names: dict[str, Any] = {"default_generators": generators}
    if not has_gpu:
        names["get_rng_state"] = lambda device="cuda": generators[0].get_state()
    with mock.patch.multiple(torch.cuda, **names):
        yield
