"""Plain XLA."""

import jax


def forward(x: jax.Array) -> jax.Array:
    return jax.nn.softmax(x, axis=-1)
