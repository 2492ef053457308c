"""The two Mosaic GPU kernels of attention's backward pass. They skip the tiles that a mask hides.

One gives the queries' gradient and one the keys' and values', so there are no atomics, and the
result is the same in every run. A thread block has three warpgroups. Two compute, each with 64
queries (or keys) resident in shared memory, and the third streams the keys (or queries) past them.

`hopper_backward.py` pads the arrays to the sizes that these kernels take.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import hopper
from paxml_moe.kernels.hopper import Ref

_ROWS = 64  # The number of queries, or keys, that one warpgroup holds.
_LOG2_E = math.log2(math.e)
_MATRIX = plgpu.Layout.WGMMA
_PER_COLUMN = _MATRIX.reduce(0)


class Operands(NamedTuple):
  """What both kernels read, as arrays or in shared memory. Lengths are multiples of 128."""

  query: Ref  # [batch, queries, heads, key_dim] bfloat16, already scaled.
  key: Ref  # [batch, keys, kv_heads, key_dim]
  value: Ref  # [batch, keys, kv_heads, value_dim]
  grad: Ref  # [batch, queries, heads, value_dim]: the gradient of attention's output.
  normalizer: Ref  # [batch, heads, queries] float32: the log-sum-exp of the logits, times log2(e).
  delta: Ref  # [batch, heads, queries] float32: the dot product of the output and `grad`.


class _Barriers(NamedTuple):
  resident: Ref  # For each computing warpgroup: its own two operands have arrived.
  loaded: Ref  # For each stage: its copies have arrived.
  consumed: Ref  # For each stage: both computing warpgroups have finished with it.


def query_gradient(inputs: Operands, start: Array, offset: int, sizes: Any) -> Array:
  """[B, T, N, H], where query t sees the keys from `start[b, t]` to `t + offset`.

  `start` [B, T] is non-decreasing in T, and is S for a query that sees no key. `offset` is S - T if
  the queries are the last of the keys, or S if they come after all of them. `sizes` are
  `hopper_backward.BlockSizes`.
  """
  block, stages = sizes.key_block, sizes.key_stages
  batch, length, heads, width = inputs.query.shape
  _, key_length, key_heads, value_width = inputs.value.shape
  tiles, shape = length // (2 * _ROWS), (_ROWS, block)

  def body(refs: Operands, start: Ref, out: Ref, *, smem: Operands, barriers: _Barriers) -> None:
    row, head, wg = map(lax.axis_index, ('batch', 'head', 'wg'))
    top = (tiles - 1 - lax.axis_index('tile')) * 2 * _ROWS  # The tiles with most keys start first.
    first = lax.div(start[row, top], block)
    stop = key_length if offset == key_length else top + (offset + 2 * _ROWS)
    steps = lax.div(stop, block) - first

    def load(step: Array, slot: Array) -> None:
      source = row, pl.ds((first + step) * block, block), lax.div(head, heads // key_heads)
      plgpu.copy_gmem_to_smem(refs.key.at[source], smem.key.at[slot], barriers.loaded.at[slot])
      plgpu.copy_gmem_to_smem(refs.value.at[source], smem.value.at[slot], barriers.loaded.at[slot])

    def compute() -> None:
      base = top + wg * _ROWS
      queries, resident = pl.ds(base, _ROWS), barriers.resident.at[wg]
      query, grad = smem.query.at[wg], smem.grad.at[wg]
      plgpu.copy_gmem_to_smem(refs.query.at[row, queries, head], query, resident)
      plgpu.copy_gmem_to_smem(refs.grad.at[row, queries, head], grad, resident)
      normalizers = hopper.load_per_row(refs.normalizer.at[row, head, queries])
      deltas = hopper.load_per_row(refs.delta.at[row, head, queries])
      starts = hopper.load_per_row(start.at[row, queries])
      latest_start = start[row, base + _ROWS - 1]
      plgpu.barrier_wait(resident)

      def add_step(step: Array, d_query: Ref) -> None:
        slot, left = lax.rem(step, stages), (first + step) * block
        key, value = smem.key.at[slot], smem.value.at[slot]
        plgpu.barrier_wait(barriers.loaded.at[slot])
        logits, d_weights = _products([(query, key), (grad, value)], shape)

        def masked() -> Array:
          keys = left + _iota(shape, 1)
          is_causal = keys <= base + offset + _iota(shape, 0)
          return jnp.where(is_causal & (keys >= _by_row(starts, shape)), logits, -jnp.inf)

        is_on_edge = (left + block > base + offset) | (left < latest_start)
        logits = lax.cond(is_on_edge, masked, lambda: logits)
        weights = jnp.exp2(logits * _LOG2_E - _by_row(normalizers, shape))
        d_logits = weights * (d_weights - _by_row(deltas, shape))
        plgpu.wgmma(d_query, d_logits.astype(jnp.bfloat16), key)
        plgpu.wgmma_wait(0)
        plgpu.barrier_arrive(barriers.consumed.at[slot])

      (d_query,) = _accumulate(add_step, steps, [width])
      _store(d_query, query, out.at[row, queries, head])
      plgpu.wait_smem_to_gmem(0)

    _pipeline(steps, stages, load, compute, barriers.consumed)

  # A wgmma's contracted size must be a multiple of the swizzle width. For dq that is `block`.
  swizzle = min(128, 2 * block)
  smem = Operands(
    query=hopper.operand_buffer(2, _ROWS, width, swizzle=swizzle),
    key=hopper.operand_buffer(stages, block, width, swizzle=swizzle),
    value=hopper.operand_buffer(stages, block, value_width, swizzle=swizzle),
    grad=hopper.operand_buffer(2, _ROWS, value_width, swizzle=swizzle),
    normalizer=None,
    delta=None,
  )
  out = jax.ShapeDtypeStruct(inputs.query.shape, jnp.bfloat16)
  flops = 2 * _causal_pairs(inputs, offset) * (2 * width + value_width)
  launch = _kernel('attention_dq', body, out, (tiles, batch, heads), flops, smem, stages, copies=2)
  return launch(inputs, start)


def key_value_gradients(
  inputs: Operands, end: Array, offset: int, sizes: Any, splits: int
) -> tuple[Array, Array]:
  """[B, S, K * splits, H] and the same with V, where the queries from `s - offset` see key s.

  `end` [B, S] is the first query that is too late to see each key, and is non-decreasing in S. The
  query heads of a key head are split over `splits` thread blocks, whose results the caller adds up.
  """
  block, stages, separate_dk_dv = sizes.query_block, sizes.query_stages, sizes.separate_dk_dv
  heads, width = inputs.query.shape[2:]
  batch, key_length, key_heads, value_width = inputs.value.shape
  group, shape = heads // (key_heads * splits), (_ROWS, block)
  tile = _ROWS if separate_dk_dv else 2 * _ROWS
  # With `separate_dk_dv`, the warpgroup that computes dv reads no values. If keys and values are
  # equally wide, it stages dv in its key buffer, which saves a value buffer in shared memory.
  value_buffers = 1 if separate_dk_dv and width == value_width else 2

  def body(
    refs: Operands, end: Ref, key_out: Ref, value_out: Ref, *, smem: Operands, barriers: _Barriers
  ) -> None:
    row, out_head, wg = map(lax.axis_index, ('batch', 'head', 'wg'))
    top = lax.axis_index('tile') * tile
    first = lax.div(jnp.maximum(top - offset, 0) if offset else top, block)
    steps = (lax.div(end[row, top + tile - 1] + block - 1, block) - first) * group

    def first_query(step: Array) -> Array:
      return (first + lax.div(step, group)) * block

    def load(step: Array, slot: Array) -> None:
      queries, head = pl.ds(first_query(step), block), out_head * group + lax.rem(step, group)
      loaded = barriers.loaded.at[slot]
      for source, target in ((refs.query, smem.query), (refs.grad, smem.grad)):
        plgpu.copy_gmem_to_smem(source.at[row, queries, head], target.at[slot], loaded)
      for source, target in ((refs.normalizer, smem.normalizer), (refs.delta, smem.delta)):
        plgpu.copy_gmem_to_smem(source.at[row, head, queries], target.at[slot], loaded)

    def compute(wg: Array | int, of_keys: bool, of_values: bool) -> None:
      base = top if separate_dk_dv else top + wg * _ROWS
      keys, key_head = pl.ds(base, _ROWS), lax.div(out_head, splits)
      key = smem.key.at[wg]
      value = smem.value.at[wg] if of_keys or value_buffers == 2 else key
      if of_keys:
        copies = [(refs.key.at[row, keys, key_head], key)]
        copies.append((refs.value.at[row, keys, key_head], value))
      else:  # dv needs only the keys, but the barrier waits for two copies, so copy two halves.
        copies = [
          (refs.key.at[row, pl.ds(base + at, _ROWS // 2), key_head], key.at[pl.ds(at, _ROWS // 2)])
          for at in (0, _ROWS // 2)
        ]
      for source, target in copies:
        plgpu.copy_gmem_to_smem(source, target, barriers.resident.at[wg])
      ends, earliest_end = hopper.load_per_row(end.at[row, keys]), end[row, base]
      plgpu.barrier_wait(barriers.resident.at[wg])

      def add_step(step: Array, *sums: Ref) -> None:
        slot, left = lax.rem(step, stages), first_query(step)
        query, grad = smem.query.at[slot], smem.grad.at[slot]
        plgpu.barrier_wait(barriers.loaded.at[slot])
        logits, *d_weights = _products([(key, query), *[(value, grad)] * of_keys], shape)

        def masked() -> Array:
          queries = left + _iota(shape, 1)
          is_causal = base - offset + _iota(shape, 0) <= queries
          return jnp.where(is_causal & (queries < _by_row(ends, shape)), logits, -jnp.inf)

        is_on_edge = (left < base + (_ROWS - offset)) | (left + block > earliest_end)
        logits = lax.cond(is_on_edge, masked, lambda: logits)
        weights = jnp.exp2(logits * _LOG2_E - _load_by_column(smem.normalizer.at[slot], shape))
        if of_keys:
          d_logits = weights * (d_weights[0] - _load_by_column(smem.delta.at[slot], shape))
          d_logits = d_logits.astype(jnp.bfloat16)
        if of_values:
          plgpu.wgmma(sums[-1], weights.astype(jnp.bfloat16), grad)
        if of_keys:
          plgpu.wgmma(sums[0], d_logits, query)
        plgpu.wgmma_wait(0)
        plgpu.commit_smem()  # Finishes reading `normalizer` and `delta` before TMA refills them.
        plgpu.barrier_arrive(barriers.consumed.at[slot])

      sums = _accumulate(add_step, steps, [width] * of_keys + [value_width] * of_values)
      if of_keys:
        _store(sums[0], key, key_out.at[row, keys, out_head])
      if of_values:
        _store(sums[-1], value, value_out.at[row, keys, out_head])
      plgpu.wait_smem_to_gmem(0)

    def compute_own_share() -> None:
      if separate_dk_dv:  # With `wg` as a constant, the buffers' addresses take no registers.
        lax.cond(
          wg == 0,
          lambda: compute(0, of_keys=True, of_values=False),
          lambda: compute(1, of_keys=False, of_values=True),
        )
      else:
        compute(wg, of_keys=True, of_values=True)

    _pipeline(steps, stages, load, compute_own_share, barriers.consumed)

  smem = Operands(
    query=hopper.operand_buffer(stages, block, width),
    key=hopper.operand_buffer(2, _ROWS, width),
    value=hopper.operand_buffer(value_buffers, _ROWS, value_width),
    grad=hopper.operand_buffer(stages, block, value_width),
    normalizer=plgpu.SMEM((stages, block), jnp.float32),
    delta=plgpu.SMEM((stages, block), jnp.float32),
  )
  outs = [
    jax.ShapeDtypeStruct((batch, key_length, key_heads * splits, size), jnp.bfloat16)
    for size in (width, value_width)
  ]
  grid = (key_length // tile, batch, key_heads * splits)
  flops = 2 * _causal_pairs(inputs, offset) * ((2 + separate_dk_dv) * width + 2 * value_width)
  launch = _kernel('attention_dkv', body, outs, grid, flops, smem, stages, copies=4)
  return tuple(launch(inputs, end))


def _causal_pairs(inputs: Operands, offset: int) -> float:
  """The number of unmasked query-key pairs, if a sequence is one document with no window."""
  batch, length, heads, _ = inputs.query.shape
  return batch * heads * length * min(offset + length / 2, inputs.key.shape[1])


def _kernel(
  name: str, body: Any, out: Any, grid: Any, flops: float, smem: Operands, stages: int, copies: int
) -> Callable[..., Any]:
  """Launches `body` with `smem` and the barriers of `stages`, each filled by `copies` copies."""
  barriers = _Barriers(
    resident=plgpu.Barrier(num_arrivals=2, num_barriers=2),
    loaded=plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
    consumed=plgpu.Barrier(num_arrivals=2, num_barriers=stages),
  )
  return hopper.kernel(
    body,
    name=name,
    out_type=out,
    flops=flops,
    grid=grid,
    scratch_types={'smem': smem, 'barriers': barriers},
    grid_names=('tile', 'batch', 'head'),
    num_threads=3,
    thread_name='wg',
    compiler_params=plgpu.CompilerParams(approx_math=True),
  )


def _pipeline(
  steps: Array, stages: int, load: Callable[..., None], compute: Callable[[], None], consumed: Ref
) -> None:
  """The third warpgroup calls `load(step, slot)` ahead of the two that run `compute()`."""
  wg = lax.axis_index('wg')

  @pl.when(wg == 2)
  def _() -> None:
    plgpu.set_max_registers(24, action='decrease')

    @pl.loop(0, steps)
    def _(step: Array) -> None:
      slot = lax.rem(step, stages)
      pl.when(step >= stages)(lambda: plgpu.barrier_wait(consumed.at[slot]))
      load(step, slot)

    pl.loop(0, jnp.minimum(steps, stages))(lambda slot: plgpu.barrier_wait(consumed.at[slot]))

  @pl.when(wg < 2)
  def _() -> None:
    plgpu.set_max_registers(240, action='increase')
    compute()


def _accumulate(add_step: Callable[..., None], steps: Array, widths: Sequence[int]) -> list[Array]:
  """Calls `add_step(step, *accumulators)` for each step. Returns their sums, [64, width] each."""

  def run(*accumulators: Ref) -> list[Array]:
    pl.loop(0, steps)(lambda step: add_step(step, *accumulators))
    return [accumulator[...] for accumulator in accumulators]

  return pl.run_scoped(run, *(plgpu.ACC((_ROWS, width), jnp.float32) for width in widths))


def _products(pairs: Sequence[tuple[Ref, Ref]], shape: tuple[int, int]) -> list[Array]:
  """`left @ right.T` for each pair, all issued before the first is awaited."""

  def run(*accumulators: Ref) -> list[Array]:
    for accumulator, (left, right) in zip(accumulators, pairs, strict=True):
      plgpu.wgmma(accumulator, left, right.transpose((1, 0)))
    return [accumulator[...] for accumulator in accumulators]

  return pl.run_scoped(run, *[plgpu.ACC(shape, jnp.float32)] * len(pairs))


def _store(value: Array, staging: Ref, destination: Ref) -> None:
  staging[...] = value.astype(jnp.bfloat16)
  plgpu.commit_smem()
  plgpu.copy_smem_to_gmem(staging, destination)


def _iota(shape: tuple[int, int], axis: int) -> Array:
  return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=_MATRIX)


def _by_row(vector: Array, shape: tuple[int, int]) -> Array:
  return lax.broadcast_in_dim(vector, shape, [0])


def _load_by_column(vector: Ref, shape: tuple[int, int]) -> Array:
  return lax.broadcast_in_dim(plgpu.load(vector, layout=_PER_COLUMN), shape, [1])
