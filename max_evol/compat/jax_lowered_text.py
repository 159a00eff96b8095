"""The text of a lowered call, less what tells where in a file its code stands."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax._src.interpreters import mlir
from jaxlib.mlir import ir

from max_evol.compat.jax_mlir import MOSAIC_GPU_CALL, _kernels

# A serialized kernel holds its definition's place, and a name that counts the process's kernels.
_SERIALIZED = re.compile(r'\b(kernel_hash|module) = "[^"]*"')
_COUNTED = re.compile(r'mosaic_gpu\.dump_basename = "[^"]*"')


def placeless_text(lower: Callable[[], Any]) -> str:
    """Return a text that is equal for two calls only if they lower to the same program."""
    frames = jax.config.jax_traceback_in_locations_limit
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        lowered = lower()
    finally:
        jax.config.update("jax_traceback_in_locations_limit", frames)
    context = mlir.make_ir_context()
    context.allow_unregistered_dialects = True
    kernels = (ir.Module.parse(x, context) for x in _kernels(lowered, MOSAIC_GPU_CALL, "module"))
    texts = [_COUNTED.sub("", str(kernel)) for kernel in kernels]
    return "\n".join([_SERIALIZED.sub("", lowered.as_text()), *texts])
