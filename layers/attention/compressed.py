"""Attention over tokens and compressed blocks of tokens, with one head as both key and value."""

import jax
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.context import TOKEN_AXES
from paxml_moe.errors import UserError
from paxml_moe.layers.attention.sparse import SparseAttention
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.templates import run_setting
from paxml_moe.weights import scaled_normal

# The groups of heads that share an output projection are sharded like key heads: over the tensor
# axis, if it divides their number.
_GROUP_AXES = ('kv_heads', None)


class CompressedAttention(Layer):
  """Maps x [B, T, D] to [B, T, D].

  The value is the key after RoPE, so the output is rotated back by the query's position.

  Attributes:
    num_heads: Query heads.
    head_dims: The width of each query head, and of the one key head.
    query_rank: Queries pass through a normed latent of this width.
    output_groups: The number of groups of heads that have separate output projections.
    output_rank: The width that each group is projected to, before all are projected to D.
    compressor_tpl: Pools blocks of tokens into entries, which queries attend to along with tokens.
    indexer_tpl: Selects the top-k of those entries, or of the tokens if there is no compressor.
    norm_tpl: Normalizes the query latent and the key.
    head_norm_tpl: Normalizes each query head.
    init_std: The initial std of the groups' projection. None is 1 / sqrt(fan-in).
  """

  num_heads: int
  head_dims: int
  query_rank: int
  output_groups: int
  output_rank: int
  rope_tpl: Template
  compressor_tpl: Template | None = None
  indexer_tpl: Template | None = None
  norm_tpl: Template = template(RmsNorm)
  head_norm_tpl: Template | None = template(RmsNorm, use_gain=False)
  core_tpl: Template = template(SparseAttention)
  linear_tpl: Template = template(Linear)
  init_std: float | None = run_setting(default=None)

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    def down_project(name: str, dims: int, norm: str) -> jax.Array:
      latent = self.child(name, self.linear_tpl)(x, (dims,), (None,))
      return self.apply_child(norm, self.norm_tpl, latent, ctx)

    rope = self.child('rope', self.rope_tpl)
    query_latent = down_project('query_latent', self.query_rank, 'query_norm')
    query = self.child('query', self.linear_tpl)(
      query_latent, (self.num_heads, self.head_dims), ('heads', None), (None,)
    )
    query = rope(self.apply_child('head_norm', self.head_norm_tpl, query, ctx), ctx)
    key = rope(down_project('key', self.head_dims, 'key_norm')[:, :, None], ctx)

    index = entries = None
    if self.compressor_tpl is not None:
      entries = self.child('compressor', self.compressor_tpl)(x, self.head_dims, ctx)
    if self.indexer_tpl is not None:
      index = self.child('indexer', self.indexer_tpl)(x, query_latent, ctx)
    mixed = self.child('core', self.core_tpl)(query, key, None, ctx, index, entries)

    groups = self._project_groups(rope.rotate(mixed, -ctx.positions))
    return self.child('output', self.linear_tpl)(groups, x.shape[-1:], ('embed',), _GROUP_AXES)

  @nn.nowrap
  def _project_groups(self, mixed: jax.Array) -> jax.Array:
    """[B, T, N, H] to [B, T, output_groups, output_rank]."""
    channels = self.num_heads * self.head_dims
    if self.output_groups < 1 or channels % self.output_groups:
      raise UserError(f"{self.output_groups} groups do not divide the heads' {channels} channels.")
    shape = (self.output_groups, channels // self.output_groups, self.output_rank)
    init = scaled_normal(shape[1], self.init_std)
    kernel = self.stored_weight(
      'group_kernel', shape, _GROUP_AXES, init, mixed.dtype, matrix=((1,), (2,))
    )
    self.count_flops(2 * mixed.size * self.output_rank)
    axes = (*TOKEN_AXES, *_GROUP_AXES)
    grouped = sharding.reshape(mixed, (*mixed.shape[:2], *shape[:2]), axes)
    return self._times_weight('btgi,gir->btgr', grouped, 'group_kernel', kernel)
