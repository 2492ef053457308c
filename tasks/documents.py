"""Sums over the documents of packed rows."""

import functools

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES


def total_within(values: jax.Array, groups: jax.Array) -> jax.Array:
  """At each place of [B, T], the sum of the values in its row that have its group, from 0 to T."""
  count = values.shape[1] + 1

  def local(values: jax.Array, groups: jax.Array) -> jax.Array:
    sums = jax.vmap(functools.partial(jax.ops.segment_sum, num_segments=count))(values, groups)
    return jnp.take_along_axis(jax.lax.psum(sums, sharding.mesh_axes('length')), groups, 1)

  return sharding.per_shard(local, (TOKEN_AXES, TOKEN_AXES), TOKEN_AXES)(values, groups)


def share_of_one(weights: jax.Array, groups: jax.Array) -> jax.Array:
  """[B, T]: 1 over the total weight of each place's group, so that each group counts once."""
  total = total_within(weights, groups)
  return 1 / jnp.where(total > 0, total, 1)
