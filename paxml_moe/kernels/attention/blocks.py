"""Converts between tokens and blocks of tokens, for an indexer that selects whole blocks.

A block is represented at the place of its last token, so all arrays [B, T, S] span the S tokens.
"""

import functools
import operator

import jax
import jax.numpy as jnp
from flax import struct


class BlockKeys(struct.PyTreeNode):
  """An indexer's keys, each of which stands for the `size` tokens that end at its place."""

  key: jax.Array  # [B, S, C]
  is_end: jax.Array  # [B, S]; False where no block ends, and the key means nothing
  size: int = struct.field(pytree_node=False)

  def complete(self, visible: jax.Array) -> jax.Array:
    """The blocks whose last token is `visible`."""
    return visible & self.is_end[:, None]

  def tokens_of(self, blocks: jax.Array) -> jax.Array:
    """The mask of all the tokens in these blocks."""
    return functools.reduce(operator.or_, (_shifted(blocks, -n) for n in range(self.size)))

  def totals(self, values: jax.Array) -> jax.Array:
    """Each block's sum of its tokens' values."""
    return functools.reduce(operator.add, (_shifted(values, n) for n in range(self.size)))


def _shifted(x: jax.Array, distance: int) -> jax.Array:
  """x[..., s - distance] at each place s, or zero if that is out of range."""
  padded = jnp.pad(x, [(0, 0), (0, 0), (max(distance, 0), max(-distance, 0))])
  return padded[..., max(-distance, 0) :][..., : x.shape[-1]]
