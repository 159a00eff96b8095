"""Threads in which JAX can compile several modules at once."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np


def compile_pool(threads: int) -> ThreadPoolExecutor:
    """Return a pool for calls of `Lowered.compile`, during which XLA releases the GIL."""
    _compile_alone()
    return ThreadPoolExecutor(threads)


@functools.cache
def _compile_alone() -> None:
    """Compile something small before any two threads do.

    A process's first compilation makes the type of jaxlib's iterator over devices. That runs
    Python's audit hooks, of which `filelock` has one, so another thread can take over. If it
    ends its own compilation then, it uses the half-made type, and the process dies.
    """
    jax.jit(lambda x: x + 1).lower(np.float32(0)).compile()
