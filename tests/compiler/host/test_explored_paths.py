"""A path that no case takes never keeps a number of the case that its own branch rules out."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from max_evol.capture.records import Source
from tests.compiler.host.harness import host_only, traced


def along(x, dim):
    if dim < 0:
        dim += x.dim()
    return x.cumsum(dim)


def repeated(x, scale):
    if len(x) > 4:
        scale = scale * 2
    for _ in range(len(x)):
        x = x * scale
    return x


@pytest.mark.parametrize(
    ("function", "number", "rows", "other"), [(along, -1, 3, 0), (repeated, 2.0, 5, 2.0)]
)
def test_a_value_that_the_branch_rules_out_is_refused(function, number, rows, other):
    x = torch.arange(12.0).view(3, 4)
    port = host_only(traced(Source(__name__, function.__name__), [x, number])).forward
    np.testing.assert_array_equal(port(jnp.asarray(x), number), function(x, number))
    with pytest.raises(ValueError, match="was ported for"):
        port(jnp.ones((rows, 4)), other)


def of_a_set(x):
    if x.shape[1] not in {2, 4, 8}:
        raise ValueError("the width is 2, 4 or 8")
    return x[1:] if len(x) % 2 else x.flip(0)


def of_a_tuple(x):
    if x.shape[1] not in (2, 4, 8):
        raise ValueError("the width is 2, 4 or 8")
    return x[1:] if len(x) % 2 else x.flip(0)


@pytest.mark.parametrize("function", [of_a_set, of_a_tuple])
def test_a_test_for_members_does_not_fork_the_paths_after_it(function):
    program = traced(Source(__name__, function.__name__), [torch.ones(3, 4)], [torch.ones(2, 8)])
    port = host_only(program).forward
    for rows, width in itertools.product((4, 5), (2, 4, 8)):
        x = torch.arange(float(rows * width)).view(rows, width)
        np.testing.assert_array_equal(port(jnp.asarray(x)), function(x))
    with pytest.raises(ValueError, match="2, 4"):
        port(jnp.ones((4, 3)))


class Tables:
    @classmethod
    @functools.lru_cache(maxsize=8)
    def half(cls, n):
        return n // 2

    @staticmethod
    @functools.cache
    def third(n):
        return n // 3

    @functools.cache  # noqa: B019
    def fifth(self, n):
        return n // 5

    def cut(self, x):
        return x[self.fifth(len(x)) :]


def by_cached_methods(x):
    return Tables().cut(x[: Tables.half(len(x))] * Tables.third(len(x)))


def test_a_cached_method_pins_no_size():
    port = host_only(traced(Source(__name__, "by_cached_methods"), [torch.ones(20)])).forward
    x = torch.arange(47.0)
    np.testing.assert_array_equal(port(jnp.asarray(x)), by_cached_methods(x))
    assert Tables.half.cache_info().currsize
