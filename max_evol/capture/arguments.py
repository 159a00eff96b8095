"""Matches `--input` texts, by position or by name, with a launcher's parameters."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from max_evol.capture import adapter
from max_evol.capture.spec import (
    DtypeSpec,
    bench_groups,
    parse_input,
    refusal,
    split_name,
    suggestion,
)

type Specs = tuple[object, ...]  # each a `TensorSpec` or a plain value


def arranged(
    launcher: Callable[..., Any], name: str, inputs: Sequence[str], bench_inputs: Sequence[str]
) -> tuple[Callable[..., Any], Specs, tuple[Specs, ...]]:
    """Return what to call, with its arguments by position for the example and each benchmark size.

    A benchmark size has the example's value for each argument that it does not give.
    """
    args, keywords = _parsed(inputs)
    groups = [_parsed(group) for group in bench_groups(inputs, bench_inputs)]
    try:
        signature = adapter.signature_of(launcher)
    except ValueError:  # a built-in function
        return launcher, args, tuple(group for group, _ in groups)
    example = _bound(signature, name, signature.bind, args, keywords)
    benches = [_bound(signature, name, signature.bind_partial, *group) for group in groups]
    if extra := set().union(*benches) - example.keys():
        raise refusal("usage", f"--bench-input gives {min(extra)}: give it with --input too")
    # A parameter that is left out keeps its place if a later one is given.
    ordered = [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
    last = max((at for at, p in enumerate(ordered) if p.name in example), default=-1)
    values = {p.name: p.default for p in ordered[: last + 1]} | example
    calls = [values.values(), *((values | bench).values() for bench in benches)]
    call = adapter.adapted(launcher, list(values), max(last + 1, len(args)), calls)
    return call, adapter.plain(calls[0]), tuple(map(adapter.plain, calls[1:]))


def _parsed(texts: Sequence[str]) -> tuple[Specs, dict[str, object]]:
    def value(text: str) -> object:
        spec = parse_input(text)
        return getattr(torch, spec.name) if isinstance(spec, DtypeSpec) else spec

    pairs = [split_name(text) for text in texts]
    args = tuple(value(text) for name, text in pairs if not name)
    return args, {name: value(text) for name, text in pairs if name}


def _bound(
    signature: inspect.Signature,
    name: str,
    bind: Callable[..., inspect.BoundArguments],
    args: Specs,
    keywords: dict[str, object],
) -> dict[str, object]:
    """Return the given values by name, with those of `*args` and `**kwargs` spread out."""
    known = list(signature.parameters)
    called = f"{name}({', '.join(known)})"
    if not any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values()):
        for keyword in (keyword for keyword in keywords if keyword not in known):
            raise refusal("usage", f"{called} has no {keyword}{suggestion(keyword, known)}")
    try:
        given = bind(*args, **keywords).arguments
    except TypeError as error:
        raise refusal("usage", f"give one --input for each argument of {called}: {error}") from None
    values: dict[str, object] = {}
    for key, value in given.items():
        kind = signature.parameters[key].kind
        if kind is inspect.Parameter.VAR_POSITIONAL:
            values |= {f"{key}_{at}": item for at, item in enumerate(value)}
        else:
            values |= value if kind is inspect.Parameter.VAR_KEYWORD else {key: value}
    return values
