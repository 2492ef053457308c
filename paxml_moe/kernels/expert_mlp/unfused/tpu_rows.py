"""Pallas TPU kernels that move rows between token order and a sorted buffer, by one DMA a row."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from paxml_moe.kernels import backend
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.routing import SortPlan, take

Ref = Any

# About how many (token, expert) pairs one grid step of `combine` handles.
_COMBINE_SLOTS = 256
_VMEM_MARGIN = 4 << 20


def pallas_call(
  kernel: Any, *, name: str, out_shape: Any, vmem_bytes: int, cost: Any, **grid: Any
) -> Callable[..., Any]:
  """A TPU kernel whose first input is a table of scalars, and whose first grid axis is parallel.

  `cost` is its FLOPs and the bytes that it accesses. `grid` is as for `PrefetchScalarGridSpec`.
  """
  semantics: Any = ('parallel', *['arbitrary'] * (len(grid['grid']) - 1))
  return pl.pallas_call(
    kernel,
    out_shape=out_shape,
    grid_spec=pltpu.PrefetchScalarGridSpec(num_scalar_prefetch=1, **grid),
    compiler_params=pltpu.CompilerParams(semantics, vmem_limit_bytes=vmem_bytes + _VMEM_MARGIN),
    cost_estimate=pl.CostEstimate(round(cost[0]), transcendentals=0, bytes_accessed=round(cost[1])),
    interpret=backend.current().interpret,
    name=name,
  )


@jax.jit(static_argnames='dtype')
def gather(tokens: Array, scales: Array | None, plan: SortPlan, dtype: Any) -> Array:
  """Sorts `tokens` [N, S, 128], times `scales` [N] if given, into [R, S, 128]."""
  tile, row_shape = plan.tile, tokens.shape[1:]
  block = (tile, *row_shape)
  tables = [plan.token_of_row]
  scratch: list[Any] = [pltpu.SemaphoreType.DMA(())]
  if scales is not None:
    tables.append(take(scales, plan.token_of_row))
    scratch.append(pltpu.VMEM(block, tokens.dtype))
  shape = (len(plan.slot_of_row), *row_shape)
  return pallas_call(
    _gather_kernel,
    name='gather_rows',
    grid=(plan.live_tiles,),
    in_specs=[[_table_spec(tile)] * len(tables), pl.BlockSpec(memory_space=pl.ANY)],
    out_specs=pl.BlockSpec(block, lambda step, _: (step, 0, 0)),
    out_shape=jax.ShapeDtypeStruct(shape, dtype),
    scratch_shapes=scratch,
    vmem_bytes=3 * _vmem_bytes(block, dtype),
    cost=(0, math.prod(shape) * (tokens.itemsize + jnp.dtype(dtype).itemsize)),
  )(plan.tile_fill, [table.reshape(-1, 1, tile) for table in tables], tokens)


def _gather_kernel(
  fill: Ref, tables: list[Ref], tokens: Ref, out: Ref, semaphore: Ref, quantized: Ref = None
) -> None:
  count = fill[pl.program_id(0)]
  landing = out if quantized is None else quantized
  _fetch_rows(tokens, lambda row: tables[0][0, row], landing, count, semaphore)

  if quantized is not None:

    @pl.loop(0, count)
    def _dequantize(row: Array) -> None:
      out[row] = (quantized[row].astype(jnp.float32) * tables[1][0, row]).astype(out.dtype)

  @pl.loop(count, out.shape[0])
  def _pad(row: Array) -> None:
    out[row] = jnp.zeros(out.shape[1:], out.dtype)


@jax.jit
def combine(rows: Array, plan: SortPlan) -> Array:
  """Sums each token's rows: [R, S, 128] to [N, S, 128]."""
  num_rows, *row_shape = rows.shape
  top_k, num_tokens = plan.row_of_slot.shape
  tokens = min(1 << max(_COMBINE_SLOTS // top_k, 1).bit_length() - 1, num_tokens)
  steps, slots = pl.cdiv(num_tokens, tokens), tokens * top_k

  # Under expert parallelism most (token, expert) pairs belong to other devices. `table` lists each
  # grid step's local pairs first, as row * tokens + token, so the kernel can stop after them.
  missing = ((0, 0), (0, steps * tokens - num_tokens))
  row_of_slot = jnp.pad(plan.row_of_slot, missing, constant_values=num_rows)
  row_of_slot = row_of_slot.reshape(top_k, steps, tokens).swapaxes(0, 1).reshape(steps, slots)
  table = jnp.sort(row_of_slot * tokens + jnp.arange(slots) % tokens, stable=False)
  counts = jnp.sum(row_of_slot < num_rows, axis=1)

  block, fetched = (tokens, *row_shape), (slots, *row_shape)
  buffers = pltpu.VMEM(fetched, rows.dtype), pltpu.VMEM(block, jnp.float32)
  return pallas_call(
    _combine_kernel,
    name='combine_rows',
    grid=(steps,),
    in_specs=[_table_spec(slots), pl.BlockSpec(memory_space=pl.ANY)],
    out_specs=pl.BlockSpec(block, lambda step, _: (step, 0, 0)),
    out_shape=jax.ShapeDtypeStruct((num_tokens, *row_shape), rows.dtype),
    scratch_shapes=[pltpu.SemaphoreType.DMA(()), *buffers],
    vmem_bytes=_vmem_bytes(fetched, rows.dtype) + 4 * _vmem_bytes(block, jnp.float32),
    cost=(0, (num_rows + num_tokens) * math.prod(row_shape) * rows.itemsize),
  )(counts, table[:, None], rows)


def _combine_kernel(
  counts: Ref, table: Ref, rows: Ref, out: Ref, semaphore: Ref, fetched: Ref, sums: Ref
) -> None:
  count, tokens = counts[pl.program_id(0)], out.shape[0]
  _fetch_rows(rows, lambda slot: jax.lax.div(table[0, slot], tokens), fetched, count, semaphore)

  # Loop over rows: an operation on a full block would be unrolled, and compile far more slowly.
  @pl.loop(0, tokens)
  def _clear(token: Array) -> None:
    sums[token] = jnp.zeros(sums.shape[1:], sums.dtype)

  @pl.loop(0, count)
  def _add(slot: Array) -> None:
    sums[jax.lax.rem(table[0, slot], tokens)] += fetched[slot].astype(sums.dtype)

  @pl.loop(0, tokens)
  def _store(token: Array) -> None:
    out[token] = sums[token].astype(out.dtype)


def _fetch_rows(
  source: Ref, source_row: Callable[[Array], Array], target: Ref, count: Array, semaphore: Ref
) -> None:
  """Copies source[source_row(i)] to target[i] for each i below `count`, all in flight at once."""

  def copy(row: Array) -> Any:
    return pltpu.make_async_copy(source.at[source_row(row)], target.at[row], semaphore)

  pl.loop(0, count)(lambda row: copy(row).start())
  pl.loop(0, count)(lambda row: copy(row).wait())


def _table_spec(size: int) -> pl.BlockSpec:
  """One step's part of a [steps, 1, size] table. Scalar memory is too small for all of it."""
  return pl.BlockSpec((None, 1, size), lambda step, _: (step, 0, 0), memory_space=pltpu.SMEM)


def _vmem_bytes(block: tuple[int, ...], dtype: Any) -> int:
  rows, sublanes, lanes = block
  return rows * layout.round_up(sublanes * jnp.dtype(dtype).itemsize, 32) * lanes
