"""A port's tiles, and the small ones that it is also checked under, pass its own guards."""

import jax
import pytest
import torch
import triton
import triton.language as tl

from max_evol.capture.records import Source
from tests.compiler.host.harness import ported, traced


@triton.autotune([triton.Config({"BLOCK": 512}), triton.Config({"BLOCK": 1024})], key=["n"])
@triton.jit
def partial_sums(x_ptr, out_ptr, n, SPAN: tl.constexpr, BLOCK: tl.constexpr):
    part, row = tl.program_id(0), tl.program_id(1)
    col = part * BLOCK + tl.arange(0, BLOCK)
    total = tl.sum(tl.load(x_ptr + row * n + col, col < n, 0.0))
    tl.store(out_ptr + row * tl.cdiv(n, SPAN) + part, total)


def sums(x, span):
    out = torch.zeros(len(x), triton.cdiv(x.shape[1], span))
    partial_sums[lambda meta: (triton.cdiv(x.shape[1], meta["BLOCK"]), len(x))](
        x, out, x.shape[1], span
    )
    return out.sum(1)


@pytest.mark.parametrize("span", [128, 256])
def test_a_tile_is_no_smaller_than_the_sources_buffer_has_room_for(span):
    port = ported(traced(Source(__name__, "sums"), [torch.ones(8, 2048), span]), "tpu")
    assert span == port.SMALL_TILES.BLOCK
    x = jax.ShapeDtypeStruct((8, 2048), "float32")
    assert jax.eval_shape(lambda x: port.forward(x, span, config=port.SMALL_TILES), x).shape == (8,)


def _no_longer_than_a_row(configs, named, **_):
    return [each for each in configs if each.kwargs["BLOCK"] <= named["n"]]


@triton.autotune(
    [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})],
    key=["n"],
    prune_configs_by={"early_config_prune": _no_longer_than_a_row},
)
@triton.jit
def doubling(x_ptr, out_ptr, n, BLOCK: tl.constexpr):
    col = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out_ptr + col, 2 * tl.load(x_ptr + col, col < n), col < n)


def doubled(x):
    out = torch.empty_like(x)
    doubling[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, len(x))
    return out


@pytest.mark.parametrize(("length", "tile"), [(20, 16), (40, 32)])
def test_a_tile_grows_only_as_far_as_the_sources_pruner_allows(length, tile):
    port = ported(traced(Source(__name__, "doubled"), [torch.ones(length)]), "tpu")
    assert tile == port.Config().BLOCK
    assert (port.forward(jax.numpy.ones(length)) == 2).all()
