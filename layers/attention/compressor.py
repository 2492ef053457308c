"""Pools each block of `rate` tokens into one entry, which attention uses as a key and a value.

Blocks restart with each document, so in a packed sequence they can end anywhere. Their ends are at
least `rate` apart, so a fixed-size output works: slot j holds the block that ends within the `rate`
indices from (j + 1) * rate - 1 on. A slot in which no block ends is empty.
"""

import functools

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, cache, template
from paxml_moe.errors import check_range
from paxml_moe.kernels.attention.selection import MASKED
from paxml_moe.kernels.attention.sparse import Keys, Reach
from paxml_moe.kernels.segment_sum import gather_rows
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.weights import Constant

_ROWS = ('batch',)


class Compressor(Layer):
  """Each channel of an entry is a softmax-weighted mean of that channel over a block.

  The entry is then normed, and gets RoPE at the block's first position. Queries can attend to it
  from the block's last token on.

  Attributes:
    rate: Tokens in a block.
    overlap: Pools over the previous block too. Projections are then twice as wide: a token gives
      its first half to the next block's entry, and its second half to its own.
  """

  rate: int
  rope_tpl: Template
  overlap: bool = False
  norm_tpl: Template = template(RmsNorm)
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, x: jax.Array, dims: int, ctx: Context) -> Keys:
    """Maps x [B, T, D] to entries [B, S // rate, 1, dims]. S is T, or the decoding cache's size."""
    check_range('The compression rate', self.rate, at_least=1)
    width = dims * (1 + self.overlap)

    def projected(name: str) -> jax.Array:
      y = self.child(name, self.linear_tpl)(x, (width,), (None,))
      return self.history(f'{name}s', y, _ROWS, ctx, window=self.rate * (1 + self.overlap))

    value, gate = projected('value'), projected('gate')
    bias = self.weight('offset_bias', (self.rate, width), (None, None), Constant(0))
    segment_ids, ends, starts = sharding.per_shard(self._find_blocks, (_ROWS,) * 2, [_ROWS] * 3)(
      ctx.history.segment_ids, ctx.history.positions
    )

    def make_entries(ends: jax.Array, starts: jax.Array) -> jax.Array:
      pool = sharding.per_shard(self._pool, (*[_ROWS] * 4, None), _ROWS)
      pooled = self.child('norm', self.norm_tpl)(pool(value, gate, ends, starts, bias))
      return self.child('rope', self.rope_tpl).rotate(pooled[:, :, None], starts)

    if ctx.reads_cache:
      # Each block of `rate` tokens is pooled into one KV cache entry. Every decoded token rewrites
      # its block's entry, which no query sees until the block is complete.
      entry = make_entries(ctx.positions, ctx.positions + 1 - self.rate)
      entries = cache.written(
        self.recall('entries'), entry, ctx.positions[:, 0] // self.rate, _ROWS
      )
      self.remember('entries', entries)
    else:
      entries = make_entries(ends, starts)
      if ctx.cache_size is not None:
        newest = ctx.positions[:, -1]
        first, blocks = (x.shape[1] - 1 - newest) // self.rate, (newest + 1) // self.rate
        slots = max(ctx.cache_size // self.rate, 1)
        self.remember('entries', cache.filled(entries, first, blocks - 1, slots, _ROWS))
    return Keys(entries, None, Reach(segment_ids, ends, stride=self.rate))

  @nn.nowrap
  def _find_blocks(self, segment_ids: jax.Array, positions: jax.Array) -> tuple[jax.Array, ...]:
    """For each slot's block: its segment id (-1 if none), last index, and first RoPE position."""
    batch, length = segment_ids.shape
    slots = max(length // self.rate, 1)

    def by_slot(x: jax.Array) -> jax.Array:
      x = jnp.pad(x, [(0, 0), (0, 2 * self.rate)])[:, self.rate - 1 :]
      return x[:, : slots * self.rate].reshape(batch, slots, self.rate)

    is_end = by_slot((segment_ids > 0) & ((positions + 1) % self.rate == 0))
    segment_ids, ends, last = (
      jnp.where(is_end, by_slot(x), -1).max(-1)
      for x in (segment_ids, jnp.broadcast_to(jnp.arange(length), (batch, length)), positions)
    )
    return segment_ids, ends, last + 1 - self.rate

  @nn.nowrap
  def _pool(
    self, value: jax.Array, gate: jax.Array, ends: jax.Array, starts: jax.Array, bias: jax.Array
  ) -> jax.Array:
    """Pools values [B, S, W] by their gates into [B, J, dims], for J blocks ending at `ends`."""
    blocks = 1 + self.overlap
    offsets = jnp.arange(1 - blocks * self.rate, 1).reshape(blocks, self.rate)
    # In decoding, `value` comes from a ring-buffer cache, so positions wrap around.
    places = jnp.maximum(ends[:, :, None, None] + offsets, 0) % value.shape[1]

    def members(x: jax.Array) -> jax.Array:
      """Gathers [B, J, blocks, rate, dims]. The earlier block uses the first half of the width."""
      halves = x.reshape(x.shape[0], -1, x.shape[2] // blocks)
      rows = places * blocks + jnp.arange(blocks)[:, None]
      take = functools.partial(gather_rows, few_repeats=True)
      return jax.vmap(take)(halves, rows).astype(jnp.float32)

    logits = members(gate) + bias.reshape(self.rate, blocks, -1).swapaxes(0, 1)
    in_document = starts[:, :, None, None] + self.rate - 1 + offsets >= 0
    shares = jax.nn.softmax(jnp.where(in_document[..., None], logits, MASKED), axis=(2, 3))
    return (shares * members(value)).sum((2, 3)).astype(value.dtype)
