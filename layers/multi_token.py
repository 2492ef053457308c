"""Multi-token prediction: further blocks, each of which predicts one token further ahead."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.base_layer.variables import Mark
from paxml_moe.context import TOKEN_AXES
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.pipeline import placement
from paxml_moe.sharding.mesh import Pipeline


class PredictionLayer(Layer):
  """One multi-token-prediction layer, as in DeepSeek V3. It runs only in training.

  At depth k, position i combines the hidden state from depth k - 1 with the embedding of token
  i + k. Both are [B, T, D], as is the result, from which the model's head predicts token i + k + 1.
  Its routers never replay recorded routes.
  """

  stack_tpl: Template
  embedding_norm_tpl: Template = template(RmsNorm)
  hidden_norm_tpl: Template = template(RmsNorm)
  linear_tpl: Template = template(Linear)
  final_norm_tpl: Template | None = template(RmsNorm)
  expand_tpl: Template | None = None
  reduce_tpl: Template | None = None

  @nn.compact
  def __call__(self, hidden: jax.Array, embedded: jax.Array, ctx: Context) -> jax.Array:
    self.record('_mtp', Mark.IS_MTP)
    embedded = self.apply_child('embedding_norm', self.embedding_norm_tpl, embedded, ctx)
    hidden = self.apply_child('hidden_norm', self.hidden_norm_tpl, hidden, ctx)
    both = jnp.concatenate([embedded, hidden], axis=-1)
    x = self.child('projection', self.linear_tpl)(both, hidden.shape[-1:], ('embed',), (None,))
    x = self.apply_child('expand', self.expand_tpl, x, ctx)
    with placement.current.set_to(Pipeline()):  # Pipelining one block would idle most stages.
      x = self.apply_child('stack', self.stack_tpl, x, ctx)
    x = self.apply_child('reduce', self.reduce_tpl, x, ctx)
    return self.apply_child('final_norm', self.final_norm_tpl, x, ctx)


def ahead(x: jax.Array, ctx: Context, distance: int) -> jax.Array:
  """Returns x[:, t + distance] at each position t of x [B, T], or 0 past the document's end."""

  def shifted(x: jax.Array) -> jax.Array:
    # The shift crosses context-parallel shards, so the sequence axis is all-gathered first.
    x = sharding.constrain(x, ('batch',))
    return sharding.constrain(jnp.pad(x, [(0, 0), (0, distance)])[:, distance:], TOKEN_AXES)

  is_within = ctx.token_mask & (shifted(ctx.segment_ids) == ctx.segment_ids)
  return jnp.where(is_within, shifted(x), 0)


def context_ahead(ctx: Context, distance: int) -> Context:
  """The context shifted `distance` tokens ahead. Positions past a document's end are padding."""
  segment_ids = ahead(ctx.segment_ids, ctx, distance)
  return dataclasses.replace(
    ctx,
    token_ids=ahead(ctx.token_ids, ctx, distance),
    segment_ids=segment_ids,
    positions=jnp.where(segment_ids > 0, ctx.positions, 0),
  )
