"""Causal attention over packed sequences, in memory linear in their length."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import op_spec
from paxml_moe.kernels.attention import ring
from paxml_moe.kernels.attention.blocked import BlockedAttention
from paxml_moe.kernels.attention.choice import AttentionSpec
from paxml_moe.sharding import axes, ops

QUERY_AXES = ('batch', 'length', 'heads', None)
KEY_AXES = ('batch', None, 'kv_heads', None)  # For keys that are not sharded by length.
_OWN_KEY_AXES = ('batch', 'length', 'kv_heads', None)
_PEAK_BLOCK = 512


def attend(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  query_groups: jax.Array,
  key_groups: jax.Array,
  *,
  window: int | None = None,
  block_size: int | None = None,
  sinks: jax.Array | None = None,
) -> jax.Array:
  """Causal softmax(query · key) · value, in which a query sees only the keys of its own group.

  A group is a segment: normally one document of a packed sequence.

  Args:
    query: [B, T, N, H], already scaled.
    key: [B, S, K, H], where K divides N.
    value: [B, S, K, V].
    query_groups: [B, T] int32, not negative.
    key_groups: [B, S] int32. Each group's keys are contiguous, except those of padding.
    window: How many keys, up to its own, a query sees at most.
    block_size: The tile size along queries and keys. None takes the device's default.
    sinks: [N] float32: for each head, a logit that takes a share of the softmax and adds nothing.

  Returns:
    [B, T, N, V].
  """
  sizes = (query.shape[2] // key.shape[2], query.shape[3], value.shape[3])
  kind = sinks is not None, _is_windowed(window, key)
  kernel = op_spec.select(AttentionSpec(query.dtype.name, *sizes, window, block_size, *kind)).code
  inputs = ring.Inputs(query, query_groups, ring.KeyValues(key, value, key_groups), window=window)
  in_ring = functools.partial(ring.attend, kernel, query.shape[1])
  return _on_devices(kernel.attend, in_ring, inputs, sinks)


def peak_logits(
  query: jax.Array, key: jax.Array, groups: jax.Array, window: int | None
) -> jax.Array:
  """Each head's largest unmasked logit, [N], for QK-clip. Group 0 is padding.

  No tuned kernel returns it, so it costs another product of queries and keys, in XLA.
  """
  query, key = jax.lax.stop_gradient((query, key))
  inputs = ring.Inputs(query, groups, ring.KeyValues(key, key, groups), window=window)
  of_part = BlockedAttention(_PEAK_BLOCK, fixed_loops=True).peaks
  peaks = _on_devices(of_part, functools.partial(ring.peaks, of_part), inputs)
  return sharding.constrain(jnp.where(groups[..., None] > 0, peaks, 0).max((0, 1)), (None,))


def _is_windowed(window: int | None, key: jax.Array) -> bool:
  return window is not None and window < key.shape[1]


def _on_devices(
  on_local_keys: Callable[..., jax.Array],
  in_ring: Callable[..., jax.Array],
  inputs: ring.Inputs,
  *per_head: jax.Array | None,
) -> jax.Array:
  """Runs attention on each device's shards, by one of two functions. Returns [B, T, N, ...].

  If a device can hold every key that its queries see, it runs `on_local_keys(inputs, *per_head)`.
  Otherwise it runs `in_ring(query, keys, *per_head)` on its own keys.
  """
  query, groups, keys, _, window = inputs
  length, shards = query.shape[1], sharding.num_shards('length')
  uses_ring = shards > 1 and not _is_windowed(window, keys.key)

  def local(query: jax.Array, pair: Any, both_groups: Any, per_head: Any) -> jax.Array:
    keys = ring.KeyValues(pair[0], pair[1], both_groups[1])
    if uses_ring:
      return in_ring(query, keys, *per_head)
    keys = ring.with_window(keys, window) if window and shards > 1 else keys
    first = keys.key.shape[1] - query.shape[1]
    return on_local_keys(ring.Inputs(query, both_groups[0], keys, first, window), *per_head)

  arrays = query, jax.tree.map(with_repeated_heads, keys[:2]), (groups, keys.groups)
  in_axes = (QUERY_AXES, _OWN_KEY_AXES, TOKEN_AXES, ('heads',))
  run = sharding.per_shard(local, in_axes, QUERY_AXES[:3])
  if not (uses_ring and length % (2 * shards)):
    return run(*arrays, per_head)
  # Ring attention cuts each device's shard in two, so pad the sequence until the shards are even.
  longer = jax.tree.map(lambda x: _with_length(x, length + shards), arrays)
  return sharding.constrain(_with_length(run(*longer, per_head), length), QUERY_AXES[:3])


def _with_length(x: jax.Array, length: int) -> jax.Array:
  """Cuts or pads x [B, T, ...] on the right. The compiler moves tokens between the shards."""
  widths = [(0, 0, 0), (0, length - x.shape[1], 0), *[(0, 0, 0)] * (x.ndim - 2)]
  spec = axes.spec(_OWN_KEY_AXES[: x.ndim], x.shape)
  return ops.auto_sharded(lambda x: jax.lax.pad(x, x.dtype.type(0), widths), spec)(x)


def with_repeated_heads(x: jax.Array) -> jax.Array:
  """Repeats the KV heads of x [B, S, K, H] until tensor parallelism divides them evenly."""
  if (copies := math.lcm(x.shape[2], sharding.num_shards('heads')) // x.shape[2]) == 1:
    return x
  batch, length, heads, dims = x.shape
  repeated = jnp.broadcast_to(x[:, :, :, None], (batch, length, heads, copies, dims))
  return sharding.reshape(repeated, (batch, length, heads * copies, dims), _OWN_KEY_AXES)
