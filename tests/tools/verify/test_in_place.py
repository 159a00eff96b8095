"""A Mosaic GPU launch that updates an array in place needs a barrier on each side."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from max_evol.tools.verify import in_place
from tests.tools.verify.rig import failure_of

fence = lax.optimization_barrier


def double(x_ref):
    x_ref[...] = x_ref[...] * 2


def copy(x_ref, out_ref):
    out_ref[...] = x_ref[...]


def updated(x, read=jax.freeze, launch=lambda ref: plgpu.kernel(double)(ref)):
    ref = jax.new_ref(x)
    launch(ref)
    return read(ref)


def thrice(ref):
    @pl.loop(0, 3)
    def _(_):
        plgpu.kernel(double)(ref)


def overwritten(x):
    def launch(ref):
        ref[...] = x
        plgpu.kernel(double)(ref)

    return fence(updated(fence(x), launch=launch))


def only_read(x):
    return plgpu.kernel(copy, out_type=x)(jax.new_ref(x))


BEFORE, AFTER = "does not come from", "does not go into"
PORTS = {
    "both": (lambda x: fence(updated(fence(x))), []),
    "neither": (updated, [BEFORE, AFTER]),
    "only before": (lambda x: updated(fence(x)), [AFTER]),
    "only after": (lambda x: fence(updated(x)), [BEFORE]),
    "a slice inside the first": (lambda x: fence(updated(fence(x)[:128])), [BEFORE]),
    "an update inside the second": (
        lambda x: fence(x.at[:128].set(updated(fence(x[:128])))),
        [AFTER],
    ),
    "used beside the second": (lambda x: (fence(y := updated(fence(x))), y), [AFTER]),
    "reshaped": (lambda x: fence(updated(fence(x).reshape(2, -1)).ravel()), []),
    "read by index": (lambda x: fence(updated(fence(x), lambda ref: ref[...])), []),
    "under jit": (lambda x: fence(jax.jit(updated)(fence(x))), []),
    "bare under jit": (jax.jit(updated), [BEFORE, AFTER]),
    "zeros need the second": (lambda x: updated(jnp.zeros_like(x)), [AFTER]),
    "zeros need no first": (lambda x: fence(updated(jnp.zeros_like(x))), []),
    "undefined memory": (lambda x: updated(lax.empty(x.shape, x.dtype)), []),
    "a ref that is only read": (only_read, []),
    "a ref that the host overwrites": (overwritten, [BEFORE]),
    "a ref in a loop": (lambda x: fence(updated(fence(x), launch=thrice)), []),
    "a bare ref in a loop": (lambda x: updated(x, launch=thrice), [BEFORE, AFTER]),
    "a loop's slices": (
        lambda x: fence(lax.map(updated, fence(x.reshape(2, -1)))),
        [BEFORE, AFTER],
    ),
    "run_state": (
        lambda x: pl.run_state(lambda ref: plgpu.kernel(double)(ref))(x),
        [BEFORE, AFTER],
    ),
}


@pytest.mark.parametrize("name", PORTS)
def test_each_missing_barrier_is_found(name):
    port, missing = PORTS[name]
    jaxpr = jax.jit(port).trace(jax.ShapeDtypeStruct((256,), "float32")).jaxpr
    messages = " ".join(message for message, _ in in_place.unfenced(jaxpr))
    assert [side for side in (BEFORE, AFTER) if side in messages] == missing


@pytest.mark.parametrize(
    ("fenced", "bare", "side"),
    [
        ("new_ref(lax.optimization_barrier(array))", "new_ref(array)", BEFORE),
        ("lax.optimization_barrier(jax.freeze(ref))", "jax.freeze(ref)", AFTER),
    ],
)
def test_the_ladder_fails_a_port_without_one(rig, fenced, bare, side):
    source = "tests/kernels/traps/inplace_update.py"
    candidate = rig.write(rig.emit(source, "gpu"), (fenced, bare))
    failure = failure_of(rig.ladder(source, "gpu").compile, candidate)
    assert failure.kind == "structure" and failure.line
    assert side in failure.message and "jax.new_ref(lax.optimization_barrier(x))" in failure.message
