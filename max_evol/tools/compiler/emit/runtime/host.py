"""Checks that a port makes before a launch."""

import jax.numpy as jnp


def _expect_indexable(*shapes: tuple) -> None:
    """The source has 64-bit offsets. The port indexes each dimension on its own."""
    for shape in shapes:
        flat = len(shape) == 1
        if max(shape) > jnp.iinfo(jnp.result_type(int) if flat else jnp.int32).max:
            advice = ": call it under jax.enable_x64(True)" if flat else ""
            raise ValueError(f"an array of shape {shape} is past the port's indices{advice}")
