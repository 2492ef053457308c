"""The kernel that finishes the backward pass, for all chunks at once, after both sweeps.

A thread block has 64 channels of one key head in one chunk, and loops over the value heads that
share it. Every term of a decay's gradient is a product that passes through that decay, so none is a
difference of large sums, and none crosses the start of a document.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels.hopper import Ref
from paxml_moe.kernels.recurrence.chunked import is_across_cut, spans_to_cut
from paxml_moe.kernels.recurrence.gpu import tiles
from paxml_moe.kernels.recurrence.gpu.sweep import Swept
from paxml_moe.kernels.recurrence.gpu.tiles import LEVELS, TILE, span, transposed
from paxml_moe.kernels.recurrence.tokens import Tokens

_SMALLEST_BETA = 1e-15  # Its square is a normal float32. A gate so far shut has no gradient anyway.


class _OfHead(NamedTuple):
  """A value head's operands. In shared memory, each is a list with a tile for 64 value channels.

  Once they have been used, their first tiles serve as scratch.
  """

  d_reads: Any  # [tokens, value channels]
  d_value: Any  # The same.
  written: Any  # [value channels, tokens]
  state: Any  # [value channels, key channels], as it enters the chunk.
  d_state: Any  # The same, for the gradient of the state that leaves it.


class _Chunk(NamedTuple):
  """Three tiles [tokens, key channels], or their gradients."""

  query: Any
  key: Any
  log_decay: Any


def of_tokens(
  tokens: Tokens, delta_rule: bool, forward: Swept, backward: Swept, d_reads: Array
) -> Tokens:
  """The gradients of all of `tokens`."""
  batch, length, heads, channels = tokens.log_decay.shape
  (key_heads, key_dims), by_channel = tokens.key.shape[2:], channels > 1
  parts, value_parts, group = key_dims // TILE, d_reads.shape[3] // TILE, heads // key_heads

  def body(inputs: _Chunk, refs: _OfHead, *outputs: Ref, smem: Any, loaded: Ref, own: Ref) -> None:
    out, beta_out = _Chunk(*outputs[:3]), outputs[3]
    chunk, sequence, block = map(lax.axis_index, ('chunk', 'batch', 'head'))
    key_head, part = lax.div(block, parts), lax.rem(block, parts)
    resident = _Chunk(*(smem[0].at[index] for index in range(3)))
    of_head = _OfHead(*([buffer.at[at] for at in range(value_parts)] for buffer in smem[1:]))
    shared = sequence, span(chunk), key_head, span(part)
    plgpu.copy_gmem_to_smem(inputs.query.at[shared], resident.query, own)
    plgpu.copy_gmem_to_smem(inputs.key.at[shared], resident.key, own)

    def load(head: Array) -> None:
      for at in range(value_parts):
        of_tokens = sequence, span(chunk), head, span(at)
        of_chunk = sequence, chunk, head, span(at)
        places = of_tokens, of_tokens, of_chunk, *[(*of_chunk, span(part))] * 2
        for source, place, targets in zip(refs, places, of_head, strict=True):
          plgpu.copy_gmem_to_smem(source.at[place], targets[at], loaded)
      if by_channel:
        source = inputs.log_decay.at[sequence, span(chunk), head, span(part)]
        plgpu.copy_gmem_to_smem(source, resident.log_decay, loaded)
      else:
        source = inputs.log_decay.at[sequence, head, span(chunk)]
        tiles.stage(tiles.by_row(source), resident.log_decay)

    def add_head(index: Array, totals: tuple[Array, Array]) -> tuple[Array, Array]:
      head = key_head * group + index
      vector = sequence, part, head, span(chunk)
      plgpu.barrier_wait(loaded)
      grads = _through_the_state(resident, of_head, *totals, delta_rule)
      d_overlaps, beta_out[vector] = _of_overlaps(of_head, delta_rule)
      if by_channel:
        grads = _within_by_channel(resident, of_head, d_overlaps, grads)
        target = out.log_decay.at[sequence, span(chunk), head, span(part)]
        tiles.store(grads.log_decay, of_head.written[0], target)
        tiles.await_stores()
      else:
        grads = _within_by_head(resident, of_head, d_overlaps, grads)
        out.log_decay[vector] = grads.log_decay.sum(1)
      plgpu.commit_smem()  # Finishes reading the tiles before TMA refills them.
      lax.cond(index + 1 < group, lambda: load(head + 1), lambda: None)
      return grads.query, grads.key

    load(key_head * group)
    plgpu.barrier_wait(own)
    zeros = plgpu.layout_cast(jnp.zeros((TILE, TILE), jnp.float32), plgpu.Layout.WGMMA)
    d_query, d_key = lax.fori_loop(0, group, add_head, (zeros, zeros))
    tiles.store(d_query, resident.query, out.query.at[shared])
    tiles.store(d_key, resident.key, out.key.at[shared])
    plgpu.wait_smem_to_gmem(0)

  vectors = jax.ShapeDtypeStruct((batch, parts, heads, length), jnp.float32)
  keys, decays = (jax.ShapeDtypeStruct(x.shape, jnp.bfloat16) for x in tokens[1::3])
  within = 2 + 2 * delta_rule
  matmuls = (4 + delta_rule) * value_parts + 5 + within
  matmuls += LEVELS * (2 + within) if by_channel else 3 + delta_rule
  d_query, d_key, d_log_decay, value_products = tiles.kernel(
    body,
    {'head': key_heads * parts, 'chunk': length // TILE, 'batch': batch},
    name='recurrence_gradients',
    out_type=[keys, keys, decays if by_channel else vectors, vectors],
    flops=matmuls * tiles.TILE_FLOPS * batch * heads * parts * length / TILE,
    scratch_types={
      'smem': [tiles.buffers(3), *[tiles.buffers(value_parts)] * len(_OfHead._fields)],
      'loaded': plgpu.Barrier(num_arrivals=len(_OfHead._fields) * value_parts + by_channel),
      'own': plgpu.Barrier(num_arrivals=2),
    },
  )(
    _Chunk(tokens.query, tokens.key, tiles.for_kernels(tokens).log_decay),
    _OfHead(d_reads, backward.result, forward.written, forward.states, backward.states),
  )
  d_log_decay = d_log_decay.astype(jnp.float32) if by_channel else d_log_decay.sum(1).mT[..., None]
  # Beta scales both a token's write and its value's gradient, so their product holds it twice.
  d_beta = value_products[:, 0].mT / jnp.square(jnp.maximum(tokens.beta, _SMALLEST_BETA))
  return Tokens(d_query, d_key, backward.result, d_beta, d_log_decay)


def _through_the_state(
  chunk: _Chunk, head: _OfHead, d_query: Array, d_key: Array, delta_rule: bool
) -> _Chunk:
  """Adds the gradients from reading the entering state, and from writing the leaving one."""
  row, column = tiles.indices()
  pairs = zip(head.state, head.d_state, strict=True)
  passing = sum(tiles.read(state) * tiles.read(d_state) for state, d_state in pairs)
  passing *= tiles.decay_over(column >= 0, chunk.log_decay)

  from_start = tiles.decay_over(column <= row, chunk.log_decay)
  reading = from_start * _over_values(head.d_reads, head.state)
  d_query, until_row = d_query + reading, passing + reading * tiles.read(chunk.query)
  if delta_rule:
    erasing = from_start * _over_values(head.d_value, head.state)
    d_key, until_row = d_key - erasing, until_row - erasing * tiles.read(chunk.key)
  until_row = tiles.stage(until_row, head.state[0])

  writing = tiles.decay_over(column > row, chunk.log_decay)
  writing *= _over_values(list(map(transposed, head.written)), head.d_state)
  after_row = tiles.stage(passing + writing * tiles.read(chunk.key), head.d_state[0])
  # What passes through the whole chunk is in both, so every token's decay gets all its rows once.
  terms = (tiles.ones_where(column >= row), until_row), (tiles.ones_where(column < row), after_row)
  return _Chunk(d_query, d_key + writing, tiles.sums(terms)[0])


def _of_overlaps(head: _OfHead, delta_rule: bool) -> tuple[list[Array], Array]:
  """The gradients of the queries' and, for the delta rule, the keys' overlaps with earlier keys.

  Also returns each token's write times the gradient of its value.
  """
  row, column = tiles.indices()
  of_values = _over_values(head.d_value, head.written)
  of_keys = [jnp.where(column < row, -of_values, 0)] * delta_rule
  products = jnp.where(column == row, of_values, 0).sum(1)
  d_overlaps = [_over_values(head.d_reads, head.written), *of_keys]
  return [x.astype(jnp.bfloat16) for x in d_overlaps], products


def _within_by_head(chunk: _Chunk, head: _OfHead, d_overlaps: list[Array], grads: _Chunk) -> _Chunk:
  """Adds the gradients through the overlaps. Only the sums of the decay's rows have a meaning."""
  row, column = tiles.indices()
  decay = tiles.decay_between_tokens(chunk.log_decay, head.written[0])
  d_products = _staged([x.astype(jnp.float32) * decay for x in d_overlaps], head)
  of_pairs: Any = sum(
    tiles.read(d_product) * tiles.matmul(probe, transposed(chunk.key))
    for d_product, probe in zip(d_products, chunk, strict=False)
  )
  from_row_on = tiles.matmul(
    tiles.ones_where(column >= row), tiles.stage(of_pairs, head.written[0])
  )
  d_log_decay = grads.log_decay + jnp.where(column < row, from_row_on, 0)
  d_query, d_key = _of_factors(d_products, chunk.query, chunk.key)
  return _Chunk(grads.query + d_query, grads.key + d_key, d_log_decay)


def _within_by_channel(
  chunk: _Chunk, head: _OfHead, d_overlaps: list[Array], grads: _Chunk
) -> _Chunk:
  """Adds the gradients through the overlaps, by the halving that `chunked.py` explains."""

  def masked(mask: Array, overlaps: list[Array]) -> list[Ref]:
    return _staged([jnp.where(mask, x.astype(jnp.float32), 0) for x in overlaps], head)

  def add_level(level: Array, grads: _Chunk) -> _Chunk:
    row, column = tiles.indices()
    factor = tiles.decay_over(spans_to_cut(row, column, level), chunk.log_decay)
    query = tiles.stage(tiles.read(chunk.query) * factor, head.state[0])
    key = tiles.stage(tiles.read(chunk.key) * factor, head.d_state[0])
    d_query, d_key = _of_factors(masked(is_across_cut(row, column, level), d_overlaps), query, key)
    d_spans = tiles.stage(d_query * tiles.read(query) + d_key * tiles.read(key), head.written[0])
    d_query, d_key = grads.query + d_query * factor, grads.key + d_key * factor
    spanning = tiles.ones_where(spans_to_cut(column, row, level))
    return _Chunk(d_query, d_key, grads.log_decay + tiles.matmul(spanning, d_spans))

  row, column = tiles.indices()
  d_query, d_key = _of_factors(masked(row == column, d_overlaps[:1]), chunk.query, chunk.key)
  grads = grads._replace(query=grads.query + d_query, key=grads.key + d_key)
  return lax.fori_loop(0, LEVELS, add_level, grads)


def _staged(d_products: list[Array], head: _OfHead) -> list[Ref]:
  return [tiles.stage(x, scratch[0]) for x, scratch in zip(d_products, head, strict=False)]


def _of_factors(d_products: list[Ref], query: Ref, key: Ref) -> list[Array]:
  """The gradients of `query` and `key`, from those of query @ keyᵀ and of any key @ keyᵀ."""
  of_queries, *of_keys = d_products
  terms = [(side, key) for one in of_keys for side in (one, transposed(one))]
  return tiles.sums([(of_queries, key)], [(transposed(of_queries), query), *terms])


def _over_values(lefts: list[Ref], rights: list[Ref]) -> Array:
  return tiles.sums(list(zip(lefts, rights, strict=True)))[0]
