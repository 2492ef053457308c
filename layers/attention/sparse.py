"""Sparse attention: over a sliding window, an indexer's top-k keys, or compressed blocks."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from paxml_moe.base_layer import Context, Layer
from paxml_moe.base_layer.cache import positions_held
from paxml_moe.base_layer.variables import Mixing
from paxml_moe.errors import UserError, check_range
from paxml_moe.kernels.attention import KEY_AXES, peak_logits, with_repeated_heads
from paxml_moe.kernels.attention.sparse import Index, Keys, Reach, Selection, sparse_attend
from paxml_moe.layers.attention.dot_product import scaled
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant

SELECTION = 'selected_keys'  # The name of the handoff that has a `Selection`'s bits.


class SparseAttention(Layer):
  """Causal attention within each document, over its tokens and any compressed entries.

  Attributes:
    window: A token sees itself and the `window - 1` tokens before it.
    scale: Multiplies the logits. None is 1 / sqrt(H).
    use_sinks: Attention sinks: each head has a learned logit that joins the softmax's denominator.
    block_size: How many queries are handled at a time. Memory grows with it.
    shares_selection: Hands the indexer's choice of tokens on to later blocks' `SharedIndexer`.
  """

  window: int | None = None
  scale: float | None = None
  use_sinks: bool = False
  block_size: int | None = run_setting(default=None)
  _: dataclasses.KW_ONLY
  shares_selection: bool = False

  @nn.nowrap
  def handoffs(self, x: jax.Array, ctx: Context) -> dict[str, jax.ShapeDtypeStruct]:
    (batch, queries), keys = ctx.token_ids.shape, ctx.history.token_ids.shape[1]
    bits = Selection.shape(batch, queries, keys)
    return {SELECTION: bits} if self.shares_selection else {}

  @nn.compact
  def __call__(
    self,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array | None,
    ctx: Context,
    index: Index | Selection | None = None,
    entries: Keys | None = None,
  ) -> jax.Array:
    """Maps query [B, T, N, H], key [B, T, K, H] and value [B, T, K, V] to [B, T, N, V].

    K divides N. With no value, keys serve as values. `index` picks among the `entries` if there are
    any, and else among the tokens.
    """
    if query.shape[2] % key.shape[2]:
      raise UserError(f'{key.shape[2]} key heads do not divide {query.shape[2]} query heads.')
    if self.window is not None:
      check_range('The attention window', self.window, at_least=1)
    picks_tokens = index is not None and entries is None
    if (self.shares_selection or isinstance(index, Selection)) and not picks_tokens:
      raise UserError('Only the selection of an indexer over uncompressed tokens can be shared.')
    # An indexer that picks among tokens has a key for every position, so the KV cache must keep all
    # positions too, and cannot be a ring buffer.
    window = None if picks_tokens else self.window
    key, value = self.cache(key, value, ctx, window)
    if ctx.reads_cache:
      places = positions_held(ctx.positions[:, 0], key.shape[1])
      segment_ids = jnp.where(places >= 0, ctx.segment_ids, -1)
    else:
      segment_ids = ctx.segment_ids
      places = jnp.zeros_like(segment_ids) + np.arange(segment_ids.shape[1], dtype=np.int32)
    tokens = Keys(key, value, Reach(segment_ids, places, window=self.window))
    key_sets = [tokens] if entries is None else [tokens, entries]
    self._count_products(query, key_sets, index)

    heads = query.shape[2]
    mixed, loss, bits = sparse_attend(
      scaled(query, self.scale),
      ctx.segment_ids,
      key_sets,
      index=index,
      sinks=self.weight('sinks', (heads,), ('heads',), Constant(0)) if self.use_sinks else None,
      positions=ctx.positions if ctx.reads_cache else None,
      block_size=self.block_size,
      returns_selection=self.shares_selection,
    )
    if bits is not None:
      self.hand_on(SELECTION, bits)
    if isinstance(index, Index) and index.loss_weight:
      self.add_aux_loss('indexer_loss', loss, ctx)
    return mixed

  @nn.nowrap
  def cache(
    self, key: jax.Array, value: jax.Array | None, ctx: Context, window: int | None = None
  ) -> tuple[jax.Array, jax.Array | None]:
    """Caches keys and values. Returns all that the queries may see."""
    if key.shape[2] > 1:  # A lone head is replicated, and so is beside every query head.
      key, value = jax.tree.map(with_repeated_heads, (key, value))
    key = self.history('key', key, KEY_AXES, ctx, window)
    return key, None if value is None else self.history('value', value, KEY_AXES, ctx, window)

  @nn.nowrap
  def peak_logits(self, query: jax.Array, key: jax.Array, ctx: Context) -> jax.Array:
    """[N]: each head's largest attention logit, over the tokens that an indexer could pick."""
    return peak_logits(scaled(query, self.scale), key, ctx.segment_ids, self.window)

  @nn.nowrap
  def _count_products(
    self, query: jax.Array, key_sets: list[Keys], index: Index | Selection | None
  ) -> None:
    batch, length, heads, head_dims = query.shape
    for number, keys in enumerate(key_sets):
      seen = np.minimum(np.arange(1, length + 1) // keys.reach.stride, keys.reach.window or length)
      width = head_dims + (head_dims if keys.value is None else keys.value.shape[-1])
      # Keys outside the top k are masked and not skipped, so they take time too.
      computed = Mixing('sparse attention', batch * length * heads, float(seen.mean()), width)
      self.record(f'_mixing_{number}', computed)
      if index is not None and keys is key_sets[-1]:
        scored, rest = np.divmod(seen, index.tokens_per_key)
        if isinstance(index, Index):
          self.count_flops(2 * (index.query.size // length) * int(scored.sum()))
        seen = np.minimum(scored, index.top_k) * index.tokens_per_key + rest
      self.count_flops(2 * batch * heads * int(seen.sum()) * width)
