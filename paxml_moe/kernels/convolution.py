"""A short depthwise causal convolution over packed sequences, with context parallelism."""

import functools

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES


def causal_convolution(
  x: jax.Array,
  taps: jax.Array,
  positions: jax.Array,
  history: jax.Array,
  head_axis: str | None,
  dilation: int = 1,
) -> jax.Array:
  """Each token's weighted sum with the W - 1 before it, ignoring those of other documents.

  Args:
    x: [B, T, N, H].
    taps: [W, N, H]. The last one is for the token itself.
    positions: [B, T], from 0 in each document.
    history: [B, (W - 1) * dilation, N, H], the tokens before x.
    head_axis: The logical axis of N.
    dilation: The distance between neighbouring taps' tokens.

  Returns:
    [B, T, N, H] in float32.
  """
  heads = None if x.shape[2] % sharding.num_shards(head_axis) else head_axis
  axes = (*TOKEN_AXES, heads)
  in_axes = (axes, (None, heads), TOKEN_AXES, ('batch', None, heads))
  convolve = functools.partial(_convolve, dilation=dilation)
  return sharding.per_shard(convolve, in_axes, axes)(x, taps, positions, history)


def _convolve(
  x: jax.Array, taps: jax.Array, positions: jax.Array, history: jax.Array, dilation: int
) -> jax.Array:
  lookback, length = history.shape[1], x.shape[1]
  extended = jnp.concatenate([_before_shard(x, history), x], axis=1)
  y = x.astype(jnp.float32) * taps[-1]
  for tap, at in enumerate(range(0, lookback, dilation)):
    in_document = (positions >= lookback - at)[..., None, None]
    y += jnp.where(in_document, extended[:, at : at + length], 0).astype(jnp.float32) * taps[tap]
  return y


def _before_shard(x: jax.Array, history: jax.Array) -> jax.Array:
  """The tokens before this device's shard of x. They may come from several short shards."""
  lookback, shards = history.shape[1], sharding.mesh_axes('length')
  if not shards or not lookback:
    return history
  tail = x[:, -lookback:]
  tails = jnp.concatenate([history, jax.lax.all_gather(tail, shards, axis=1, tiled=True)], axis=1)
  start = sharding.shard_index('length') * tail.shape[1]
  return jax.lax.dynamic_slice_in_dim(tails, start, lookback, axis=1)
