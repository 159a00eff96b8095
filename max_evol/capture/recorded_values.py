"""Describes a call's arguments in bounded space, and draws arguments from that description."""

import enum
import functools
import hashlib
import importlib
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from max_evol.capture import adapter, tensors
from max_evol.capture.recordings import (
    RecordedCall,
    RecordedGroup,
    RecordedObject,
    RecordedTensor,
    RecordedValue,
)
from max_evol.capture.records import Scalar
from max_evol.compat.triton_runtime import JITFunction

MAX_SAMPLE = 1 << 14  # elements that are read of a tensor
SMALLEST_TIED = 4  # a smaller number that equals a size probably means something else

_LARGEST_PLAUSIBLE = 1e30  # beyond it a float is a mask, or memory that nothing has written


class NotRecordableError(Exception):
    """An argument could not be made again in another process."""


def described(value: Any, with_data: bool) -> RecordedValue:
    """Describe an argument. Only `with_data` are a tensor's elements read."""
    inner = functools.partial(described, with_data=with_data)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return _tensor(value, with_data)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return Scalar(value)
    if (fields := adapter.fields_of(value)) is not None:
        held = {name: inner(item) for name, item in fields.items()}
        return RecordedObject(*_found_at(type(value), type(value).__qualname__), held)
    if isinstance(value, list | tuple):
        return RecordedGroup("list" if type(value) is list else "tuple", tuple(map(inner, value)))
    if isinstance(value, dict) and all(type(key) is str for key in value):
        return RecordedGroup("dict", tuple(map(inner, value.values())), tuple(value))
    if isinstance(value, torch.device):
        return RecordedObject("torch", "device", {"type": Scalar(value.type)})
    if isinstance(value, enum.Enum):
        return RecordedObject(*_found_at(type(value), f"{type(value).__qualname__}.{value.name}"))
    for library in (
        (torch, tl) if isinstance(value, torch.dtype | tl.dtype) or callable(value) else ()
    ):
        if name := next((n for n, known in vars(library).items() if known is value), None):
            return RecordedObject(library.__name__, name)
    function = value.fn if isinstance(value, JITFunction) else value
    if not hasattr(function, "__qualname__"):
        raise NotRecordableError(f"a port cannot take its {type(value).__name__}")
    return RecordedObject(*_found_at(function, function.__qualname__))


def outlined(values: Iterable[Any]) -> RecordedCall:
    """Return a call without its values, which is enough to tell whether it is worth keeping."""
    outline = RecordedGroup("tuple", tuple(described(value, with_data=False) for value in values))
    parts = list(walk(outline))
    elements = sum(math.prod(part.shape) for part in parts if isinstance(part, RecordedTensor))
    variant = short_hash(repr([*map(_variant, parts)]))
    return RecordedCall((), variant, short_hash(repr(outline)), elements)


def _variant(part: RecordedValue) -> object:
    """Return what a port is specialised on in a part of an argument, or is likely to branch on."""
    if isinstance(part, RecordedTensor):
        return part.dtype, part.order
    if isinstance(part, RecordedGroup):
        return len(part.items), part.keys
    if not isinstance(part, Scalar):
        return part.name
    if type(part.value) is int:
        return max(min(part.value, SMALLEST_TIED), -SMALLEST_TIED)
    return part.value == 0 if type(part.value) is float else repr(part.value)


def short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def walk(value: RecordedValue) -> Iterator[RecordedValue]:
    """Yield a value and everything inside it."""
    yield value
    inside = value.items if isinstance(value, RecordedGroup) else ()
    for item in (value.fields or {}).values() if isinstance(value, RecordedObject) else inside:
        yield from walk(item)


def _found_at(definition: Any, name: str) -> tuple[str, str]:
    if definition.__module__ not in sys.modules.keys() - {"__main__"} or "<" in name:
        raise NotRecordableError(
            f"it takes a {name}, which cannot be imported: move it to a module"
        )
    return definition.__module__, name


def _tensor(tensor: torch.Tensor, with_data: bool) -> RecordedTensor:
    axes = range(tensor.dim())
    is_plain = tensor.is_contiguous() or 0 in tensor.stride()
    order = axes if is_plain else sorted(axes, key=lambda axis: -tensor.stride(axis))
    outline = tuple(tensor.shape), tensors.dtype_name(tensor), tuple(order)
    if not with_data or tensor.is_complex() or tensor.is_meta or not tensor.numel():
        return RecordedTensor(*outline)
    sample = tensor.detach()
    for axis in axes:
        rest = math.prod(sample.shape[axis + 1 :])
        sample = sample.narrow(axis, 0, min(sample.shape[axis], max(MAX_SAMPLE // rest, 1)))
    sample = sample.cpu().flatten()
    if not tensor.is_floating_point():
        return RecordedTensor(*outline, integers=tuple(map(int, sample.tolist())))
    sample = sample.double()
    sample = sample[sample.abs() < _LARGEST_PLAUSIBLE]
    if not sample.any():  # zeros, such as a new bias, would check nothing
        return RecordedTensor(*outline)
    spread = sample.mean(), sample.std(correction=0), sample.min(), sample.max()
    return RecordedTensor(*outline, spread=tuple(map(float, spread)))


@dataclass(frozen=True)
class Drawing:
    """Makes arguments like recorded ones, from PyTorch's random numbers."""

    modules: Mapping[str, ModuleType]  # those that were imported under another name
    sizes: Mapping[int, int] = field(default_factory=dict)  # what each recorded size becomes
    with_data: bool = True

    def argument(self, value: RecordedValue) -> Any:
        """Return a whole argument. A number that equals one of the sizes follows it."""
        if isinstance(value, Scalar) and type(value.value) is int and value.value >= SMALLEST_TIED:
            return self.sizes.get(value.value, value.value)
        return self._value(value)

    def _value(self, value: RecordedValue) -> Any:
        if isinstance(value, Scalar):
            return value.value
        if isinstance(value, RecordedTensor):
            return self._tensor(value) if self.with_data else torch.empty(0)
        if isinstance(value, RecordedObject):
            return self._object(value)
        if value.kind == "dict":
            return dict(zip(value.keys, map(self._value, value.items), strict=True))
        items = list(map(self.argument, value.items))
        return items if value.kind == "list" else tuple(items)

    def _object(self, value: RecordedObject) -> Any:
        home = self.modules.get(value.module) or importlib.import_module(value.module)
        found: Any = functools.reduce(getattr, value.name.split("."), home)
        if value.fields is None:
            return found
        fields = {name: self.argument(item) for name, item in value.fields.items()}
        if issubclass(found, tuple | torch.device | triton.Config):
            return found(**fields)
        made = found.__new__(found)
        if is_model := isinstance(made, torch.nn.Module):
            torch.nn.Module.__init__(made)
        for name, item in fields.items():
            (setattr if is_model else object.__setattr__)(made, name, item)
        return made

    def _tensor(self, recorded: RecordedTensor) -> torch.Tensor:
        shape, dtype = (
            [self.sizes.get(n, n) for n in recorded.shape],
            getattr(torch, recorded.dtype),
        )
        if recorded.integers:
            tensor = self._integers(recorded, math.prod(shape)).reshape(shape)
        else:
            tensor = torch.randn(shape, dtype=dtype if dtype.is_complex else torch.float32)
        if recorded.spread:
            mean, deviation, low, high = recorded.spread
            tensor = (mean + deviation * tensor).clamp(low, high)
        back = [recorded.order.index(axis) for axis in range(len(shape))]
        return tensor.to(dtype).permute(recorded.order).contiguous().permute(back)

    def _integers(self, recorded: RecordedTensor, count: int) -> torch.Tensor:
        """Return `count` values. They are taken for places in the smallest size that holds them."""
        values, whole = np.array(recorded.integers), math.prod(recorded.shape)
        steps, is_distinct = np.diff(values), len(set(recorded.integers)) == len(values)
        ascends = bool((steps >= 0).all())
        if ascends and is_distinct and whole > len(values) > 1:  # the rest goes on as it began
            values = values[0] + np.arange(whole) * steps.min()
        top = values.max()
        # Offsets and lengths may equal their size, and indices stay below it.
        old = min((size for size in self.sizes if size >= top > 1), default=1)
        new = self.sizes.get(old, old)
        if (new, count) == (old, len(values)):
            return torch.tensor(values)
        # Places to write must stay distinct.
        are_places = is_distinct and 0 <= values.min() <= top < old and count <= new
        if are_places and not ascends:
            return torch.randperm(new)[:count]
        values = np.where(values > 0, values * new // old, values)
        if count > max(len(values), MAX_SAMPLE):  # by PyTorch, which may be making shapes alone
            return torch.tensor(values)[torch.arange(count) % len(values)]
        if not ascends:
            return torch.tensor(np.resize(values, count))
        values = values[np.linspace(0, len(values) - 1, count).round().astype(int)]
        if are_places:
            gaps = np.maximum.accumulate(values - np.arange(count))
            values = np.minimum(gaps, new - count) + np.arange(count)
        return torch.tensor(values)
