"""Causal attention over packed rows, in memory linear in their length."""

import math

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import paths
from paxml_moe.kernels.attention.blocked import blocked_peaks
from paxml_moe.kernels.attention.choice import AttentionUse

QUERY_AXES = ('batch', 'length', 'heads', None)
KEY_AXES = ('batch', None, 'kv_heads', None)  # Each device sees all the keys of its rows.
_PEAK_BLOCK = 512


def attend(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  query_groups: jax.Array,
  key_groups: jax.Array,
  *,
  offset: jax.Array | None = None,
  window: int | None = None,
  block_size: int | None = None,
  sinks: jax.Array | None = None,
) -> jax.Array:
  """softmax(query · key) · value, over the keys of the query's group that do not come after it.

  Args:
    query: [B, T, N, H], already scaled.
    key: [B, S, K, H], where K divides N.
    value: [B, S, K, V].
    query_groups: [B, T] int32, not negative.
    key_groups: [B, S] int32. Each group's keys are one run, except that of padding.
    offset: When decoding, the place among the keys of the first query. None means T = S.
    window: How many keys, up to its own, a query sees at most.
    block_size: The tile along both lengths. None suits the device.
    sinks: [N] float32: for each head, a logit that takes a share of the softmax and adds nothing.

  Returns:
    [B, T, N, V].
  """
  sizes = (query.shape[2] // key.shape[2], query.shape[3], value.shape[3])
  kind = offset is not None, sinks is not None
  use = AttentionUse(query.dtype.name, *sizes, window, block_size, *kind)
  kernel = paths.take(use).code
  key, value = _with_whole_heads(key), _with_whole_heads(value)

  def local(first_query: jax.Array, sinks: jax.Array | None, *inputs: jax.Array) -> jax.Array:
    first_query += sharding.shard_index('length') * inputs[0].shape[1]
    return kernel(*inputs, first_query=first_query, sinks=sinks)

  in_axes = (None, ('heads',), QUERY_AXES, KEY_AXES, KEY_AXES, TOKEN_AXES, ('batch',))
  first_query = jnp.int32(0) if offset is None else offset
  return sharding.per_shard(local, in_axes, QUERY_AXES)(
    first_query, sinks, query, key, value, query_groups, key_groups
  )


def peak_logits(
  query: jax.Array, key: jax.Array, groups: jax.Array, window: int | None
) -> jax.Array:
  """[N]: each head's largest logit that `attend` would not mask. Group 0 is padding.

  No tuned kernel gives it, so it costs another product of queries and keys, in plain tiles.
  """

  def local(query: jax.Array, key: jax.Array, *both_groups: jax.Array) -> jax.Array:
    first_query = sharding.shard_index('length') * query.shape[1]
    peaks = blocked_peaks(query, key, *both_groups, first_query, window, _PEAK_BLOCK, True)
    return jnp.where(both_groups[0][..., None] > 0, peaks, 0)

  query, key = jax.lax.stop_gradient((query, _with_whole_heads(key)))
  in_axes = (QUERY_AXES, KEY_AXES, TOKEN_AXES, ('batch',))
  peaks = sharding.per_shard(local, in_axes, QUERY_AXES[:3])(query, key, groups, groups)
  return sharding.constrain(peaks.max((0, 1)), (None,))


def _with_whole_heads(x: jax.Array) -> jax.Array:
  """Makes enough heads of x [B, S, K, H] for each device to get whole ones."""
  if (copies := math.lcm(x.shape[2], sharding.num_shards('heads')) // x.shape[2]) == 1:
    return x
  batch, length, heads, dims = x.shape
  repeated = jnp.broadcast_to(x[:, :, :, None], (batch, length, heads, copies, dims))
  return sharding.reshape(repeated, (batch, length, heads * copies, dims), KEY_AXES)
