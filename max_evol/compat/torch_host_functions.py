"""Wraps the functions that give host code a value without going through PyTorch's dispatcher."""

import contextlib
import random
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import numpy as np
import torch

INTEGER_DRAWS = (
    *((random, name) for name in ("randint", "randrange", "getrandbits")),
    (np.random, "randint"),
    *((module, "initial_seed") for module in (torch, torch.random, torch.cuda)),
)
_SEED = 1234567  # what a launcher is told that PyTorch was seeded with

type _Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]


def around_tolist(wrap: _Wrap) -> contextlib.AbstractContextManager[object]:
    """Replace `Tensor.tolist` for a block with what `wrap` makes of it."""
    return mock.patch.object(torch.Tensor, "tolist", wrap(torch.Tensor.tolist))


@contextlib.contextmanager
def around_integer_draws(wrap: _Wrap) -> Iterator[None]:
    """Wrap `INTEGER_DRAWS` for a block. They draw the same numbers in each such block."""
    own = {random: random.Random(0), np.random: np.random.RandomState(0)}
    names = {name for module, name in INTEGER_DRAWS if module in own}
    modules = (m for m in list(sys.modules.values()) if type(m) is ModuleType)
    holders = [m for m in modules if not vars(m).keys().isdisjoint(names)]
    with contextlib.ExitStack() as stack:
        for module, name in INTEGER_DRAWS:
            draw = getattr(own[module], name) if module in own else lambda: _SEED
            real, wrapped = getattr(module, name), wrap(draw)
            # Any module may have it from `from random import randint`.
            for holder in (module, *(m for m in holders if vars(m).get(name) is real)):
                stack.enter_context(mock.patch.object(holder, name, wrapped))
        yield
