"""Attention on a GPU: tokamax's forward pass, and our backward pass or else tokamax's.

A mask is given by `start` [B, T], the first key that each query sees, and by `causal`. If that is
set, the T queries are the last of the S keys, and each sees the keys up to its own. If not, they
come after all the keys, and one whose `start` is S sees none.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.attention import hopper_backward, ring
from paxml_moe.kernels.attention.ring import Inputs, Kernel, Softmax
from paxml_moe.kernels.mosaic_gpu import KeyRange

_MAX_HEAD_DIMS = 256
_FAR = 1e30  # Stands in for an infinite logit, which would give NaNs.

_QKV = tuple[Array, Array, Array]  # The query, the key and the value.


def unsupported_reason(device_kind: str, dtype: str, head_dims: int) -> str | None:
  """Why tokamax's flash attention cannot run, or None if it can."""
  if reason := mosaic_gpu.unsupported_reason(device_kind, dtype):
    return reason
  if mosaic_gpu.generation(device_kind) == mosaic_gpu.AMPERE and mosaic_gpu.release() == '0.0.17':
    return f'tokamax 0.0.17 has no gradient of attention for the {device_kind}'
  if head_dims > _MAX_HEAD_DIMS:
    return f'the tuned kernel takes heads of width {_MAX_HEAD_DIMS} at most, not {head_dims}'
  return None


@dataclasses.dataclass(frozen=True)
class FlashAttention(Kernel):
  """Flash attention on one GPU's arrays.

  Attributes:
    device_kind: As JAX reports it.
    own_backward: Whether the backward pass is ours, which needs a Hopper GPU.
    head_splits: An argument of `hopper_backward.gradients`. None chooses it from the shapes.
  """

  device_kind: str
  own_backward: bool
  head_splits: int | None = None

  def attend(self, inputs: Inputs, sinks: Array | None) -> Array:
    query, _, keys, first, _ = inputs
    assert first + query.shape[1] == keys.key.shape[1], 'Decoding takes the XLA fallback.'
    return _attend(self, *_with_start(inputs), sinks)

  def attend_part(self, part: Inputs) -> Softmax:
    return self._softmax(*_with_start(part), part.causal)

  def part_gradients(self, part: Inputs, final: Softmax, grad: Array) -> _QKV:
    return self._gradients(*_with_start(part), part.causal, final, grad)

  def _softmax(self, inputs: _QKV, start: Array, causal: bool) -> Softmax:
    keys, sees_none = _key_range(start, inputs[1].shape[1], causal)
    output, (peak, total) = mosaic_gpu.attention(self.device_kind, *inputs, keys)
    return Softmax(output, jnp.where(sees_none, -_FAR, peak + jnp.log(total)).mT)

  def _gradients(
    self, inputs: _QKV, start: Array, causal: bool, final: Softmax, grad: Array
  ) -> _QKV:
    if self.own_backward:
      return hopper_backward.gradients(inputs, start, causal, final, grad, self.head_splits)
    keys, sees_none = _key_range(start, inputs[1].shape[1], causal)
    peak = jnp.where(sees_none, _FAR, final.normalizer.mT)
    outputs = final.output, (peak, jnp.ones_like(peak))
    return mosaic_gpu.attention_gradients(self.device_kind, inputs, keys, outputs, grad)


def first_keys(groups: Array, window: int | None) -> Array:
  """The first key that each token sees, [B, S]. Each group in `groups` [B, S] is contiguous."""
  positions = jnp.arange(groups.shape[1])
  start = jax.lax.cummax(jnp.where(groups != jnp.roll(groups, 1, axis=1), positions, 0), axis=1)
  return start if window is None else jnp.maximum(start, positions - window + 1)


def _with_start(inputs: Inputs) -> tuple[_QKV, Array]:
  """The query, key and value, and the mask's `start`."""
  query, groups, (key, value, key_groups), first, window = inputs
  start = first_keys(key_groups, window)
  if inputs.causal:
    return (query, key, value), start[:, first:]
  # In ring attention, these keys all precede the queries. So a query sees only the keys of the last
  # key's document, and only if the query is in that document too.
  has_ended = jax.lax.cummax((groups != key_groups[:, -1:]).astype(jnp.int32), axis=1)
  return (query, key, value), jnp.where(has_ended, key.shape[1], start[:, -1:])


def _key_range(start: Array, key_length: int, causal: bool) -> tuple[KeyRange, Array | bool]:
  """tokamax's mask, and which queries [B, 1, T] see no key.

  Such a query gets the last key, so that its range is not empty. The caller discards its result.
  """
  start, length = start[:, None], start.shape[1]
  if not causal:
    keys = KeyRange(jnp.minimum(start, key_length - 1), jnp.full_like(start, key_length))
    return keys, start == key_length
  end = jnp.broadcast_to(jnp.arange(key_length - length, key_length) + 1, start.shape)
  return KeyRange(start, None if length == key_length else end), False


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(kernels: FlashAttention, inputs: _QKV, start: Array, sinks: Array | None) -> Array:
  return _forward(kernels, inputs, start, sinks)[0]


@jax.jit(static_argnums=0, inline=True)  # Identical layers share one trace.
def _forward(
  kernels: FlashAttention, inputs: _QKV, start: Array, sinks: Array | None
) -> tuple[Array, Any]:
  # The kernels have no attention sinks. It is enough to add the sinks to the softmax's normalizer,
  # which the backward kernels take as an input.
  final = ring.finish(kernels._softmax(inputs, start, True), sinks, inputs[2].dtype)
  # The normalizer is saved as [B, N, T], the layout in which the kernels write and read it.
  output, normalizer = checkpoint_name((final.output, final.normalizer.mT), 'attention_context')
  return output, (inputs, start, sinks, output, normalizer)


@jax.jit(static_argnums=0, inline=True)
def _backward(kernels: FlashAttention, saved: Any, grad: Array) -> tuple[Any, None, Array | None]:
  inputs, start, sinks, output, normalizer = saved
  final = Softmax(output, normalizer.mT)
  d_inputs = kernels._gradients(inputs, start, True, final, grad)
  return d_inputs, None, ring.sink_gradient(sinks, final, grad)


_attend.defvjp(_forward, _backward)
