"""Plans the sort of tokens by group, which is an expert or a device."""

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array


class SortPlan(struct.PyTreeNode):
  """The layout of a buffer of R rows, sorted by group, for N tokens and G groups.

  A slot is one of a token's K choices. Slot k of token n has the number k * N + n, because a TPU
  stores a narrow [N, K] array by columns.

  Each group is padded to a multiple of the tile size, so a tile belongs to one group. The live
  tiles, which are those in use, come first, and their padding rows hold zeros. The remaining tiles
  are dead: they are never written, and may hold anything.
  """

  row_of_slot: Array  # [K, N]; R for a slot that has no group.
  slot_of_row: Array  # [R], all distinct; K * N or more for a row that has no token.
  group_sizes: Array  # [G], the rows that have a token.
  group_rows: Array  # [G], padding included.
  tile_group: Array  # [tiles]
  tile_fill: Array  # [tiles]; how many of the tile's leading rows have a token.
  live_tiles: Array  # []
  fill: float = struct.field(pytree_node=False, default=1.0)  # As `Kernels.fill`.

  @property
  def tile(self) -> int:
    return len(self.slot_of_row) // len(self.tile_group)

  @property
  def has_token(self) -> Array:
    """[R] bool."""
    return self.slot_of_row < self.row_of_slot.size

  @property
  def token_of_row(self) -> Array:
    """[R]; N for a row that has no token."""
    tokens = self.row_of_slot.shape[1]
    return jnp.where(self.has_token, self.slot_of_row % tokens, tokens)

  def per_row(self, per_slot: Array) -> Array:
    """Sorts one number per slot, [N, K], into [R]. Rows with no token get zero."""
    return take(per_slot.T.reshape(-1), self.slot_of_row, unique_indices=True)


def take(rows: Array, indices: Array, unique_indices: bool = False) -> Array:
  """rows[indices], with zeros for an index past the end."""
  return rows.at[indices].get(
    mode='fill', fill_value=0, unique_indices=unique_indices, wrap_negative_indices=False
  )


@jax.jit(static_argnames=('groups', 'capacity', 'tile', 'min_tiles', 'chunk'))
def sort_slots(
  ids: Array, *, groups: int, capacity: int, tile: int, min_tiles: int, chunk: int
) -> SortPlan:
  """Plans a buffer for `ids` [N, K], of which at most `capacity` are in 0 .. groups - 1.

  Any other id has no group. Every group gets at least `min_tiles` tiles, which is 0 or 1.
  Slots are sorted `chunk` at a time at most, which does not change the plan.
  """
  tiles = capacity // tile + (groups if min_tiles else min(groups, capacity))
  rows = jnp.arange(tiles * tile)
  # The int32 sort key packs a group id with a position in the chunk, which limits the chunk's size.
  chunk = min(chunk, ids.size, 2**31 // (groups + 1))
  sorted_slots, counts = _sort_chunks(ids.T.reshape(-1), groups, chunk)

  sizes = counts.sum(axis=1)
  group_tiles = jnp.maximum((sizes + tile - 1) // tile, min_tiles)
  first_tile = jnp.cumsum(group_tiles) - group_tiles
  tile_group = jnp.sum(jnp.arange(tiles)[:, None] >= first_tile[1:], axis=1)

  # Each chunk of ids was sorted separately, so it has one contiguous run for each expert or device.
  # The buffer holds that expert's or device's runs one after another, in chunk order.
  run_rows = first_tile[:, None] * tile + jnp.cumsum(counts, axis=1) - counts
  run_starts = jnp.cumsum(counts, axis=0) - counts + chunk * jnp.arange(counts.shape[1])
  first, length, start = jnp.stack([run_rows, counts, run_starts])[:, tile_group, :, None]
  offset = rows.reshape(tiles, 1, tile) - first  # [tiles, chunks, tile]
  in_run = (offset >= 0) & (offset < length)
  has_token = in_run.any(axis=1)
  slot_of_row = take(sorted_slots, jnp.sum(start + offset, axis=1, where=in_run).reshape(-1))
  slot_of_row = jnp.where(has_token.reshape(-1), slot_of_row, ids.size + rows)

  # Invert the permutation by a scatter-add, which a TPU runs on its SparseCores, unlike a scatter.
  row_of_slot = jnp.full(ids.size, len(rows)).at[slot_of_row]
  return SortPlan(
    row_of_slot.add(rows - len(rows), mode='drop', unique_indices=True).reshape(ids.T.shape),
    slot_of_row,
    group_sizes=sizes,
    group_rows=group_tiles * tile,
    tile_group=tile_group,
    tile_fill=has_token.sum(axis=1),
    live_tiles=group_tiles.sum(),
  )


def _sort_chunks(ids: Array, groups: int, size: int) -> tuple[Array, Array]:
  """The slots, sorted by id within each chunk, and the size of each group there: [G, chunks]."""
  ids = jnp.where((ids >= 0) & (ids < groups), ids, groups)
  ids = jnp.pad(ids, (0, -len(ids) % size), constant_values=groups).reshape(-1, size)
  order = jnp.sort(ids * size + jnp.arange(size), stable=False) % size
  slots = order + size * jnp.arange(len(ids))[:, None]
  return slots.reshape(-1), jnp.sum(ids == jnp.arange(groups)[:, None, None], axis=2)
