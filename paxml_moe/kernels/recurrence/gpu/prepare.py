"""The kernel that does all of a chunk's work that needs no state, for all chunks at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels.hopper import Ref
from paxml_moe.kernels.recurrence.chunked import is_across_cut, spans_to_cut
from paxml_moe.kernels.recurrence.gpu import tiles
from paxml_moe.kernels.recurrence.gpu.tiles import LEVELS, TILE, span, transposed
from paxml_moe.kernels.recurrence.tokens import Tokens


class Chunks(NamedTuple):
  """Matrices with a row for each token. With them, a chunk takes the state S [K, V] a step on.

  written = mixer @ values + erasers @ S
  reads = queries @ S + overlap @ written
  next S = kept * S + writersᵀ @ written
  """

  mixer: Ref  # [B, T, H, 64]
  erasers: Ref  # [B, T, H, K]. None without the delta rule.
  queries: Ref  # [B, T, H, K]
  overlap: Ref  # [B, T, H, 64]
  writers: Ref  # [B, T, H, K]
  kept: Ref = None  # [B, T / 64, H, K] float32


def prepared(tokens: Tokens, delta_rule: bool) -> Chunks:
  batch, length, heads, channels = tokens.log_decay.shape
  (key_heads, key_dims), by_channel = tokens.key.shape[2:], channels > 1
  parts = range(key_dims // TILE)

  def body(refs: Tokens, *outputs: Ref, smem: Any, loaded: Ref) -> None:
    out = Chunks(*outputs) if delta_rule else Chunks(outputs[0], None, *outputs[1:])
    chunk, head, sequence = map(lax.axis_index, ('chunk', 'head', 'batch'))
    here, vector = (sequence, span(chunk), head), (sequence, head, span(chunk))
    shared = sequence, span(chunk), lax.div(head, heads // key_heads)
    queries, keys, decays = ([buffer.at[part] for part in parts] for buffer in smem[:3])
    scratch = smem[3].at[0], smem[3].at[1]
    for part in parts:
      plgpu.copy_gmem_to_smem(refs.query.at[*shared, span(part)], queries[part], loaded)
      plgpu.copy_gmem_to_smem(refs.key.at[*shared, span(part)], keys[part], loaded)
      if by_channel:
        plgpu.copy_gmem_to_smem(refs.log_decay.at[*here, span(part)], decays[part], loaded)
    if not by_channel:
      tiles.stage(tiles.by_row(refs.log_decay.at[vector]), decays[0])
    plgpu.barrier_wait(loaded)

    find = _overlaps_by_channel if by_channel else _overlaps_by_head
    overlaps = find([queries, keys][: 1 + delta_rule], keys, decays, scratch[0])
    tiles.store(overlaps[0], scratch[0], out.overlap.at[here])
    row, column = tiles.indices()
    for part in parts:
      if by_channel or part == 0:
        from_start = tiles.decay_over(column <= row, decays[part])
        to_end = tiles.decay_over(column > row, decays[part])
      query, key = tiles.read(queries[part]), tiles.read(keys[part])
      tiles.store(query * from_start, queries[part], out.queries.at[*here, span(part)])
      tiles.store(key * to_end, decays[part], out.writers.at[*here, span(part)])
      if delta_rule:
        tiles.stage(key * from_start, keys[part])

    tiles.await_stores()
    inverse = tiles.ones_where(row == column)
    if delta_rule:
      lower = jnp.where(column < row, tiles.by_row(refs.beta.at[vector]) * overlaps[1], 0)
      inverse = _invert(lower, scratch)
    tiles.store(inverse * tiles.by_column(refs.beta.at[vector]), scratch[0], out.mixer.at[here])
    for part in parts if delta_rule else ():
      erasers = -tiles.matmul(scratch[0], keys[part])
      tiles.store(erasers, keys[part], out.erasers.at[*here, span(part)])
    plgpu.wait_smem_to_gmem(0)

  widths = [TILE, *[key_dims] * delta_rule, key_dims, TILE, key_dims]
  matmuls = _matmul_count(len(parts), by_channel, delta_rule)
  no_values: Any = None  # The chunks' matrices do not depend on them.
  mixer, *others = tiles.kernel(
    body,
    {'head': heads, 'chunk': length // TILE, 'batch': batch},
    name='recurrence_prepare',
    out_type=[jax.ShapeDtypeStruct((batch, length, heads, size), jnp.bfloat16) for size in widths],
    flops=matmuls * tiles.TILE_FLOPS * batch * heads * length / TILE,
    scratch_types={
      'smem': [*[tiles.buffers(len(parts))] * 3, tiles.buffers(2)],
      'loaded': plgpu.Barrier(num_arrivals=(2 + by_channel) * len(parts)),
    },
  )(tiles.for_kernels(tokens)._replace(value=no_values))
  # This decay compounds over the chunks of a long memory, so it is summed in float32.
  kept = jnp.exp(tokens.log_decay.reshape(batch, -1, TILE, heads, channels).sum(2))
  kept = jnp.broadcast_to(kept, (*kept.shape[:3], key_dims))
  return Chunks._make([mixer, *[None] * (not delta_rule), *others, kept])


def _overlaps_by_head(
  probes: Sequence[list[Ref]], keys: list[Ref], decays: list[Ref], scratch: Ref
) -> list[Array]:
  """For each probe, its token t times key s, decayed from s to t. A list has one tile for each 64
  channels.
  """
  decay = tiles.decay_between_tokens(decays[0], scratch)
  terms = (list(zip(probe, map(transposed, keys), strict=True)) for probe in probes)
  return [product * decay for product in tiles.sums(*terms)]


def _overlaps_by_channel(
  probes: Sequence[list[Ref]], keys: list[Ref], decays: list[Ref], scratch: Ref
) -> list[Array]:
  """The same, by the halving that `chunked.py` explains."""
  row, column = tiles.indices()

  def add_level(level: Array, totals: list[Array]) -> list[Array]:
    row, column = tiles.indices()
    for part, key in enumerate(keys):
      factor = tiles.decay_over(spans_to_cut(row, column, level), decays[part])
      decayed = transposed(tiles.stage(tiles.read(key) * factor, scratch))
      products = tiles.sums(*([(tiles.read(probe[part]) * factor, decayed)] for probe in probes))
      mask = is_across_cut(row, column, level)
      totals = [total + jnp.where(mask, x, 0) for total, x in zip(totals, products, strict=True)]
    return totals

  undecayed = tiles.sums(*(list(zip(one, map(transposed, keys), strict=True)) for one in probes))
  return lax.fori_loop(0, LEVELS, add_level, [jnp.where(row == column, x, 0) for x in undecayed])


def _invert(lower: Array, scratch: tuple[Ref, Ref]) -> Array:
  """(I + lower)⁻¹, from the inverses of ever larger blocks on the diagonal.

  In bfloat16 those err by some percent when keys repeat, so a Newton step then squares the error.
  """
  row, column = tiles.indices()
  identity, rounded = tiles.ones_where(row == column), tiles.stage(lower, scratch[0])
  remainder = (lower - tiles.read(rounded)).astype(jnp.bfloat16)
  inverse = identity - jnp.where(is_across_cut(row, column, 0), lower, 0)
  for level in range(1, LEVELS):
    blocks = tiles.stage(inverse, scratch[1])
    between = jnp.where(is_across_cut(row, column, level), tiles.matmul(blocks, rounded), 0)
    inverse -= tiles.matmul(between, blocks)
  guess = tiles.stage(inverse, scratch[1])
  error = identity - tiles.read(guess) - tiles.sums([(rounded, guess), (remainder, guess)])[0]
  return tiles.read(guess) + tiles.matmul(guess, tiles.stage(error, scratch[0]))


def _matmul_count(parts: int, by_channel: bool, delta_rule: bool) -> int:
  overlaps = parts * (1 + delta_rule)
  decays = LEVELS * (parts + overlaps) + 2 * parts if by_channel else 3
  return overlaps + decays + delta_rule * (2 * LEVELS + 1 + parts)
