"""A launcher's own convolutions and matrix products, also on a device's share of a batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec

from max_evol.capture.records import Source
from tests.compiler.host.harness import host_only, traced


def gradients(x, w, g, stride, pad, gap, groups):
    options = (stride, 1), (pad, 1), (gap, 1), groups
    return (
        torch.nn.grad.conv2d_input(x.shape, w, g, *options),
        torch.nn.grad.conv2d_weight(x, w.shape, g, *options),
    )


def drawn(height, stride, pad, gap, groups):
    torch.manual_seed(height)
    x, w = torch.randn(2, 6, height, 5), torch.randn(12, 6 // groups, 3, 2)
    g = torch.randn_like(torch.conv2d(x, w, None, (stride, 1), (pad, 1), (gap, 1), groups))
    return [x, w, g, stride, pad, gap, groups]


@pytest.mark.parametrize("options", [(1, 0, 1, 1), (2, 1, 1, 2), (3, 4, 2, 3), (2, 0, 3, 6)])
def test_a_convolutions_gradients_are_pytorchs(options):
    port = host_only(traced(Source(__name__, "gradients"), drawn(11, *options))).forward
    for height in (11, 12, 13):
        args = drawn(height, *options)
        for got, want in zip(
            port(*map(jnp.asarray, args[:3]), *options), gradients(*args), strict=True
        ):
            np.testing.assert_allclose(got, want, atol=1e-4)


def test_under_shard_map_they_are_each_devices_own():
    args, rows = drawn(11, 1, 0, 1, 1), PartitionSpec("data")
    port = host_only(traced(Source(__name__, "gradients"), args)).forward
    mesh = jax.sharding.Mesh(jax.devices()[:1], "data")
    specs = {"in_specs": (rows, PartitionSpec(), rows), "out_specs": rows}
    sharded = jax.shard_map(lambda *xs: port(*xs, *args[3:]), mesh=mesh, **specs)
    text = str(jax.make_jaxpr(sharded)(*map(jnp.asarray, args[:3])))
    assert "conv_general_dilated" in text and "psum" not in text


def over_rows(x, g):
    return x.T @ g, x @ x.T


def test_a_sum_over_rows_is_rounded_only_once_it_is_whole():
    x, g = torch.ones(8, 3).half(), torch.ones(8, 5).half()
    port = host_only(traced(Source(__name__, "over_rows"), [x, g])).forward
    traced_port = jax.make_jaxpr(port)(jnp.asarray(x), jnp.asarray(g))
    sums = [eqn.outvars[0].aval for eqn in traced_port.eqns if eqn.primitive.name == "dot_general"]
    assert [each.dtype for each in sums] == [jnp.float32, jnp.float16]
    assert [each.dtype for each in traced_port.out_avals] == [jnp.float16] * 2
