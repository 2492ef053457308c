"""Where each (token, choice) slot goes in a buffer that is sorted by group."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Plan(NamedTuple):
  """The layout of a sorted buffer of R rows, for N tokens with K slots each and G groups.

  Each group is padded to whole tiles, so a tile has one group. The live tiles come first, and
  their padding rows hold zeros. The rows of dead tiles are never written, and may hold anything.
  """

  row_of_slot: Array  # [N, K]; R for a slot that has no group.
  slot_of_row: Array  # [R]; N * K for a row that has no token.
  group_rows: Array  # [G], padding included.
  tile_group: Array  # [tiles]
  tile_fill: Array  # [tiles]; how many of the tile's leading rows have a token.
  live_tiles: Array  # []

  @property
  def tile(self) -> int:
    return len(self.slot_of_row) // len(self.tile_group)

  @property
  def token_of_row(self) -> Array:
    """[R]; N for a row that has no token."""
    return self.slot_of_row // self.row_of_slot.shape[1]

  def per_row(self, per_slot: Array) -> Array:
    """Sorts one number per slot, [N, K], into [R]. Rows with no token get zero."""
    return per_slot.reshape(-1).at[self.slot_of_row].get(mode='fill', fill_value=0)


def count_groups(ids: Array, groups: int) -> Array:
  """How often each of 0 .. groups - 1 occurs in `ids`."""
  return jnp.sum(ids.reshape(-1) == jnp.arange(groups)[:, None], axis=1, dtype=jnp.int32)


@jax.jit(static_argnames=('groups', 'capacity', 'tile', 'min_tiles'))
def sort_slots(ids: Array, *, groups: int, capacity: int, tile: int, min_tiles: int) -> Plan:
  """Plans a buffer for `ids` [N, K], of which at most `capacity` are in 0 .. groups - 1.

  Any other id has no group. Every group gets at least `min_tiles` tiles, which is 0 or 1.
  """
  slots = ids.size
  tiles = capacity // tile + (groups if min_tiles else min(groups, capacity))
  rows = tiles * tile
  sizes = count_groups(ids, groups)
  group_tiles = jnp.maximum((sizes + tile - 1) // tile, min_tiles)
  group_rows = group_tiles * tile

  # Sorting the padding along with the slots leaves every slot at its final row.
  padding = jnp.where(
    jnp.arange(tile) < (group_rows - sizes)[:, None], jnp.arange(groups)[:, None], groups
  )
  has_group = (ids >= 0) & (ids < groups)
  keys = jnp.concatenate([jnp.where(has_group, ids, groups).reshape(-1), padding.reshape(-1)])
  positions = jnp.arange(len(keys))
  keys, order = jax.lax.sort((keys, positions), num_keys=1, is_stable=True)
  _, rank = jax.lax.sort((order, positions), num_keys=1, is_stable=False)

  keys, order = keys[:rows], order[:rows]
  has_token = (keys < groups) & (order < slots)
  tile_group = jnp.sum(jnp.arange(tiles)[:, None] >= jnp.cumsum(group_tiles)[:-1], axis=1)
  return Plan(
    row_of_slot=jnp.where(has_group, rank[:slots].reshape(ids.shape), rows),
    slot_of_row=jnp.where(has_token, order, slots),
    group_rows=group_rows,
    tile_group=tile_group,
    tile_fill=has_token.reshape(tiles, tile).sum(axis=1),
    live_tiles=group_tiles.sum(),
  )
