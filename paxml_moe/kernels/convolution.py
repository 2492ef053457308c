"""A short causal convolution of each channel, over packed rows that may be split in length."""

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES


def causal_convolution(
  x: jax.Array, taps: jax.Array, positions: jax.Array, history: jax.Array, head_axis: str
) -> jax.Array:
  """Weighs each token and the W - 1 before it, as far as they are in its document.

  Args:
    x: [B, T, N, H].
    taps: [W, N, H]. The last one is for the token itself.
    positions: [B, T], from 0 in each document.
    history: [B, W - 1, N, H], the tokens before x.
    head_axis: The logical axis of N.

  Returns:
    [B, T, N, H] in float32.
  """
  heads = None if x.shape[2] % sharding.num_shards(head_axis) else head_axis
  axes = (*TOKEN_AXES, heads)
  in_axes = (axes, (None, heads), TOKEN_AXES, ('batch', None, heads))
  return sharding.per_shard(_convolve, in_axes, axes)(x, taps, positions, history)


def _convolve(x: jax.Array, taps: jax.Array, positions: jax.Array, history: jax.Array) -> jax.Array:
  reach, length = history.shape[1], x.shape[1]
  extended = jnp.concatenate([_before_shard(x, history), x], axis=1)
  y = x.astype(jnp.float32) * taps[reach]
  for tap in range(reach):
    in_document = (positions >= reach - tap)[..., None, None]
    y += jnp.where(in_document, extended[:, tap : tap + length], 0).astype(jnp.float32) * taps[tap]
  return y


def _before_shard(x: jax.Array, history: jax.Array) -> jax.Array:
  """The W - 1 tokens before this device's piece of x. They may span several short pieces."""
  reach, shards = history.shape[1], sharding.mesh_axes('length')
  if not shards or not reach:
    return history
  tail = x[:, -reach:]
  tails = jnp.concatenate([history, jax.lax.all_gather(tail, shards, axis=1, tiled=True)], axis=1)
  start = sharding.shard_index('length') * tail.shape[1]
  return jax.lax.dynamic_slice_in_dim(tails, start, reach, axis=1)
