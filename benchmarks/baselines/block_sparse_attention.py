"""Plain XLA cannot skip blocks by a table, so this is dense attention under a mask."""

import math

import jax
import jax.numpy as jnp

_HEADS_AT_ONCE = 8  # all of the scores would not fit on the card


def forward(
    q: jax.Array, k: jax.Array, v: jax.Array, cols: jax.Array, counts: jax.Array
) -> jax.Array:
    *_, length, width = q.shape
    blocks = len(cols)
    listed = jnp.arange(cols.shape[1]) < counts[:, None]
    keep = ((cols[..., None] == jnp.arange(blocks)) & listed[..., None]).any(axis=1)
    mask = jnp.tril(keep.repeat(length // blocks, axis=0).repeat(length // blocks, axis=1))

    def head(qkv: list[jax.Array]) -> jax.Array:
        queries, keys, values = qkv
        scores = jnp.dot(queries, keys.T, preferred_element_type=jnp.float32) / math.sqrt(width)
        return jax.nn.softmax(jnp.where(mask, scores, -jnp.inf)).astype(values.dtype) @ values

    heads = [array.reshape(-1, length, width) for array in (q, k, v)]
    return jax.lax.map(head, heads, batch_size=_HEADS_AT_ONCE).reshape(q.shape)
