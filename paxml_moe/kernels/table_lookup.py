"""A lookup in a table that is too large to gather: the ids travel to the devices with the rows."""

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels.segment_sum import gather_rows
from paxml_moe.sharding import Stored
from paxml_moe.sharding.axes import split_by


def look_up(table: Stored, ids: jax.Array) -> jax.Array:
  """The rows [B, T, N, H] at ids [B, T, N] of a table [R, H] with the axes ('table_rows', None).

  The devices that share the table all-gather their ids. Each looks up the rows that it holds, with
  zeros for the others, and a reduce-scatter returns every row to the device of its token.
  """
  holders, of_tokens = table.split[0], sum(split_by(TOKEN_AXES), ())
  exchanged = tuple(name for name in holders if name in of_tokens)
  with_same_tokens = tuple(name for name in holders if name not in of_tokens)

  def local(table: Stored, ids: jax.Array) -> jax.Array:
    rows = table.shape[0]
    wanted = jax.lax.all_gather(ids, exchanged, tiled=True) if exchanged else ids
    wanted -= jax.lax.axis_index(holders) * rows if holders else 0
    found = gather_rows(table.value, jnp.where(wanted >= 0, wanted, rows).clip(max=rows).ravel())
    # A TPU would pad each narrow row to full tiles, so a token's rows are exchanged as one vector.
    found = found.reshape(*wanted.shape[:2], -1)
    if exchanged:
      found = jax.lax.psum_scatter(found, exchanged, tiled=True)
    return jax.lax.psum(found, with_same_tokens).reshape(*ids.shape, -1)

  return sharding.per_shard(local, (None, TOKEN_AXES), TOKEN_AXES)(table, ids)
