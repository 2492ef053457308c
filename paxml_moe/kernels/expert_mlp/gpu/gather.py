"""Gathers tokens into rows that are sorted by expert, with one TMA copy for each row."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import hopper
from paxml_moe.kernels.expert_mlp.routing import SortPlan
from paxml_moe.kernels.hopper import Ref

# A TMA copy spans at most 256 elements along each axis, so a row is reshaped to [D / 64, 64].
_CHUNK = 64
_BLOCK_ROWS = 8
_WIDEST_IN_FULL_BLOCKS = 8192  # Eight rows wider than this might not fit in shared memory.


def source_of_row(plan: SortPlan) -> Array:
  """The index [R] of the token that each row takes, or N in a tile that has no tokens.

  A padding row repeats its tile's first token, so that a NaN in another expert's token cannot reach
  it. The caller must give padding rows a weight of zero.
  """
  tokens = plan.token_of_row.reshape(-1, plan.tile)
  return jnp.where(plan.has_token.reshape(tokens.shape), tokens, tokens[:, :1]).reshape(-1)


@jax.jit
def gather_rows(x: Array, plan: SortPlan) -> Array:
  """Tokens [N, D] to rows [R, D]. Tiles that have no tokens are left unwritten."""
  sources = source_of_row(plan)
  chunks = x.reshape(len(x), -1, _CHUNK)
  count = _BLOCK_ROWS if x.shape[1] <= _WIDEST_IN_FULL_BLOCKS else _BLOCK_ROWS // 2

  def body(x: Ref, sources: Ref, out: Ref, rows: Ref, arrived: Ref) -> None:
    first = lax.axis_index('block') * count
    own = [sources[first + row] for row in range(count)]

    @pl.when(own[0] < x.shape[0])  # Skips the tiles that have no tokens.
    def _() -> None:
      for row, source in enumerate(own):
        plgpu.copy_gmem_to_smem(x.at[source], rows.at[row], arrived)
      plgpu.barrier_wait(arrived)
      plgpu.copy_smem_to_gmem(rows, out.at[pl.ds(first, count)])
      plgpu.wait_smem_to_gmem(0, wait_read_only=True)

  return hopper.kernel(
    body,
    name='gather_rows',
    out_type=jax.ShapeDtypeStruct((len(sources), *chunks.shape[1:]), x.dtype),
    scratch_types=[
      plgpu.SMEM((count, *chunks.shape[1:]), x.dtype),
      plgpu.Barrier(num_arrivals=count),
    ],
    grid=(len(sources) // count,),
    grid_names=('block',),
  )(chunks, sources).reshape(len(sources), -1)
