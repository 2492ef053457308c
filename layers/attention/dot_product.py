"""Scaled dot-product attention, which every kind of attention layer calls after its projections."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import Context, Layer
from paxml_moe.base_layer.variables import Mixing
from paxml_moe.errors import UserError
from paxml_moe.kernels import attention
from paxml_moe.kernels.attention import KEY_AXES
from paxml_moe.kernels.attention.cached import attend_cached
from paxml_moe.metrics import Max
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant


def causal_pairs(length: int, window: int | None = None, chunk_size: int | None = None) -> int:
  """How many (query, key) pairs a document of this length attends over."""
  if chunk_size is not None:
    chunks, rest = divmod(length, chunk_size)
    return chunks * causal_pairs(chunk_size, window) + causal_pairs(rest, window)
  reach = min(window or length, length)
  return reach * (reach + 1) // 2 + (length - reach) * reach


def scaled(query: jax.Array, scale: float | None) -> jax.Array:
  """The query times `scale`, which is 1 / sqrt(H) if None."""
  scale = query.shape[-1] ** -0.5 if scale is None else scale
  return (query.astype(jnp.float32) * scale).astype(query.dtype)


def logit_excess(
  mixer: Layer, core: Any, query: jax.Array, key: jax.Array, ctx: Context
) -> jax.Array:
  """For QK_CLIP: each head's largest logit divided by `ctx.logit_limit`, and at least 1. [N]."""
  if not hasattr(core, 'peak_logits'):
    raise UserError(f'QK_CLIP needs a method peak_logits in {type(core).__name__}.')
  peaks = core.peak_logits(query, key, ctx)
  mixer.add_summary('max_attention_logit', Max(peaks.max()))
  return jnp.maximum(peaks / ctx.logit_limit, 1)


class DotProductAttention(Layer):
  """Causal attention within each document.

  Attributes:
    window: A token sees itself and the `window - 1` before it.
    chunk_size: A token sees only its own chunk. Chunks count from the start of the document.
    scale: Multiplies the logits. None is 1 / sqrt(H).
    block_size: The kernel's tile size for queries and keys. None picks one for the device.
    use_sinks: Attention sinks: each head has a learned logit that joins the softmax's denominator.
  """

  window: int | None = None
  chunk_size: int | None = None
  scale: float | None = None
  block_size: int | None = run_setting(default=None)
  _: dataclasses.KW_ONLY
  use_sinks: bool = False

  def __call__(
    self, query: jax.Array, key: jax.Array, value: jax.Array | None, ctx: Context
  ) -> jax.Array:
    """Maps query [B, T, N, H], key [B, T, K, H] and value [B, T, K, V] to [B, T, N, V].

    In a call that reads the cache, a value of None means that the keys are the values.
    """
    batch, length, heads, head_dims = query.shape
    if heads % key.shape[2]:
      raise UserError(f'{key.shape[2]} key and value heads do not divide {heads} query heads.')
    query = scaled(query, self.scale)
    sinks = self.weight('sinks', (heads,), ('heads',), Constant(0)) if self.use_sinks else None
    if ctx.decoding:
      cache = self.cache(key, value, ctx)
    if ctx.reads_cache:
      filled = jnp.minimum(self._in_chunk(ctx).positions + 1, cache.shape[1]) * ctx.token_mask
      value_channels = 0 if value is None else head_dims, cache.shape[-1]
      return attend_cached(query, cache, filled[:, 0], value_channels, sinks)
    assert value is not None
    pairs = causal_pairs(length, self.window, self.chunk_size)
    width = head_dims + value.shape[-1]
    self.count_flops(2 * batch * heads * pairs * width)
    self.record('_mixing', Mixing('attention', batch * length * heads, pairs / length, width))
    groups = self._groups(ctx)
    return attention.attend(
      query, key, value, groups, groups, window=self._reach, block_size=self.block_size, sinks=sinks
    )

  @nn.nowrap
  def cache(self, key: jax.Array, value: jax.Array | None, ctx: Context) -> jax.Array:
    """Caches keys and values side by side, so that a new token takes one write."""
    both = key if value is None else jnp.concatenate([key, value], -1)
    both = attention.with_repeated_heads(both)
    return self.history('cache', both, KEY_AXES, self._in_chunk(ctx), self._reach)

  @nn.nowrap
  def peak_logits(self, query: jax.Array, key: jax.Array, ctx: Context) -> jax.Array:
    """[N]: each head's largest attention logit, for QK_CLIP."""
    groups = self._groups(ctx)
    return attention.peak_logits(scaled(query, self.scale), key, groups, self._reach)

  @property
  def _reach(self) -> int | None:
    return min(filter(None, (self.window, self.chunk_size)), default=None)

  def _in_chunk(self, ctx: Context) -> Context:
    """The context with positions that count from the start of the attention chunk."""
    if self.chunk_size is None:
      return ctx
    return dataclasses.replace(ctx, positions=ctx.positions % self.chunk_size)

  def _groups(self, ctx: Context) -> jax.Array:
    """Ids [B, T] that are equal for tokens of the same document and the same attention chunk."""
    if self.chunk_size is None:
      return ctx.segment_ids
    max_chunks = ctx.positions.shape[1] // self.chunk_size + 1
    return ctx.segment_ids * max_chunks + ctx.positions // self.chunk_size * ctx.token_mask
