"""Fills and extends a decoding cache [B, S, ...], in which position p has the slot p % S.

A cache with a slot for every position never wraps around. A sliding window's is a ring buffer.
"""

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.sharding import Axes

_ROWS = ('batch',)


def positions_held(newest: jax.Array, size: int) -> jax.Array:
  """The position [B, size] in each slot once `newest` [B] is written. Negative if it is empty."""
  return newest[:, None] - (newest[:, None] - jnp.arange(size)) % size


def filled(x: jax.Array, first: jax.Array, newest: jax.Array, size: int, axes: Axes) -> jax.Array:
  """A new cache from x [B, T, ...], which has the positions 0 to `newest` [B] from `first` [B]."""

  def of_sequence(x: jax.Array, first: jax.Array, positions: jax.Array) -> jax.Array:
    indices = jnp.where(positions >= 0, first + positions, len(x))
    return x.at[indices].get(mode='fill', fill_value=0)

  fill = sharding.per_shard(jax.vmap(of_sequence), (axes, _ROWS, _ROWS), _spec(x, axes))
  return fill(x, first, positions_held(newest, size))


def written(cache: jax.Array, x: jax.Array, slots: jax.Array, axes: Axes) -> jax.Array:
  """The cache with x [B, 1, ...] written in place at `slots` [B]. A slot beyond S is ignored."""

  def of_sequence(cache: jax.Array, x: jax.Array, slot: jax.Array) -> jax.Array:
    return cache.at[slot].set(x[0], mode='drop', wrap_negative_indices=False)

  write = sharding.per_shard(jax.vmap(of_sequence), (axes, axes, _ROWS), _spec(x, axes))
  return write(cache, x, slots)


def _spec(x: jax.Array, axes: Axes) -> jax.P:
  return sharding.axes.spec(axes, x.shape)
