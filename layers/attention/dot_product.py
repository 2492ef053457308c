"""The masked product of queries, keys and values, for every kind of projection."""

import jax
import jax.numpy as jnp

from paxml_moe.base_layer import Context, Layer
from paxml_moe.errors import UserError
from paxml_moe.kernels import attention
from paxml_moe.kernels.attention import KEY_AXES
from paxml_moe.templates import run_setting


def causal_pairs(length: int, window: int | None = None, chunk_size: int | None = None) -> int:
  """How many (query, key) pairs a document of this length attends over."""
  if chunk_size is not None:
    chunks, rest = divmod(length, chunk_size)
    return chunks * causal_pairs(chunk_size, window) + causal_pairs(rest, window)
  reach = min(window or length, length)
  return reach * (reach + 1) // 2 + (length - reach) * reach


class DotProductAttention(Layer):
  """Causal attention within each document.

  Attributes:
    window: A token sees itself and the `window - 1` before it.
    chunk_size: A token sees only its own chunk. Chunks count from the start of the document.
    scale: Multiplies the logits. None is 1 / sqrt(H).
    block_size: The kernel's tile along both lengths. None suits the device.
  """

  window: int | None = None
  chunk_size: int | None = None
  scale: float | None = None
  block_size: int | None = run_setting(default=None)

  def __call__(self, query: jax.Array, key: jax.Array, value: jax.Array, ctx: Context) -> jax.Array:
    """Maps query [B, T, N, H], key [B, T, K, H] and value [B, T, K, V] to [B, T, N, V]."""
    batch, length, heads, head_dims = query.shape
    if heads % key.shape[2]:
      raise UserError(f'{key.shape[2]} key and value heads do not divide {heads} query heads.')
    pairs = causal_pairs(length, self.window, self.chunk_size)
    self.count_flops(2 * batch * heads * pairs * (head_dims + value.shape[-1]))
    scale = head_dims**-0.5 if self.scale is None else self.scale
    return attention.attend(
      (query.astype(jnp.float32) * scale).astype(query.dtype),
      self.history('key', key, KEY_AXES, ctx),
      self.history('value', value, KEY_AXES, ctx),
      self._groups(ctx, ctx.history),
      self._groups(ctx.history, ctx.history),
      offset=ctx.offset,
      window=min(filter(None, (self.window, self.chunk_size)), default=None),
      block_size=self.block_size,
    )

  def _groups(self, ctx: Context, whole: Context) -> jax.Array:
    """Numbers [B, T] that are equal for tokens that may see each other."""
    if self.chunk_size is None:
      return ctx.segment_ids
    max_chunks = whole.positions.shape[1] // self.chunk_size + 1
    return ctx.segment_ids * max_chunks + ctx.positions // self.chunk_size * ctx.token_mask
