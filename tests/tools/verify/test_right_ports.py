"""Right ports in styles that the compiler does not write. They must not be refused."""

import pytest

from tests.tools.verify.rig import VERDICTS

pytestmark = pytest.mark.slow

HEAD = """
import functools
import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as plt

call = functools.partial(pl.pallas_call, interpret=jax.default_backend() == "cpu")
like = jax.ShapeDtypeStruct
"""
ONLINE_SOFTMAX_UNDER_VMAP = """
def kernel(x_ref, o_ref):
    n = x_ref.shape[0]
    def chunk(i):
        at = i * 128 + jnp.arange(128)
        return at, plt.load(x_ref.at[at], mask=at < n, other=-jnp.inf)
    def step(i, carry):
        top, total = carry
        x = chunk(i)[1]
        new = jnp.maximum(top, x.max())
        return new, total * jnp.exp(top - new) + jnp.exp2((x - new) * 1.4426950408889634).sum()
    start = jnp.float32(jnp.finfo("float32").min), jnp.float32(0)
    top, total = jax.lax.fori_loop(0, pl.cdiv(n, 128), step, start)
    @pl.loop(0, pl.cdiv(n, 128))
    def _(i):
        at, x = chunk(i)
        plt.store(o_ref.at[at], jnp.exp(x - top) * (1 / total), mask=at < n)

@jax.jit
def forward(x):
    return jax.vmap(call(kernel, out_shape=like(x.shape[1:], x.dtype)))(x)
"""
PADDED_SOFTMAX_IN_A_HOST_LOOP = """
def kernel(x_ref, o_ref):
    o_ref[...] = jax.nn.softmax(x_ref[...])

@jax.custom_vjp
def row(x):
    return call(kernel, out_shape=like(x.shape, x.dtype))(x)

row.defvjp(lambda x: (row(x), None), lambda _, g: (g,))

def softmax(x):
    n = x.shape[1]
    padded = jnp.pad(x, ((0, 0), (0, pl.next_power_of_2(n) - n)), constant_values=-jnp.inf)
    return jax.lax.map(row, padded)[:, :n]
"""
SPLIT_K_SUMMED_ON_THE_HOST = """
def kernel(a_ref, b_ref, c_ref):
    c_ref[...] = jnp.dot(a_ref[...], b_ref[...], precision="highest")

def matmul(a, b):
    m, n = a.shape[0], b.shape[1]
    a, b = (jnp.pad(x, [(0, -size % 32) for size in x.shape]) for x in (a, b))
    grid = (a.shape[1] // 32, a.shape[0] // 32, b.shape[1] // 32)
    parts = call(
        kernel,
        out_shape=like((grid[0], a.shape[0], b.shape[1]), a.dtype),
        grid=grid,
        in_specs=[
            pl.BlockSpec((32, 32), lambda k, i, j: (i, k)),
            pl.BlockSpec((32, 32), lambda k, i, j: (k, j)),
        ],
        out_specs=pl.BlockSpec((None, 32, 32), lambda k, i, j: (k, i, j)),
    )(a, b)
    return parts.sum(0)[:m, :n]
"""
# JAX's own kernels, which were written with no thought of this checker.
JAX_SOFTMAX = """
from jax.experimental.pallas.ops.gpu import softmax as library

def forward(x):
    return library.softmax(x, interpret=jax.default_backend() == "cpu")
"""
RIGHT = {
    "online softmax under vmap": ("softmax", ONLINE_SOFTMAX_UNDER_VMAP),
    "padded softmax in a host loop": ("softmax", PADDED_SOFTMAX_IN_A_HOST_LOOP),
    "split K summed on the host": ("matmul", SPLIT_K_SUMMED_ON_THE_HOST),
    "JAX's softmax": ("softmax", JAX_SOFTMAX),
}


@pytest.mark.parametrize("style", RIGHT)
def test_passes(rig, style):
    source, text = RIGHT[style]
    report = rig.ladder(VERDICTS / f"{source}.py").verify(rig.write(HEAD + text))
    assert len(report.sizes) >= 3
