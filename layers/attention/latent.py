"""Multi-head latent attention: keys and values, and often queries, pass through a low rank."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.base_layer.layer import build_unbound
from paxml_moe.kernels.attention import QUERY_AXES
from paxml_moe.layers.attention.dot_product import DotProductAttention, logit_excess, scaled
from paxml_moe.layers.attention.sparse import SparseAttention
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import RmsNorm


class LatentAttention(Layer):
  """Maps x [B, T, D] to [B, T, D].

  A query or key head is `unrotated_dims` channels and then `rotated_dims`. The rotated part of the
  key is shared by all heads, and bypasses the latent norm. Decoding caches only that part and the
  latent.

  Attributes:
    query_rank: The rank of the queries' latent. None projects them straight from x.
    rope_tpl: RoPE, which must rotate the last `rotated_dims` channels. None rotates nothing.
    indexer_tpl: Picks the keys that each query sees. The core must then take its `Index`.
    linear_tpl: The projections down to the latents, and the output projection.
    head_linear_tpl: The projections up to the heads.
  """

  num_heads: int
  query_rank: int | None
  kv_rank: int
  unrotated_dims: int
  rotated_dims: int
  value_dims: int
  rope_tpl: Template | None
  norm_tpl: Template = template(RmsNorm)
  indexer_tpl: Template | None = None
  core_tpl: Template = template(DotProductAttention)
  linear_tpl: Template = template(Linear)
  head_linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    def down_project(name: str, dims: int) -> jax.Array:
      return self.child(name, self.linear_tpl)(x, (dims,), (None,))

    def to_heads(name: str, source: jax.Array, dims: int, axis: str | None = None) -> jax.Array:
      linear = self.child(name, self.head_linear_tpl)
      return linear(source, (self.num_heads, dims), ('heads', None), (axis,))

    head_dims = self.unrotated_dims + self.rotated_dims
    if self.query_rank is None:
      query_latent = x
      query = to_heads('query', x, head_dims, 'embed')
    else:
      query_latent = down_project('query_latent', self.query_rank)
      query_latent = self.apply_child('query_norm', self.norm_tpl, query_latent, ctx)
      query = to_heads('query', query_latent, head_dims)
    query = self.apply_child('query_rope', self.rope_tpl, query, ctx)

    latent = self.apply_child(
      'kv_norm', self.norm_tpl, down_project('kv_latent', self.kv_rank), ctx
    )
    shared_key = down_project('shared_key', self.rotated_dims)[:, :, None]
    shared_key = self.apply_child('key_rope', self.rope_tpl, shared_key, ctx)
    choice = {}
    if self.indexer_tpl is not None:
      choice['index'] = self.child('indexer', self.indexer_tpl)(x, query_latent, ctx)
    core, output = self.child('core', self.core_tpl), self.child('output', self.linear_tpl)

    def project_out(mixed: jax.Array) -> jax.Array:
      return output(mixed, x.shape[-1:], ('embed',), ('heads', None))

    if ctx.decoding and self._can_absorb(core):
      latent_key = jnp.concatenate([latent[:, :, None], shared_key], -1)
      if ctx.reads_cache:
        attend = functools.partial(core, key=latent_key, value=None, ctx=ctx, **choice)
        return project_out(self._absorbed(attend, core.scale, query, latent))
      core.cache(latent_key, None, ctx)
      # Only the latent is cached: clearing `cache_size` stops `core` from caching per-head keys.
      ctx = dataclasses.replace(ctx, cache_size=None)

    shared_key = jnp.broadcast_to(shared_key, (*query.shape[:3], self.rotated_dims))
    key = jnp.concatenate(
      [to_heads('key', latent, self.unrotated_dims), sharding.constrain(shared_key, QUERY_AXES)], -1
    )
    mixed = core(query, key, to_heads('value', latent, self.value_dims), ctx, **choice)
    if ctx.logit_limit is not None:
      # QK_CLIP divides a head's logits by `excess`, the ratio of its largest logit to the limit, by
      # dividing its query and key weights each by sqrt(excess). All heads share the key's RoPE
      # channels, so on those channels the query alone is divided, by all of `excess`.
      excess = logit_excess(self, core, query, key, ctx)[:, None]
      half = excess**0.5 * jnp.ones(self.unrotated_dims)
      full = excess * jnp.ones(self.rotated_dims)
      self.shrink_child('query', jnp.concatenate([half, full], 1))
      self.shrink_child('key', half)
    return project_out(mixed)

  @nn.nowrap
  def _can_absorb(self, core: Any) -> bool:
    """Whether the projections up to the heads are plain matrices, and the core is built in."""
    linear = build_unbound(self.head_linear_tpl)
    is_plain = type(linear) is Linear and not linear.use_bias and not self._options().matmul_dtype
    return is_plain and type(core) in (DotProductAttention, SparseAttention)

  @nn.nowrap
  def _absorbed(
    self, attend: Callable[..., jax.Array], scale: float | None, query: jax.Array, latent: jax.Array
  ) -> jax.Array:
    """Attends over cached latents, with the key projection moved onto the query [B, 1, N, H].

    The value projection moves onto the result, [B, 1, N, V]. No head's keys or values are made.
    """

    def times(subscripts: str, heads: jax.Array, name: str, dims: int) -> Any:
      linear = self.child(name, self.head_linear_tpl)
      matrices = linear.matrices(latent, (self.num_heads, dims), ('heads', None), (None,))
      return sum(sharding.einsum(subscripts, heads, matrix, out=QUERY_AXES) for matrix in matrices)

    unrotated, rotated = jnp.split(query, [self.unrotated_dims], -1)
    unrotated = times('btnh,rnh->btnr', unrotated, 'key', self.unrotated_dims)
    wide = jnp.concatenate([unrotated, rotated], -1)
    if scale is None:  # Keep the logits' scale at 1 / sqrt(the query's original width).
      wide = scaled(wide, (wide.shape[-1] / query.shape[-1]) ** 0.5)
    return times('btnr,rnv->btnv', attend(wide)[..., : self.kv_rank], 'value', self.value_dims)
