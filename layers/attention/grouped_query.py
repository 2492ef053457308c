"""Multi-head attention in which groups of query heads share a key and a value head."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.layers.attention.dot_product import DotProductAttention, logit_excess
from paxml_moe.layers.linear import Linear


class GroupedQueryAttention(Layer):
  """Maps x [B, T, D] to [B, T, output_dims].

  Attributes:
    num_heads: Query heads.
    num_kv_heads: Key and value heads.
    head_dims: The width of each head.
    output_dims: The width of the result. None is D.
    rope_tpl: The rotary embedding for queries and keys. None uses no positions (NoPE).
    qk_norm_tpl: Norms each query head and each key head.
    norm_after_rope: Applies `qk_norm_tpl` after RoPE, and not before it.
    value_norm_tpl: Norms each value head.
    query_tpl: A layer that is applied to the queries after their norm and RoPE.
    keys_as_values: Values are the raw key projection, and have no weights of their own.
    gate_output: Multiplies the heads' results by the sigmoid of a projection of x.
    output_linear_tpl: The output projection. None is `linear_tpl`.
    projection_limit: Clips queries, keys and values to plus or minus this, after their norms.
    indexer_tpl: Selects, from x, the keys that each query sees. It needs a sparse `core_tpl`.
  """

  num_heads: int
  num_kv_heads: int
  head_dims: int
  output_dims: int | None = None
  rope_tpl: Template | None = None
  qk_norm_tpl: Template | None = None
  norm_after_rope: bool = False
  value_norm_tpl: Template | None = None
  query_tpl: Template | None = None
  keys_as_values: bool = False
  gate_output: bool = False
  core_tpl: Template = template(DotProductAttention)
  linear_tpl: Template = template(Linear)
  _: dataclasses.KW_ONLY
  output_linear_tpl: Template | None = None
  projection_limit: float | None = None
  indexer_tpl: Template | None = None

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    def project(name: str, heads: int, axis: str) -> jax.Array:
      return self.child(name, self.linear_tpl)(x, (heads, self.head_dims), (axis, None))

    def norm(name: str, tpl: Template | None, heads: jax.Array) -> jax.Array:
      heads, limit = self.apply_child(f'{name}_norm', tpl, heads, ctx), self.projection_limit
      return heads if limit is None else jnp.clip(heads, -limit, limit)

    def norm_and_rotate(name: str, heads: jax.Array) -> jax.Array:
      rotate = functools.partial(self.apply_child, f'{name}_rope', self.rope_tpl, ctx=ctx)
      if self.norm_after_rope:
        return norm(name, self.qk_norm_tpl, rotate(heads))
      return rotate(norm(name, self.qk_norm_tpl, heads))

    query = project('query', self.num_heads, 'heads')
    key = project('key', self.num_kv_heads, 'kv_heads')
    value = key if self.keys_as_values else project('value', self.num_kv_heads, 'kv_heads')
    core = self.child('core', self.core_tpl)
    query = self.apply_child('query_scale', self.query_tpl, norm_and_rotate('query', query), ctx)
    key = norm_and_rotate('key', key)
    index = [] if self.indexer_tpl is None else [self.child('indexer', self.indexer_tpl)(x, ctx)]
    mixed = core(query, key, norm('value', self.value_norm_tpl, value), ctx, *index)
    if ctx.logit_limit is not None and self.qk_norm_tpl is None:
      self._clip(logit_excess(self, core, query, key, ctx))
    if self.gate_output:
      mixed *= jax.nn.sigmoid(project('gate', self.num_heads, 'heads'))
    output = self.child('output', self.output_linear_tpl or self.linear_tpl)
    return output(mixed, (self.output_dims or x.shape[-1],), ('embed',), ('heads', None))

  @nn.nowrap
  def _clip(self, excess: jax.Array) -> None:
    """Applies QK_CLIP. The heads that share a key all shrink by their largest `excess` [N].

    Queries and keys each take its square root. If keys are also values, only the queries shrink.
    """
    by_group = excess.reshape(self.num_kv_heads, -1).max(1, keepdims=True)
    share = by_group ** (1 if self.keys_as_values else 0.5) * jnp.ones(self.head_dims)
    self.shrink_child('query', jnp.repeat(share, self.num_heads // self.num_kv_heads, 0))
    if not self.keys_as_values:
      self.shrink_child('key', share)
