"""A small second attention, whose scores choose the keys that the main one attends to."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.errors import check_range
from paxml_moe.kernels.attention.sparse import Index, Selection
from paxml_moe.layers.attention.sparse import SELECTION
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import LayerNorm
from paxml_moe.templates import run_setting


class BaseIndexer(Layer):
  """What all indexers share. A subclass's call returns an `Index`.

  The top-k selection has no gradient. The indexer learns only from its own loss: the KL divergence
  from the main attention (summed over heads) to the softmax of its scores, over the selected keys.
  That loss trains no other weight. Its heads are not sharded, so all devices select the same keys.

  Attributes:
    num_heads: N, the number of its query heads.
    head_dims: H, the width of each head.
    top_k: How many keys a query keeps. Of equal scores, the earliest win.
    rope_tpl: The rotary embedding for queries, and for keys that are not compressed.
    loss_weight: The weight of its KL loss. With 0, the indexer is frozen.
  """

  num_heads: int
  head_dims: int
  top_k: int
  rope_tpl: Template
  loss_weight: float = run_setting(default=0.0)

  @nn.nowrap
  def is_frozen(self) -> bool:
    return not self.loss_weight or super().is_frozen()

  @nn.nowrap
  def _check_settings(self) -> None:
    check_range("The indexer's top-k", self.top_k, at_least=1)
    check_range("The indexer's loss weight", self.loss_weight, at_least=0)


class Indexer(BaseIndexer):
  """Scores a key as Σ_n w_n · relu(query_n · key) / sqrt(N · H), with w learned from the token.

  Attributes:
    compressor_tpl: Makes a key for each block of tokens. None makes one for each token.
    key_norm_tpl: Norms the keys that are not compressed.
  """

  compressor_tpl: Template | None = None
  key_norm_tpl: Template | None = template(LayerNorm)
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, x: jax.Array, query_latent: jax.Array, ctx: Context) -> Index:
    """Keys and w come from x [B, T, D], and queries from `query_latent` [B, T, R]."""
    self._check_settings()
    x, query_latent = jax.lax.stop_gradient((x, query_latent))
    shape = (self.num_heads, self.head_dims)
    query = self.child('query', self.linear_tpl)(query_latent, shape, (None, None), (None,))
    weights = self.child('head_weights', self.linear_tpl)(x, (self.num_heads,), (None,))
    return Index(
      self.apply_child('query_rope', self.rope_tpl, query, ctx),
      weights.astype(jnp.float32) * (self.num_heads * self.head_dims) ** -0.5,
      self._keys(x, ctx)[:, :, 0],
      self.top_k,
      self.loss_weight,
    )

  @nn.nowrap
  def _keys(self, x: jax.Array, ctx: Context) -> jax.Array:
    if self.compressor_tpl is not None:
      return self.child('compressor', self.compressor_tpl)(x, self.head_dims, ctx).key
    key = self.child('key', self.linear_tpl)(x, (self.head_dims,), (None,))[:, :, None]
    key = self.apply_child('key_norm', self.key_norm_tpl, key, ctx)
    key = self.apply_child('key_rope', self.rope_tpl, key, ctx)
    return self.history('keys', key, ('batch',), ctx)


class SharedIndexer(Layer):
  """Stands in for an `Indexer`, with the keys that an earlier block's chose. It has no weights.

  That block's `SparseAttention` must have `shares_selection`.

  Attributes:
    top_k: How many keys that indexer keeps.
    tokens_per_key: The tokens that each of its keys stands for, if it selects blocks.
  """

  # The selection is a mask over tokens, so only the count of FLOPs depends on these.
  top_k: int
  tokens_per_key: int = 1

  def __call__(self, *inputs: jax.Array | Context) -> Selection:
    """Takes the arguments of the indexer that it stands in for, and reads none."""
    return Selection(self.handed(SELECTION), self.top_k, self.tokens_per_key)
