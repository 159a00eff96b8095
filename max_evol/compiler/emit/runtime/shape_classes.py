"""Picks, among ports that were tuned at several sizes, the one for a call."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax


class _Tuned(NamedTuple):
    """The shapes of the arrays at one benchmark size, and the config that suits them."""

    shapes: tuple[tuple[int, ...], ...]
    config: Any


def _by_shape(tuned: dict[str, _Tuned], ports: dict[str, Callable]) -> Callable:
    """One function that runs the port of the nearest size, or the next if that one refuses."""

    @functools.wraps(next(iter(ports.values())))
    def call(*args: Any, config: Any = None, **kwargs: Any) -> Any:
        given = jax.tree.leaves([*args, *kwargs.values()])
        sizes = [n for x in given for n in getattr(x, "shape", ())]

        def distance(name: str) -> float:
            pairs = zip(sizes, (n for shape in tuned[name].shapes for n in shape), strict=False)
            return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs)

        refusals = []
        for name in sorted(ports, key=distance):
            try:
                return ports[name](*args, config=config or tuned[name].config, **kwargs)
            except (TypeError, ValueError) as error:
                refusals.append(error)
        raise refusals[0]

    return call
