"""Gives a launcher the arguments that a case can hold: plain values, all by position.

A dtype becomes its name, and a dataclass a dict of its fields. The adapter turns them back.
"""

import argparse
import copy
import dataclasses
import enum
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.language as tl

from max_evol.capture.spec import TensorSpec, refusal
from max_evol.capture.user_errors import is_users
from max_evol.compat import torch_autograd, torch_library
from max_evol.compat.triton_runtime import JITFunction

type _Path = tuple[object, ...]
# By a place among the arguments, and the name or the fields that are passed there.
type _Originals = dict[tuple[_Path, object], Any]

_CONFIG_FIELDS = ("kwargs", "num_warps", "num_stages")
_DEEPEST = 4  # levels of objects and lists in a plain object, which also ends a cycle


def signature_of(launcher: Any) -> inspect.Signature:
    """Return the signature of a function, a custom operator or a Function's `apply`."""
    owner: Any = getattr(launcher, "__self__", None)
    if torch.autograd.Function not in getattr(owner, "__mro__", ()):
        return inspect.signature(torch_library.body_of(launcher))
    whole = inspect.signature(owner.forward)
    takes_context = owner.setup_context is torch.autograd.Function.setup_context
    return whole.replace(parameters=[*whole.parameters.values()][takes_context:])


def fields_of(value: Any) -> dict[str, Any] | None:
    """Return the fields of an object that a port takes as a dict, or None for any other value."""
    if isinstance(value, torch.nn.Module):
        own = {n: v for n, v in vars(value).items() if n[0] != "_" and n != "training"}
        tables = (vars(value)[table] for table in torch_autograd.MODULE_TABLES)
        return {name: item for table in tables for name, item in table.items()} | own
    if isinstance(value, triton.Config):
        return {name: getattr(value, name) for name in _CONFIG_FIELDS}
    if dataclasses.is_dataclass(value) and not isinstance(value, type | TensorSpec):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names} | getattr(value, "__dict__", {})
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
    return dict(vars(value)) if is_namespace or _holds_only_data(value, _DEEPEST) else None


def _holds_only_data(value: Any, depth: int) -> bool:
    """Return whether this is an object of a user's plain class, with only data in its fields."""
    kinds = (sys.modules.get(kind.__module__) for kind in type(value).__mro__[:-1])
    is_own = all(is_users(getattr(module, "__file__", None) or "<") for module in kinds)
    if not is_own or callable(value) or not hasattr(value, "__dict__") or not depth:
        return False

    def is_data(item: Any, depth: int) -> bool:
        if type(item) in (list, tuple, dict):
            items = item.values() if type(item) is dict else item
            return depth > 0 and all(is_data(each, depth - 1) for each in items)
        is_plain = item is None or isinstance(item, torch.Tensor | int | float | str)
        return is_plain or _name_of(item) is not None or _holds_only_data(item, depth)

    return all(is_data(item, depth - 1) for item in vars(value).values())


def with_fields(original: Any, fields: dict[str, Any]) -> Any:
    """Return a copy of an object that holds these values in the place of its `fields_of`."""
    if isinstance(original, tuple):
        return type(original)(**fields)
    made, tables = copy.copy(original), []
    if isinstance(made, torch.nn.Module):
        vars(made).update({name: dict(vars(made)[name]) for name in torch_autograd.MODULE_TABLES})
        tables = [vars(made)[name] for name in torch_autograd.MODULE_TABLES]
    for name, value in fields.items():
        if table := next((table for table in tables if name in table), None):
            table[name] = value
        else:
            object.__setattr__(made, name, value)
    return made


def plain(values: Iterable[Any]) -> tuple[Any, ...]:
    """Return a call's arguments as the adapter takes them."""
    return _plain(tuple(values), (), {})


def holds_objects(values: Iterable[Any]) -> bool:
    """Return whether `plain` changes any of these values."""
    found: _Originals = {}
    _plain(tuple(values), (), found)
    return bool(found)


def adapted(
    launcher: Callable[..., Any], names: Sequence[str], positional: int, calls: Iterable[Any]
) -> Callable[..., Any]:
    """Wrap a launcher to take the `plain` form of each of `calls`, or return it if it does.

    `names` are those of a call's values. All but the first `positional` are passed on by name.
    """
    originals: _Originals = {}
    for values in calls:
        _plain(tuple(values), (), originals)
    if not originals and positional == len(names):
        return launcher
    signature = _signature(launcher, names)
    # A port need not take the launcher's other parameters. If it does, cases check them by name.
    others = (p for p in signature_of(launcher).parameters.values() if p.name not in names)
    further = [p.replace(kind=p.KEYWORD_ONLY) for p in others if p.default is not p.empty]

    def forward(*args: Any, **kwargs: Any) -> Any:
        extra = {each.name: kwargs.pop(each.name) for each in further if each.name in kwargs}
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        made: list[tuple[Any, dict[str, Any]]] = []
        values = _restored(bound.args, (), originals, made)
        named = dict(zip(names[positional:], values[positional:], strict=True))
        result = launcher(*values[:positional], **named, **extra)
        for value, fields in made:
            _refuse_if_assigned(value, fields)
        return result

    vars(forward).update(__signature__=signature, further_parameters=further)
    return forward


def _signature(launcher: Callable[..., Any], names: Sequence[str]) -> inspect.Signature:
    """Return these parameters, the last ones with the launcher's defaults."""
    own, kind = signature_of(launcher).parameters, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in names]
    for at, name in reversed(list(enumerate(names))):
        if name not in own or type(own[name].default) not in (bool, int, float, str, type(None)):
            break
        parameters[at] = parameters[at].replace(default=own[name].default)
    return inspect.Signature(parameters)


def _name_of(value: Any) -> str | None:
    """Return the string that stands for a constant such as a dtype, or None for another value."""
    if isinstance(value, torch.dtype | tl.dtype):
        return str(value).removeprefix("torch.")
    if isinstance(value, torch.device):
        return value.type
    if isinstance(value, enum.Enum):
        return value.name
    return value.__name__ if isinstance(value, JITFunction) or inspect.isroutine(value) else None


def _plain(value: Any, path: _Path, found: _Originals) -> Any:
    if (name := _name_of(value)) is not None:
        found.setdefault((path, name), value)
        return name
    if (fields := fields_of(value)) is not None:
        found.setdefault((path, frozenset(fields)), value)
        value = fields
    if isinstance(value, dict):
        return {key: _plain(item, (*path, key), found) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_plain(item, (*path, at), found) for at, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    return value


def _restored(value: Any, path: _Path, originals: _Originals, made: list[Any]) -> Any:
    if type(value) is str:
        return originals.get((path, value), value)
    if type(value) in (list, tuple):
        return type(value)(_restored(v, (*path, at), originals, made) for at, v in enumerate(value))
    if type(value) is not dict:
        return value
    fields = {key: _restored(item, (*path, key), originals, made) for key, item in value.items()}
    if (path, frozenset(fields)) not in originals:
        return fields
    made.append((with_fields(originals[path, frozenset(fields)], fields), fields))
    return made[-1][0]


def _refuse_if_assigned(value: Any, before: dict[str, Any]) -> None:
    for name, after in (fields_of(value) or {}).items():
        if name not in before or after is not before[name]:
            message = (
                f"the launcher assigns to `{name}` of a {type(value).__name__} that it is passed, "
                "which a port cannot do: return the new value"
            )
            raise refusal("unsupported", message)
