"""Looks along packed rows, never past the end of a document."""

import dataclasses

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES, Context


def ahead(x: jax.Array, ctx: Context, distance: int) -> jax.Array:
  """At each place of x [B, T], the value `distance` places on. 0 where the document has none."""

  def shifted(x: jax.Array) -> jax.Array:
    whole = sharding.constrain(x, ('batch',))  # The value may lie in the next piece of a row.
    return sharding.constrain(jnp.pad(whole, [(0, 0), (0, distance)])[:, distance:], TOKEN_AXES)

  is_within = ctx.token_mask & (shifted(ctx.segment_ids) == ctx.segment_ids)
  return jnp.where(is_within, shifted(x), 0)


def context_ahead(ctx: Context, distance: int) -> Context:
  """The context shifted `distance` tokens ahead. Places past a document's end become padding."""
  segment_ids = ahead(ctx.segment_ids, ctx, distance)
  return dataclasses.replace(
    ctx,
    token_ids=ahead(ctx.token_ids, ctx, distance),
    segment_ids=segment_ids,
    positions=jnp.where(segment_ids > 0, ctx.positions, 0),
  )
