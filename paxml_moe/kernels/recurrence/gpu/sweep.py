"""The kernel that carries the state through the chunks, or its gradient back through them.

A thread block has 64 value channels of one head. It holds their state transposed, [64, K], since a
wgmma's result has 64 rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import hopper
from paxml_moe.kernels.hopper import Ref
from paxml_moe.kernels.recurrence.gpu import tiles
from paxml_moe.kernels.recurrence.gpu.prepare import Chunks
from paxml_moe.kernels.recurrence.gpu.tiles import TILE, Terms, span, transposed

_STAGES = 2  # The chunks whose matrices shared memory holds.


class Swept(NamedTuple):
  """What a sweep returns, or going backwards its gradient. None for what it was not asked for."""

  state: Ref  # [B, H, K, V] float32, at the end of the sweep.
  result: Ref  # [B, T, H, V]: the reads, or the values' gradient.
  states: Ref  # [B, T / 64, H, V, K]: the state as the sweep entered each chunk.
  written: Ref  # [B, T / 64, H, V, 64]: what each token wrote.


class _Step(NamedTuple):
  """A chunk's matmuls. Those with a None are left out."""

  written: Terms  # [64 channels, 64 tokens]
  added_to_state: Terms  # [64 channels, K]
  result: Terms  # [64 tokens, 64 channels]


def reads(chunks: Chunks, value: Array, state: Array) -> Swept:
  return _sweep('recurrence_reads', _forward, ('result',), chunks, value, state)


def states(chunks: Chunks, value: Array, state: Array) -> Swept:
  chunks = chunks._replace(queries=None, overlap=None)
  return _sweep('recurrence_states', _forward, ('states', 'written'), chunks, value, state)


def state_gradients(chunks: Chunks, d_reads: Array, d_state: Array) -> Swept:
  return _sweep('recurrence_dstates', _backward, ('result', 'states'), chunks, d_reads, d_state)


def _forward(chunk: Chunks, value: Ref, state: Ref, written: Ref) -> _Step:
  erasers = None if chunk.erasers is None else transposed(chunk.erasers)
  return _Step(
    written=[(transposed(value), transposed(chunk.mixer)), (state, erasers)],
    added_to_state=[(written, chunk.writers)],
    result=[(chunk.queries, transposed(state)), (chunk.overlap, transposed(written))],
  )


def _backward(chunk: Chunks, d_reads: Ref, d_state: Ref, d_written: Ref) -> _Step:
  return _Step(
    written=[(transposed(d_reads), chunk.overlap), (d_state, transposed(chunk.writers))],
    added_to_state=[(transposed(d_reads), chunk.queries), (d_written, chunk.erasers)],
    result=[(transposed(chunk.mixer), transposed(d_written))],
  )


def _sweep(
  name: str,
  step_of: Callable[..., _Step],
  wanted: tuple[str, ...],
  chunks: Chunks,
  given: Array,
  state: Array,
) -> Swept:
  """`given` [B, T, H, V] is the values, or the reads' gradient. `wanted` are fields of `Swept`."""
  batch, length, heads, value_dims = given.shape
  count, key_dims, fields = length // TILE, state.shape[2], ('state', *wanted)

  def body(
    refs: Chunks, given: Ref, state: Ref, *outputs: Ref, ring: Any, staged: Swept, loaded: Ref
  ) -> None:
    out = dict(zip(fields, outputs, strict=True))
    part, head, sequence = map(lax.axis_index, ('part', 'head', 'batch'))

    def chunk_at(step: Any) -> Any:
      return count - 1 - step if step_of is _backward else step

    def in_slot(slot: Any) -> tuple[Chunks, Ref]:
      return jax.tree.map(lambda buffer: buffer.at[slot], ring, is_leaf=_is_buffer)

    def load(step: Any, slot: Any) -> None:
      (targets, given_target), chunk = in_slot(slot), chunk_at(step)
      here, arrived = (sequence, span(chunk), head), loaded.at[slot]
      plgpu.copy_gmem_to_smem(given.at[*here, span(part)], given_target, arrived)
      plgpu.copy_gmem_to_smem(refs.kept.at[sequence, chunk, head], targets.kept, arrived)
      for source, target in zip(refs[:-1], targets[:-1], strict=True):
        if source is not None:
          plgpu.copy_gmem_to_smem(source.at[here], target, arrived)

    def keep(field: str, value: Array, *place: Any) -> None:
      tile = tiles.stage(value, getattr(staged, field))
      if field in out:
        plgpu.copy_smem_to_gmem(tile, out[field].at[sequence, *place, span(part)])

    def advance(step: Array, state: Array) -> Array:
      slot, chunk = lax.rem(step, _STAGES), chunk_at(step)
      matrices, given = in_slot(slot)
      terms = _without_absent(step_of(matrices, given, staged.states, staged.written))
      tiles.await_stores()
      keep('states', state, chunk, head)
      plgpu.barrier_wait(loaded.at[slot])
      keep('written', tiles.sums(terms.written)[0], chunk, head)
      added, *result = tiles.sums(terms.added_to_state, *[terms.result] * ('result' in out))
      state = state * tiles.by_column(matrices.kept) + added
      plgpu.commit_smem()  # Finishes reading `kept` before TMA refills it.
      pl.when(step + _STAGES < count)(lambda: load(step + _STAGES, slot))
      if result:
        keep('result', result[0], span(chunk), head)
      return state

    for step in range(min(_STAGES, count)):
      load(step, step)
    own = sequence, head, span(part)
    first = plgpu.load(state.at[own], layout=plgpu.Layout.WGMMA, optimized=False)
    out['state'][own] = lax.fori_loop(0, count, advance, first)
    plgpu.wait_smem_to_gmem(0)

  shapes = Swept(
    state=jax.ShapeDtypeStruct((batch, heads, value_dims, key_dims), jnp.float32),
    result=jax.ShapeDtypeStruct(given.shape, jnp.bfloat16),
    states=jax.ShapeDtypeStruct((batch, count, heads, value_dims, key_dims), jnp.bfloat16),
    written=jax.ShapeDtypeStruct((batch, count, heads, value_dims, TILE), jnp.bfloat16),
  )
  matrices = chunks._replace(kept=None)
  ring = jax.tree.map(lambda x: hopper.operand_buffer(_STAGES, TILE, x.shape[3]), matrices)
  ring = ring._replace(kept=plgpu.SMEM((_STAGES, key_dims), jnp.float32))
  tile = hopper.operand_buffer(TILE, TILE)
  outputs = tiles.kernel(
    body,
    {'part': value_dims // TILE, 'head': heads, 'batch': batch},
    name=name,
    out_type=[getattr(shapes, field) for field in fields],
    flops=2 * value_dims * sum(x.size for x in jax.tree.leaves(matrices)),
    scratch_types={
      'ring': (ring, tiles.buffers(_STAGES)),
      'staged': Swept(None, tile, hopper.operand_buffer(TILE, key_dims), tile),
      'loaded': plgpu.Barrier(num_arrivals=1 + len(jax.tree.leaves(chunks)), num_barriers=_STAGES),
    },
  )(chunks, given, state.mT)
  found = dict.fromkeys(Swept._fields) | dict(zip(fields, outputs, strict=True))
  return Swept(**found | {'state': outputs[0].mT})


def _is_buffer(node: Any) -> bool:
  return hasattr(node, 'at')


def _without_absent(step: _Step) -> _Step:
  return _Step(*([(a, b) for a, b in terms if a is not None and b is not None] for terms in step))
