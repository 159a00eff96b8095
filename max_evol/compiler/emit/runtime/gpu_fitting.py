"""Gives a launch a smaller config at sizes where its own would not fit in shared memory."""

import contextvars
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import jaxprs_in_params

from max_evol.compiler.emit.runtime.platforms import _FOR_CPU
from max_evol.compiler.emit.runtime.transforms import _device_jaxpr


def _fitting(*smaller: dict) -> Callable:
    """A launch that overflows shared memory makes these changes in turn, until it fits."""

    def fits(launch: Callable, arrays: tuple, numbers: dict) -> bool:
        context = contextvars.copy_context()
        context.run(_FOR_CPU.set, False)
        jaxpr = context.run(_device_jaxpr, functools.partial(launch, **numbers), arrays)
        room = getattr(jax.devices()[0], "shared_memory_per_block_optin", 227 << 10)
        return _shared_bytes(jaxpr) < room  # barriers take a little more

    def call(launch: Any, /, *arrays: Any, config: Any, **numbers: Any) -> tuple:
        tried = config
        for changes in ({}, *smaller):
            tried = dataclasses.replace(tried, **changes)
            try:
                if fits(launch, arrays, numbers | {"config": tried}):
                    return launch(*arrays, config=tried, **numbers)
            except ValueError:  # a guard refuses it
                if not changes:
                    break
        return launch(*arrays, config=config, **numbers)

    return lambda launch: functools.wraps(launch)(functools.partial(call, launch))


def _shared_bytes(jaxpr: Any) -> int:
    """The most shared memory that the buffers of nested scopes take at once."""
    most = 0
    for eqn in jaxpr.eqns:
        most = max(most, 2048 * eqn.primitive.name.startswith("reduce_"))  # Mosaic's own scratch
        for inner in jaxprs_in_params(eqn.params):
            refs = [v.aval for v in inner.invars if eqn.primitive.name == "run_scoped"]
            own = (pl.cdiv(x.size * x.dtype.itemsize, 1024) * 1024 for x in refs if _is_buffer(x))
            most = max(most, sum(own) + _shared_bytes(inner))
    return most


def _is_buffer(ref: Any) -> bool:
    in_smem = getattr(ref, "memory_space", None) == plgpu.SMEM
    return in_smem and not jax.dtypes.issubdtype(ref.dtype, jax.dtypes.extended)
