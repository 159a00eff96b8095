"""Plain XLA: gathers each tile's weights, then takes a batched product."""

import jax
import jax.numpy as jnp


def forward(x: jax.Array, weights: jax.Array, tile_expert: jax.Array) -> jax.Array:
    tiles = x.reshape(len(tile_expert), -1, x.shape[1]) @ weights[jnp.maximum(tile_expert, 0)]
    return jnp.where(tile_expert[:, None, None] >= 0, tiles, 0).reshape(len(x), -1)
