"""Attention on a GPU, by tokamax's fused kernel."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.attention.ring import Keys, Parts, Softmax
from paxml_moe.kernels.mosaic_gpu import KeyRange

_MAX_HEAD_DIMS = {mosaic_gpu.AMPERE: 256, mosaic_gpu.HOPPER: 256, mosaic_gpu.BLACKWELL: 256}
_FAR = 1e30  # A logit so far from any other that the lower of the two has no weight.


def obstacle(device_kind: str, dtype: str, head_dims: int) -> str | None:
  """Why the kernel cannot serve, if it cannot."""
  if reason := mosaic_gpu.obstacle(device_kind, dtype):
    return reason
  generation = mosaic_gpu.generation(device_kind)
  if generation == mosaic_gpu.AMPERE and mosaic_gpu.release() == '0.0.17':
    return f'tokamax 0.0.17 has no gradient of attention for the {device_kind}'
  if head_dims > (most := _MAX_HEAD_DIMS[generation]):
    return f'the tuned kernel takes heads of width {most} at most, not {head_dims}'
  return None


def flash_attention(
  query: Array,
  key: Array,
  value: Array,
  query_groups: Array,
  key_groups: Array,
  *,
  first_query: Array | int,
  window: int | None,
  device_kind: str,
  sinks: Array | None = None,
) -> Array:
  """`attend` on one device's arrays. `first_query` is the place of query 0 among the keys."""
  keys = key_range(key_groups, query_groups.shape[1], first_query, window)
  return _attend(device_kind, (query, key, value), sinks, keys)


def flash_parts(device_kind: str) -> Parts:
  """The same flash kernels, as the parts that ring attention calls."""

  def visible(groups: Array, keys: Keys, causal: bool) -> tuple[KeyRange, Array]:
    """The key ranges, and the queries [B, T, 1] that see no key but must be given a range."""
    own = key_range(keys.groups, groups.shape[1], 0, None)
    if causal:
      return own, jnp.zeros((1, 1, 1), bool)
    # Only the last key's group can go on into later queries.
    start = jnp.broadcast_to(own.start[..., -1:], own.start.shape)
    is_blind = groups != keys.groups[:, -1:]
    return KeyRange(start, jnp.full_like(start, groups.shape[1])), is_blind[..., None]

  def attend(query: Array, groups: Array, keys: Keys, causal: bool) -> Softmax:
    seen, is_blind = visible(groups, keys, causal)
    mixed, (peak, total) = mosaic_gpu.attention(device_kind, query, *keys[:2], seen)
    return Softmax(mixed, jnp.where(is_blind, -_FAR, (peak + jnp.log(total)).mT))

  def gradients(
    query: Array, groups: Array, keys: Keys, causal: bool, whole: Softmax, grad: Array
  ) -> tuple[Array, Array, Array]:
    seen, is_blind = visible(groups, keys, causal)
    peak = jnp.where(is_blind, _FAR, whole.normalizer).mT
    outputs = whole.mixed, (peak, jnp.ones_like(peak))
    return mosaic_gpu.attention_gradients(device_kind, (query, *keys[:2]), seen, outputs, grad)

  return Parts(attend, gradients)


def key_range(groups: Array, length: int, first_query: Array | int, window: int | None) -> KeyRange:
  """The keys that each of `length` queries sees, where each of `groups` [B, S] is one run."""
  places = jnp.arange(groups.shape[1])
  start = jax.lax.cummax(jnp.where(groups != jnp.roll(groups, 1, axis=1), places, 0), axis=1)
  if window is not None:
    start = jnp.maximum(start, places - window + 1)
  if length == len(places):
    return KeyRange(start[:, None], None)
  start = jax.lax.dynamic_slice_in_dim(start, first_query, length, axis=1)[:, None]
  return KeyRange(start, jnp.broadcast_to(first_query + places[:length] + 1, start.shape))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(device_kind: str, inputs: Any, sinks: Array | None, keys: KeyRange) -> Array:
  return _forward(device_kind, inputs, sinks, keys)[0]


@jax.jit(static_argnums=0, inline=True)  # Layers alike are traced once.
def _forward(
  device_kind: str, inputs: Any, sinks: Array | None, keys: KeyRange
) -> tuple[Array, Any]:
  query, key, value = inputs
  mixed, (peak, total) = mosaic_gpu.attention(device_kind, query, key, value, keys)
  if sinks is not None:
    # The kernel knows no sinks. Its gradient is right if its softmax's total includes them.
    highest = jnp.maximum(peak, sinks[:, None])
    of_keys = total * jnp.exp(peak - highest)
    peak, total = highest, of_keys + jnp.exp(sinks[:, None] - highest)
    mixed = (mixed * (of_keys / total).mT[..., None]).astype(mixed.dtype)
  outputs = checkpoint_name((mixed, (peak, total)), 'attention_context')
  return outputs[0], (inputs, sinks, keys, outputs)


@jax.jit(static_argnums=0, inline=True)
def _backward(device_kind: str, saved: Any, grad: Array) -> tuple[Any, Array | None, None]:
  inputs, sinks, keys, outputs = saved
  if sinks is not None:
    mixed, (peak, total) = outputs
    share = jnp.exp(sinks[:, None] - peak) / total
    sinks = -(share * (grad.astype(jnp.float32) * mixed).sum(-1).mT).sum((0, 2))
  return mosaic_gpu.attention_gradients(device_kind, inputs, keys, outputs, grad), sinks, None


_attend.defvjp(_forward, _backward)
