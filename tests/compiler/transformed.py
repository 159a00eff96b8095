"""Puts a port through JAX's transformations, in a process that has four CPU devices."""

import functools
import importlib
import math
import os
import re
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from max_evol.tools.executors import ptxas
from max_evol.tools.verify.cards import CARDS
from max_evol.tools.verify.machine_code import _DESCRIPTION

_DRAW = np.random.default_rng(0).standard_normal
X, W, DY = (_DRAW(shape, np.float32) for shape in [(8, 256), (256,), (8, 256)])


def start():
    if folder := ptxas.sound_folder():
        os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"
    jax.config.update("jax_num_cpu_devices", 4)
    jax.config.update("jax_platforms", "cpu")


def imported(path):
    with mock.patch.object(sys, "path", [str(Path(path).parent), *sys.path]):
        return importlib.import_module(Path(path).stem)


def reference(x, w, eps=1e-6):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + eps) * w


def training(norm):
    """The result and both gradients."""

    def step(x, w, dy):
        y, pull_back = jax.vjp(norm, x, w)
        return y, *pull_back(jax.reshard(dy, jax.typeof(y).sharding) if _is_explicit(y) else dy)

    return step


def _is_explicit(x):
    return jax.typeof(x).sharding.mesh.explicit_axes


def assert_close(got, want):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def mesh_of(kind, devices=None):
    grid = np.array(devices or jax.devices()).reshape(-1, 2)
    return Mesh(grid, ("a", "b"), axis_types=(AxisType[kind],) * 2)


def collectives(compiled):
    return set(re.findall(r"(all-\w+(?:-all)?|collective-permute)[-\w]*\(", compiled.as_text()))


def sharded_step(norm, mesh, rows, manual):
    """A jitted training step, and the shardings of its arguments."""
    specs = rows, P(), rows
    if manual:
        norm = jax.shard_map(norm, mesh=mesh, in_specs=specs[:2], out_specs=rows)
    places = tuple(NamedSharding(mesh, spec) for spec in specs)
    return jax.jit(training(norm), out_shardings=(places[0], *places[:2])), places


def on_mesh(path, kind, axes, manual=False, remat=False):
    """Checks a training step, and returns the collectives that it needs."""
    norm = imported(path).forward
    if remat:
        norm = jax.checkpoint(lambda x, w, norm=norm: norm(x, w))
    step, places = sharded_step(norm, mesh_of(kind), P(*axes), manual)
    args = jax.device_put((X, W, DY), places)
    compiled = step.lower(*args).compile()
    assert_close(compiled(*args), training(reference)(X, W, DY))
    return collectives(compiled)


def eagerly(path, kind):
    x = jax.device_put(X, NamedSharding(mesh_of(kind), P(("a", "b"))))
    assert_close(imported(path).forward(x, W), reference(X, W))


def vmapped(path, in_axes, kind=None):
    """Checks `vmap` of a training step, and returns whether it became a loop."""
    whole = X.reshape(4, 2, 256), np.stack([W, -W, 2 * W, W + 1]), DY.reshape(4, 2, 256)
    args = [x[0] if axis is None else x for x, axis in zip(whole, in_axes, strict=True)]
    want = jax.vmap(training(reference), in_axes)(*args)
    if kind:
        specs = (P() if axis is None else P(("a", "b")) for axis in in_axes)
        args = jax.device_put(args, [NamedSharding(mesh_of(kind), spec) for spec in specs])
    traced = jax.jit(jax.vmap(training(imported(path).forward), in_axes)).trace(*args)
    compiled = traced.lower().compile()
    assert_close(compiled(*args), want)
    assert "all-gather" not in collectives(compiled)
    return "length=4" in str(traced.jaxpr)


def on_tpus(path, kind, manual):
    """Compiles a checkpointed step for a 2x2 v6e, and returns its collectives."""
    mesh = mesh_of(kind, topologies.get_topology_desc("v6e:2x2", "tpu").devices)
    compiled = _lowered(path, "tpu", mesh, manual).compile()
    assert "tpu_custom_call" in compiled.as_text()
    return collectives(compiled)


def for_gpus(path, kind, manual):
    """Lowers such a step for four H100s, and returns the size of each kernel's first operand."""
    card = jax.sharding.AbstractDevice("NVIDIA H100 80GB HBM3", 132, "gpu")
    types = (AxisType[kind],) * 2
    mesh = jax.sharding.AbstractMesh((2, 2), ("a", "b"), types, abstract_device=card)
    with jax.sharding.use_abstract_mesh(mesh):
        module = _lowered(path, "gpu", mesh, manual).as_text()
    calls = [line for line in module.splitlines() if re.search("call @.*(triton|mosaic)", line)]
    shapes = (re.search(r": \(tensor<([\dx]+)x", line)[1].split("x") for line in calls)
    return {math.prod(map(int, shape)) for shape in shapes}


def _two_h100s():
    features = "feature_extension: ACCELERATED_FEATURES"
    text = _DESCRIPTION.format(card=CARDS["h100"], features=features)
    return topologies.get_topology_desc("", "cuda", target_config=text, topology="1x1x2").devices


def between_slices(path, compiled):
    """Returns the text of a call on a slice whose result goes into another, for an H100."""
    forward = imported(path).forward
    step = jax.jit(lambda x, y: y.at[1024:2048].set(jax.tree.leaves(forward(x[:1024]))[0]))
    place = jax.sharding.SingleDeviceSharding(_two_h100s()[0]) if compiled else None
    whole = jax.ShapeDtypeStruct((4096,), "f", sharding=place)
    card = jax.sharding.AbstractDevice("NVIDIA H100", 132, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        lowered = step.trace(whole, whole).lower(lowering_platforms=("cuda",))
    return (lowered.compile() if compiled else lowered).as_text()


def on_gpus(path, kind, manual):
    """Compiles such a step for two H100s that are only described, and returns its collectives."""
    compiled = _lowered(path, "gpu", mesh_of(kind, _two_h100s()), manual).compile()
    assert re.search("mosaic_gpu|triton", compiled.as_text())
    return collectives(compiled)


def _lowered(path, platform, mesh, manual):
    norm = jax.checkpoint(lambda x, w: imported(path).forward(x, w))
    step, places = sharded_step(norm, mesh, P(("a", "b")), manual)
    shapes = (1024, 256), (256,), (1024, 256)
    args = map(lambda s, place: jax.ShapeDtypeStruct(s, "f", sharding=place), shapes, places)
    return step.trace(*args).lower(lowering_platforms=(platform.replace("gpu", "cuda"),))


def exported(path, platform):
    """Exports a checkpointed step from this CPU, and returns the custom calls in its bytes."""
    device = ("TPU v6 lite", 1, "tpu") if platform == "tpu" else ("NVIDIA H100", 132, "gpu")
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(*device))
    step = jax.jit(training(jax.checkpoint(lambda x, w: imported(path).forward(x, w))))
    assert_close(step(X, W, DY), training(reference)(X, W, DY))
    triton = jax.export.DisabledSafetyCheck.custom_call("__gpu$xla.gpu.triton")
    with jax.sharding.use_abstract_mesh(mesh):
        made = jax.export.export(step, platforms=[platform], disabled_checks=[triton])(X, W, DY)
    module = jax.export.deserialize(made.serialize()).mlir_module()
    return set(re.findall(r'custom_call @"?([\w$.]+)', module))


def product(path):
    """Checks a port of `relu(a @ b + bias)` with `a` mapped, and sharded in a `shard_map`."""
    a, b, bias = (_DRAW(shape).astype(jnp.bfloat16) for shape in [(4, 64, 64), (64, 64), (64,)])
    want = np.maximum(a.astype("f") @ b.astype("f") + bias.astype("f"), 0)
    mapped, rows = jax.vmap(imported(path).forward, (0, None, None)), P(("a", "b"))
    specs = {"in_specs": (rows, P(), P()), "out_specs": rows}
    for function in (mapped, jax.shard_map(mapped, mesh=mesh_of("Auto"), **specs)):
        np.testing.assert_allclose(jax.jit(function)(a, b, bias).astype("f"), want, 1e-2, 1e-2)


def in_place(path):
    """Checks a norm of 3-D arrays, whose backward kernel overwrites its cotangent."""
    step = training(lambda x, w: imported(path).norm(x, w, 1e-6))
    x, dy = X.reshape(4, 2, 256), DY.reshape(4, 2, 256)
    want = training(reference)(x, W, dy)
    rows = NamedSharding(mesh_of("Explicit"), P(("a", "b")))
    assert_close(jax.jit(step)(jax.device_put(x, rows), W, dy), want)
    y, dx, dw = jax.jit(jax.vmap(step, (0, None, 0)))(x[:, None], W, dy[:, None])
    assert_close((y[:, 0], dx[:, 0], dw.sum(0)), want)


def example(path, code):
    names = {}
    with mock.patch.dict(sys.modules, rms_train_pallas=imported(path)), jax.set_mesh(None):
        exec(code, names)
    ones = np.ones((8, 256), np.float32)
    assert_close([names["dx"], names["dw"]], training(reference)(ones, ones[0], ones)[1:])


def with_traced_eps(path):
    """Checks one compiled training step at two values of `eps`, with its rows sharded."""
    norm = imported(path).norm
    step = jax.jit(lambda x, w, dy, eps: training(lambda x, w: norm(x, w, eps))(x, w, dy))
    x = jax.device_put(X, NamedSharding(mesh_of("Explicit"), P(("a", "b"))))
    compiled = step.lower(x, W, DY, 0.5).compile()
    for eps in (0.5, 3.0):
        want = training(functools.partial(reference, eps=eps))(X, W, DY)
        assert_close(compiled(x, W, DY, eps), want)
    with pytest.raises(NotImplementedError, match="no gradient for the float `eps`"):
        jax.grad(jax.jit(lambda eps: norm(X, W, eps).sum()))(0.5)


def scaled_product(path):
    """Checks `alpha * (a @ b)` with `alpha` traced, and lowers it for a GPU."""
    a, b = (_DRAW((64, 64)).astype(jnp.bfloat16) for _ in range(2))
    forward = jax.jit(imported(path).forward)
    want = 0.25 * (a.astype("f") @ b.astype("f"))
    np.testing.assert_allclose(forward(a, b, 0.25), want, 1e-4, 1e-4)
    card = jax.sharding.AbstractDevice("NVIDIA H100", 132, "gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        return forward.trace(a, b, 0.25).lower(lowering_platforms=("cuda",)).as_text()


def refuses_a_traced_scalar(path):
    forward = imported(path).forward
    assert_close(jax.jit(forward, static_argnums=2)(X[0], 2.0, 0.5), 2.0 * X[0] + 0.5)
    assert_close(jax.jit(forward, static_argnums=2)(X[0], 3.0, -0.5), 3.0 * X[0])
    with pytest.raises(TypeError, match=r"`shift` is compiled into the kernel.*static_argnames"):
        jax.jit(forward)(X[0], 2.0, 0.5)


def argmax(path):
    """Returns the type of an argmax without x64 and with it."""
    types = []
    for x64 in (False, True):
        with jax.enable_x64(x64):
            found = jax.jit(imported(path).forward)(X)
            np.testing.assert_array_equal(found, X.argmax(1))
            types.append(found.dtype.name)
    return types


def refuses_a_second_derivative(path):
    first = jax.grad(lambda x: imported(path).forward(x, W).sum())
    with pytest.raises(NotImplementedError, match="this kernel has no derivative"):
        jax.grad(lambda x: first(x).sum())(X)


def shared_rows(path, kind):
    """Checks a step of shared_rows.py's loss with its rows sharded, and returns its collectives."""

    def plain(x, w, labels):
        picked = jnp.take_along_axis(x, jnp.maximum(labels, 0)[:, None], 1)[:, 0]
        return jnp.where(labels == -100, 0, (x * x * w).sum(1) - picked)

    def step(loss):
        return jax.value_and_grad(lambda *args: loss(*args).mean(), (0, 1))

    args, mesh = (X, W, np.array([3, -100, 255, 0, 7, 7, -100, 100])), mesh_of(kind)
    rows, whole = (NamedSharding(mesh, spec) for spec in (P(("a", "b")), P()))
    placed = jax.device_put(args, (rows, whole, rows))
    compiled = jax.jit(step(imported(path).forward)).lower(*placed).compile()
    assert_close(compiled(*placed), step(plain)(*args))
    return collectives(compiled)
