"""PyTorch's own definitions of its operations in terms of others, in Python."""

import builtins
import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch._refs.linalg
import torch._refs.nn.functional
import torch._refs.special
from torch import _refs
from torch._decomp import decomposition_table

_PREFIXED = {"special_": _refs.special, "linalg_": _refs.linalg}


def decompositions(name: str) -> list[Callable[..., Any]]:
    """Return the definitions of an operation, by the name that `__torch_function__` sees."""
    _skip_dynamo()
    exact, name = name, name.lstrip("_")
    places = [(_refs, name), (_refs.nn.functional, name)]
    places += [(m, name.removeprefix(p)) for p, m in _PREFIXED.items() if name.startswith(p)]
    found = [getattr(module, own, None) for module, own in places]
    spellings = (each for each in (exact, name) if each.isidentifier() and each[:2] != "__")
    packet = next(filter(None, (getattr(torch.ops.aten, each, None) for each in spellings)), None)
    overloads = {"default", "Tensor", "vec"} & {*packet.overloads()} if packet is not None else ()
    found += [decomposition_table.get(getattr(packet, each)) for each in sorted(overloads)[::-1]]
    return [function for function in dict.fromkeys(found) if inspect.isfunction(function)]


@contextlib.contextmanager
def ending_at(names: Iterable[str], call: Callable[..., Any]) -> Iterator[None]:
    """Make the definitions use `call(name, args, kwargs)` for these, and not their primitives."""
    own = {name: vars(_refs)[name] for name in names if inspect.isfunction(vars(_refs).get(name))}
    own = {name: function for name, function in own.items() if name not in vars(builtins)}
    vars(_refs).update({name: lambda *a, _name=name, **k: call(_name, a, k) for name in own})
    own["_maybe_broadcast"] = _refs._maybe_broadcast  # it branches on every size
    vars(_refs)["_maybe_broadcast"] = functools.partial(_broadcast, call)
    try:
        yield
    finally:
        vars(_refs).update(own)


def _broadcast(call: Callable[..., Any], *values: Any, **options: object) -> tuple[Any, ...]:
    spread = iter(call("broadcast_tensors", tuple(filter(torch.is_tensor, values)), {}))
    return tuple(next(spread) if torch.is_tensor(value) else value for value in values)


@functools.cache
def _skip_dynamo() -> None:
    """Keep their wrappers from importing `torch._dynamo`, which takes seconds, to disable it."""
    modules = (_refs, _refs.nn.functional, *_PREFIXED.values())
    for function in (
        *decomposition_table.values(),
        *(f for m in modules for f in vars(m).values()),
    ):
        while inspect.isfunction(function):
            vars(function)["__dynamo_disable"] = function
            function = vars(function).get("__wrapped__")
