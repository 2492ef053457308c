"""An indexer that scores blocks of tokens, so that attention sees the tokens of the best blocks."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import Context, Template, template
from paxml_moe.errors import check_range
from paxml_moe.kernels.attention.blocks import BlockKeys
from paxml_moe.kernels.attention.sparse import Index
from paxml_moe.layers.attention.indexer import BaseIndexer
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.layers.short_convolution import convolve

MAX_BLOCK_TOKENS = 256  # The program has operations for each token of a block.


class BlockIndexer(BaseIndexer):
  """Scores a block as Σ_n relu(query_n · key) / sqrt(H). Blocks restart with each document.

  A block's key is the mean of its tokens' keys, normed, with RoPE at its first position. A query
  sees the tokens of its `top_k` best complete blocks, and those of the block that is incomplete.
  So the last token of a block may not see itself.

  Attributes:
    block_tokens: The tokens in a block.
    norm_tpl: Norms each query head, and each block's key.
  """

  block_tokens: int = 4
  norm_tpl: Template = template(RmsNorm)
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> Index:
    """Queries and keys both come from x [B, T, D]."""
    self._check_settings()
    size = self.block_tokens
    check_range("The tokens in an indexer's block", size, at_least=1, at_most=MAX_BLOCK_TOKENS)
    x, rope = jax.lax.stop_gradient(x), self.child('rope', self.rope_tpl)

    def project(name: str, heads: int) -> jax.Array:
      return self.child(name, self.linear_tpl)(x, (heads, self.head_dims), (None, None))

    query = self.child('query_norm', self.norm_tpl)(project('query', self.num_heads))
    # In a packed sequence a block can end anywhere. So every token gets the key of a block that
    # would end there, and `is_end` marks the real ones.
    taps = jnp.full((size, 1, 1), 1 / size)
    key = convolve(self, 'last_keys', project('key', 1), taps, ctx).astype(x.dtype)
    key = rope.rotate(self.child('key_norm', self.norm_tpl)(key), ctx.positions + 1 - size)
    is_end = (ctx.history.positions + 1) % size == 0
    return Index(
      rope(query, ctx),
      jnp.full_like(query[..., 0], self.head_dims**-0.5, jnp.float32),
      BlockKeys(self.history('keys', key[:, :, 0], ('batch',), ctx), is_end, size),
      self.top_k,
      self.loss_weight,
    )
