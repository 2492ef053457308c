"""Arithmetic on 64 × 64 tiles inside a kernel of one warpgroup. A chunk has 64 tokens.

A matmul's right operand must be in shared memory, so results are often *staged* there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import hopper
from paxml_moe.kernels.hopper import Ref
from paxml_moe.kernels.recurrence.tokens import Tokens

TILE = 64
LEVELS = 6  # How often a chunk can be halved.
TILE_FLOPS = 2 * TILE**3
_MATRIX = plgpu.Layout.WGMMA
Terms = Sequence[tuple[Any, Ref]]  # The left and right operands of matmuls that are added up.


def kernel(body: Callable[..., None], grid: dict[str, int], **options: Any) -> Callable[..., Any]:
  """`hopper.kernel`, over a grid with these axes."""
  params = plgpu.CompilerParams(approx_math=True)
  sizes = tuple(grid.values())
  return hopper.kernel(body, grid=sizes, grid_names=tuple(grid), compiler_params=params, **options)


def for_kernels(tokens: Tokens) -> Tokens:
  """Vectors become [B, H, T], and a decay for each channel bfloat16."""
  log_decay = tokens.log_decay
  log_decay = log_decay.astype(jnp.bfloat16) if log_decay.shape[3] > 1 else log_decay[..., 0].mT
  return tokens._replace(beta=tokens.beta.mT, log_decay=log_decay)


def span(index: Array | int) -> Any:
  return pl.ds(index * TILE, TILE)


def buffers(count: int) -> Any:
  return hopper.operand_buffer(count, TILE, TILE)


def transposed(tile: Ref) -> Ref:
  return tile.transpose((1, 0))


def sums(*all_terms: Terms) -> list[Array]:
  """A float32 sum of matmuls for each argument, all issued before the first is awaited."""
  all_terms = tuple(
    [(a if a.dtype == jnp.bfloat16 else a.astype(jnp.bfloat16), b) for a, b in terms]
    for terms in all_terms
  )

  def run(*accumulators: Ref) -> list[Array]:
    for accumulator, terms in zip(accumulators, all_terms, strict=True):
      for left, right in terms:
        plgpu.wgmma(accumulator, left, right)
    return [accumulator[...] for accumulator in accumulators]

  widths = [terms[0][1].shape[1] for terms in all_terms]
  return pl.run_scoped(run, *(plgpu.ACC((TILE, width), jnp.float32) for width in widths))


def matmul(left: Any, right: Ref) -> Array:
  return sums([(left, right)])[0]


def read(tile: Ref) -> Array:
  return plgpu.load(tile, layout=_MATRIX).astype(jnp.float32)


def stage(value: Array, tile: Ref) -> Ref:
  tile[...] = value.astype(jnp.bfloat16)
  plgpu.commit_smem()
  return tile


def store(value: Array, tile: Ref, destination: Ref) -> None:
  """Starts a copy to global memory. Call `await_stores` before `tile` is written again."""
  plgpu.copy_smem_to_gmem(stage(value, tile), destination)


def await_stores() -> None:
  plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def indices() -> tuple[Array, Array]:
  """Each entry's row and column."""
  row, column = (
    plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=_MATRIX) for axis in (0, 1)
  )
  return row, column


def ones_where(mask: Array) -> Array:
  return jnp.where(mask, jnp.float32(1), jnp.float32(0))


def by_row(vector: Ref) -> Array:
  """A tile whose every column is this vector in global memory."""
  return lax.broadcast_in_dim(hopper.load_per_row(vector), (TILE, TILE), [0])


def by_column(vector: Ref) -> Array:
  """[64, len(vector)], whose every row is the vector."""
  values = plgpu.load(vector, layout=_MATRIX.reduce(0), optimized=False)
  return lax.broadcast_in_dim(values, (TILE, *vector.shape), [1])


def decay_over(spans: Array, log_decay: Ref) -> Array:
  """For each row of the mask `spans`, the decay of each channel over the tokens that it marks.

  The log decays [tokens, channels] have one sign, so their sums are as accurate as bfloat16.
  """
  return jnp.exp(matmul(ones_where(spans), log_decay))


def decay_between_tokens(log_decay: Ref, scratch: Ref) -> Array:
  """The decay from token s to token t at [t, s], if all the channels of `log_decay` are alike."""
  row, column = indices()
  after_column = stage(jnp.where(column < row, read(log_decay), 0), scratch)
  return jnp.where(column <= row, decay_over(column <= row, after_column), 0)
