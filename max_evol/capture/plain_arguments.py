"""Finds each number, flag, string and None that a call gives the source, by default too."""

import functools
import inspect
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from max_evol.capture import adapter, keywords, sparse
from max_evol.capture.call import CallInputs
from max_evol.capture.reference import ReferenceRun

_PLAIN = (bool, int, float, str, type(None))
_ITEMS = 4  # of a list. The rest are likely to be used alike

type _Path = tuple[int | str, ...]


@dataclass(frozen=True)
class PlainArgument:
    """A plain value among a call's arguments, or inside a list or a dict among them."""

    path: _Path  # the argument's position or keyword, then the indices and keys inside it
    value: Any
    name: str  # the parameter's or the innermost key, if there is one
    annotation: str = ""

    @property
    def label(self) -> str:
        """The name of a case that varies it."""
        first, *inner = self.path
        parts = [first if isinstance(first, int) else f"_{first}", *inner]
        return "argument" + "_".join(
            "".join(c if c.isalnum() else "_" for c in str(part)) for part in parts
        )


def of(run: ReferenceRun) -> list[PlainArgument]:
    """Return the plain arguments of a run, in the order of the parameters."""
    parameters = _parameters(run.loaded.call)
    by_place: dict[int | str, inspect.Parameter] = {p.name: p for p in parameters}
    by_place |= enumerate(p for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD)
    found = []
    for place, whole in _values(run).items():
        parameter = by_place.get(place)
        name, annotation = (parameter.name, str(parameter.annotation)) if parameter else ("", "")
        for path, value in _leaves(whole, (place,)):
            key = next((key for key in path[:0:-1] if isinstance(key, str)), name)
            found.append(PlainArgument(path, value, key, "" if path[1:] else annotation))
    return found


def changed(run: ReferenceRun, new: dict[PlainArgument, Any]) -> CallInputs:
    """Return a run's inputs with other values. No more defaults are spelled out than must be."""
    values = _values(run)
    for argument, value in new.items():
        values = _replaced(values, argument.path, value)
    args, named = keywords.split(run.inputs.args)
    places = [*range(len(args)), *named, *(argument.path[0] for argument in new)]
    count = 1 + max((place for place in places if isinstance(place, int)), default=-1)
    named = {place: values[place] for place in places if isinstance(place, str)}
    return replace(run.inputs, args=keywords.joined([values[at] for at in range(count)], named))


def differing(base: ReferenceRun, run: ReferenceRun) -> dict[PlainArgument, Any]:
    """Return the values that `run` has for those plain arguments of `base` that it changes."""
    values = _values(run)
    found = {each: functools.reduce(operator.getitem, each.path, values) for each in of(base)}
    return {each: value for each, value in found.items() if repr(value) != repr(each.value)}


def _values(run: ReferenceRun) -> dict[Any, Any]:
    """Return the arguments, and the defaults that a case can hold, by position or else by name."""
    args, named = keywords.split(run.inputs.args)
    values: dict[Any, Any] = dict(enumerate(args))
    for at, parameter in enumerate(_parameters(run.loaded.call)):
        positional = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        if not (positional and at < len(args)) and _is_plain(parameter.default):
            values[at if positional and at - 1 in values else parameter.name] = parameter.default
    return values | named


def _parameters(call: Any) -> list[inspect.Parameter]:
    try:
        own = adapter.signature_of(getattr(call, "forward", call)).parameters.values()
        return [*own, *getattr(call, "further_parameters", ())]
    except (TypeError, ValueError):
        return []


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (tuple, list) else type(value) in _PLAIN


def _leaves(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    if type(value) in _PLAIN:
        yield path, value
    elif isinstance(value, dict) and sparse.SIZE not in value:
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, tuple | list):
        for at, item in enumerate(value[:_ITEMS]):
            yield from _leaves(item, (*path, at))


def _replaced(whole: Any, path: _Path, value: Any) -> Any:
    if not path:
        return value
    items: Any = dict(whole) if isinstance(whole, dict) else list(whole)
    items[path[0]] = _replaced(items[path[0]], path[1:], value)
    return tuple(items) if isinstance(whole, tuple) else items
