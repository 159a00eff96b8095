"""The text of a lowered call, less what tells where in a file its code stands."""

import re
from collections.abc import Callable
from typing import Any

import jax

from max_evol.compat.jax_mlir import mosaic_gpu_modules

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
    texts = [_COUNTED.sub("", str(kernel)) for kernel in mosaic_gpu_modules(lowered)]
    return "\n".join([_SERIALIZED.sub("", lowered.as_text()), *texts])
