"""Plain XLA. The product is rounded before the bias is added, which lets XLA fuse the two."""

import jax


def forward(a: jax.Array, b: jax.Array, bias: jax.Array) -> jax.Array:
    return jax.nn.relu(a @ b + bias)
