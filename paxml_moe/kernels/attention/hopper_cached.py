"""The Mosaic GPU kernel for attention over a KV cache. It reads only a sequence's filled slots.

A thread block serves one key head of one sequence, and streams its slots through shared memory.
The query heads that share that key head are the rows of its matmuls. A wgmma always has 64 rows, so
the rest are their neighbours in memory, whose results are discarded.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import hopper
from paxml_moe.kernels.attention.selection import MASKED
from paxml_moe.kernels.hopper import Ref

_ROWS, _STAGES = 64, 2
_TILE = 8  # A copy into a wgmma's operand starts at a row that is a multiple of this.
_LOG2_E = math.log2(math.e)
_MATRIX = plgpu.Layout.WGMMA


class _Scratch(NamedTuple):
  """A thread block's shared memory. Keys and values have a buffer for each pipeline stage."""

  query: Ref
  key: Ref
  value: Ref
  result: Ref
  arrived: Ref  # A barrier for the copy of the query.
  loaded: Ref  # For each pipeline stage, a barrier for the copies of its keys and values.


@jax.jit(static_argnames='value_channels')  # Identical layers share one lowering.
def attend(
  query: Array, cache: Array, filled: Array, sinks: Array | None, value_channels: tuple[int, int]
) -> Array:
  """As `cached.in_blocks`, in bfloat16. 64 must divide S, H and both value channels."""
  batch, key_heads, group, width = query.shape
  value_width = value_channels[1] - value_channels[0]
  # A thread block's registers hold at most 256 output channels, so wider values are split by
  # channel over several thread blocks.
  columns = next(count for count in (256, 192, 128, 64) if value_width % count == 0)
  rows = max(count for count in (*range(1, _ROWS - _TILE + 1), _ROWS) if group % count == 0)
  block = 64 if width + columns <= 512 else 32
  shape, splits, tiles = (_ROWS, block), value_width // columns, group // rows

  def body(query: Ref, cache: Ref, filled: Ref, sinks: Ref, out: Ref, smem: _Scratch) -> None:
    sequence, tile, split = map(lax.axis_index, ('sequence', 'tile', 'split'))
    key_head, count = lax.div(tile, tiles), filled[sequence]
    steps = lax.div(count + (block - 1), block)

    def load(step: Array) -> None:
      stage, source = lax.rem(step, _STAGES), (sequence, pl.ds(step * block, block), key_head)
      channels = pl.ds(0, width), pl.ds(value_channels[0] + split * columns, columns)
      for buffer, own in zip((smem.key, smem.value), channels, strict=True):
        plgpu.copy_gmem_to_smem(cache.at[*source, own], buffer.at[stage], smem.loaded.at[stage])

    first_row = (sequence * key_heads * tiles + tile) * rows
    aligned = pl.ds(lax.div(first_row, _TILE) * _TILE, _ROWS)
    plgpu.copy_gmem_to_smem(query.at[aligned], smem.query, smem.arrived)
    pl.loop(0, jnp.minimum(steps, _STAGES))(load)
    sink = hopper.load_per_row(sinks.at[aligned]) * _LOG2_E
    plgpu.barrier_wait(smem.arrived)

    def add_block(step: Array, sums: Any) -> Any:
      (peak, total, mixed), stage = sums, lax.rem(step, _STAGES)
      plgpu.barrier_wait(smem.loaded.at[stage])

      def product(logits: Ref) -> Array:
        plgpu.wgmma(logits, smem.query, smem.key.at[stage].transpose((1, 0)))
        return logits[...]

      slots = step * block + plgpu.broadcasted_iota(jnp.int32, shape, 1, layout=_MATRIX)
      logits = pl.run_scoped(product, plgpu.ACC(shape, jnp.float32)) * _LOG2_E
      logits = jnp.where(slots < count, logits, -jnp.inf)
      new_peak = jnp.maximum(peak, logits.max(1))
      shares, kept = jnp.exp2(logits - _by_row(new_peak, block)), jnp.exp2(peak - new_peak)

      def add_values(mixed: Ref) -> None:
        plgpu.wgmma(mixed, shares.astype(jnp.bfloat16), smem.value.at[stage])
        plgpu.wgmma_wait(0)

      mixed = pl.run_state(add_values)(plgpu.ACC.init(mixed * _by_row(kept, columns)))
      plgpu.commit_smem()  # Every warp has finished with the stage before it is loaded again.
      pl.when(step + _STAGES < steps)(lambda: load(step + _STAGES))
      return new_peak, kept * total + shares.sum(1), mixed

    # The online softmax starts from the attention sink's logit. A `MASKED` sink has no weight once
    # a key has been seen.
    ones = plgpu.layout_cast(jnp.ones(_ROWS, jnp.float32), _MATRIX.reduce(1))
    zeros = plgpu.layout_cast(jnp.zeros((_ROWS, columns), jnp.float32), _MATRIX)
    _, total, mixed = lax.fori_loop(0, steps, add_block, (sink, ones, zeros))
    plgpu.store(smem.result, (mixed / _by_row(total, columns)).astype(out.dtype), optimized=False)
    plgpu.commit_smem()
    destination = out.at[pl.ds(first_row, rows), pl.ds(split * columns, columns)]
    plgpu.copy_smem_to_gmem(smem.result.at[pl.ds(lax.rem(first_row, _TILE), rows)], destination)
    plgpu.wait_smem_to_gmem(0)

  swizzle = 2 * block  # In bytes: the wgmma with the values contracts over `block` bfloat16s.
  scratch = _Scratch(
    query=hopper.operand_buffer(_ROWS, width, swizzle=swizzle),
    key=hopper.operand_buffer(_STAGES, block, width, swizzle=swizzle),
    value=hopper.operand_buffer(_STAGES, block, columns, swizzle=swizzle),
    result=plgpu.SMEM((_ROWS, columns), query.dtype),
    arrived=plgpu.Barrier(),
    loaded=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
  )
  launch = hopper.kernel(
    body,
    name='cached_attention',
    out_type=jax.ShapeDtypeStruct((batch * key_heads * group, value_width), query.dtype),
    scratch_types=[scratch],
    grid=(batch, key_heads * tiles, splits),
    grid_names=('sequence', 'tile', 'split'),
    compiler_params=plgpu.CompilerParams(approx_math=True),
  )
  sinks = jnp.broadcast_to(MASKED if sinks is None else sinks, query.shape[:3]).ravel()
  padding = 0, _ROWS + -len(sinks) % _TILE
  padded, sinks = jnp.pad(query.reshape(-1, width), [padding, (0, 0)]), jnp.pad(sinks, padding)
  return launch(padded, cache, filled, sinks).reshape(*query.shape[:3], value_width)


def _by_row(vector: Array, columns: int) -> Array:
  return lax.broadcast_in_dim(vector, (_ROWS, columns), [0])
