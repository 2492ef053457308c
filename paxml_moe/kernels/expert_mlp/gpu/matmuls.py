"""Grouped matmuls over rows that are sorted by expert, each expert's padded to tiles of 128.

Every width must be a multiple of 64. TMA clips a tile that overhangs its array: it reads zeros
there, and drops writes. Tiles that have no tokens are neither read nor written. All functions are
jitted, so that identical layers share one trace and one lowering.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import hopper
from paxml_moe.kernels.activations import Glu, Ungated
from paxml_moe.kernels.expert_mlp.gpu import activations, pipeline
from paxml_moe.kernels.expert_mlp.gpu.pipeline import COLUMNS, DEPTH, ROWS, SUBTILE, Stores
from paxml_moe.kernels.expert_mlp.routing import SortPlan
from paxml_moe.kernels.hopper import Ref
from paxml_moe.sharding.storage import InStack

# One term of a sum of grouped matmuls: an input [R, I], then the expert weights [G, I, O] that
# multiply it. A kernel sums the terms in its accumulators, as further steps along the contraction.
# Weights that are given as an `InStack` are read where they lie.
Term = tuple[Any, ...]


class RowScales(NamedTuple):
  """Float32 vectors [R]. A row's hidden value is `outer * activation(inner * gate, inner * up)`.

  The router's weight is `inner` if there is one, and else `outer`. Both are 0 in padding.
  """

  outer: Any
  inner: Any = None


@jax.jit(static_argnames='transposed')
def grouped_matmul(terms: Sequence[Term], plan: SortPlan, transposed: bool = False) -> Array:
  """[R, O]: the sum of x @ w[group] over the terms (x, w). If `transposed`, w is [G, O, I]."""

  def epilogue(tile: _Tile, out: Ref) -> Stores:
    return ((subtile, tile.subtile_of(out, index)) for index, subtile in enumerate(tile.subtiles()))

  name, (x, w) = 'grouped_dgrad' if transposed else 'grouped_matmul', terms[0]
  out = jax.ShapeDtypeStruct((len(x), w.shape[1 if transposed else 2]), x.dtype)
  return _over_row_tiles(name, terms, plan, epilogue, out, transposed=transposed)


@jax.jit(static_argnames=('activation', 'save'))
def grouped_glu(
  terms: Sequence[Term], scales: RowScales, plan: SortPlan, activation: Glu | Ungated, save: bool
) -> list[Array]:
  """The hidden value [R, F], and if `save` the pre-activations.

  The terms are (x, gate, up), or (x, up) for an ungated activation.
  """
  x, *matrices = terms[0]

  def epilogue(tile: _Tile, *outputs: Ref) -> Stores:
    outer, inner = tile.scales
    for index, inputs in enumerate(zip(*map(_subtiles, tile.sums), strict=True)):
      hidden, *kept = (tile.subtile_of(out, index) for out in outputs)
      yield from zip(inputs, kept, strict=False)
      yield outer * activations.value_and_pullback(activation, *_scaled(inner, inputs))[0], hidden

  outs = [jax.ShapeDtypeStruct((len(x), matrices[0].shape[2]), x.dtype)] * (
    1 + save * len(matrices)
  )
  return _over_row_tiles('grouped_glu', terms, plan, epilogue, outs, scales)


@jax.jit(static_argnames='activation')
def grouped_glu_gradient(
  terms: Sequence[Term],
  saved: Sequence[Array],
  scales: RowScales,
  plan: SortPlan,
  activation: Glu | Ungated,
) -> list[Array]:
  """The backward pass of `grouped_glu`'s activation, fused with the matmul that precedes it.

  The transposed products of `terms` sum to the hidden value's gradient. `saved` are the
  pre-activations [R, F] that `grouped_glu` saved. Returns the hidden value again, and the gradients
  of each pre-activation and of the router's weights [R].
  """

  def epilogue(tile: _Tile, *outputs: Ref) -> Stores:
    (outer, inner), (hidden, *d_saved, d_weights), weight_terms = tile.scales, outputs, []
    for index, grad in enumerate(tile.subtiles()):
      inputs = [subtile.astype(jnp.float32) for subtile in tile.read_saved(index)]
      value, pullback = activations.value_and_pullback(activation, *_scaled(inner, inputs))
      if inner is None:
        weight_terms.append((value * grad).sum(1))
      yield outer * value, tile.subtile_of(hidden, index)
      d_inputs = pullback(outer * grad)
      if inner is not None:
        weight_terms.append(functools.reduce(jnp.add, map(jnp.multiply, d_inputs, inputs)).sum(1))
      destinations = [tile.subtile_of(out, index) for out in d_saved]
      yield from zip(_scaled(inner, d_inputs), destinations, strict=True)
    d_weights[tile.column, tile.rows] = functools.reduce(jnp.add, weight_terms)

  like = saved[0]
  by_column = jax.ShapeDtypeStruct((pl.cdiv(like.shape[1], COLUMNS), len(like)), jnp.float32)
  outs = [*[jax.ShapeDtypeStruct(like.shape, like.dtype)] * (1 + len(saved)), by_column]
  *results, d_weights = _over_row_tiles(
    'grouped_glu_gradient', terms, plan, epilogue, outs, scales, transposed=True, saved=saved
  )
  return [*results, d_weights.sum(0)]


@jax.jit
def grouped_wgrad(x: Array, y: Array, plan: SortPlan) -> Array:
  """[G, I, O]: x.T @ y over each group's rows. In padding, one must be zero and both finite."""
  sizes, down, across = plan.group_rows, pl.cdiv(x.shape[1], ROWS), pl.cdiv(y.shape[1], COLUMNS)
  order = jnp.argsort(-sizes)  # Largest group first, so that the SMs finish together.
  schedule = order, (jnp.cumsum(sizes) - sizes)[order], sizes[order] // DEPTH

  def describe(buffers: pipeline.Buffers, x: Ref, y: Ref, schedule: Any, out: Ref) -> pipeline.Work:
    (groups, starts, steps), (left, right, _, loaded, _) = schedule, buffers

    def locate(tile: Array) -> tuple[Any, Array]:
      rank, within = lax.div(tile, down * across), lax.rem(tile, down * across)
      return (groups[rank], starts[rank], *pipeline.in_bands(within, down, across)), steps[rank]

    def load(coords: Any, step: Array, slot: Array) -> None:
      _, start, row, column = coords
      rows, arrived = pl.ds(pl.multiple_of(start + step * DEPTH, DEPTH), DEPTH), loaded.at[slot]
      for half in range(2):
        plgpu.copy_gmem_to_smem(x.at[rows, _subtile(2 * row + half)], left.at[slot, half], arrived)
      plgpu.copy_gmem_to_smem(y.at[rows, pl.ds(column * COLUMNS, COLUMNS)], right.at[slot], arrived)

    def multiply(accumulators: Sequence[Ref], slot: Array) -> None:
      own = left.at[slot, lax.axis_index('warpgroup')]
      plgpu.wgmma(accumulators[0], own.transpose((1, 0)), right.at[slot])

    def epilogue(coords: Any, sums: Sequence[Array], _: pipeline.ReadSlot) -> Stores:
      group, _, row, column = coords
      rows, first = pipeline.own_rows(row * ROWS), column * (COLUMNS // SUBTILE)
      for index, subtile in enumerate(_subtiles(sums[0])):
        yield subtile, out.at[group, rows, _subtile(first + index)]

    return pipeline.Work(len(sizes) * down * across, locate, load, multiply, epilogue)

  return pipeline.kernel(
    describe,
    left_shape=(2, DEPTH, SUBTILE),
    right_shape=(DEPTH, COLUMNS),
    copies=3,
    name='grouped_wgrad',
    out_type=jax.ShapeDtypeStruct((len(sizes), x.shape[1], y.shape[1]), x.dtype),
    flops=2 * plan.fill * x.size * y.shape[1],
  )(x, y, schedule)


class _Tile(NamedTuple):
  """One warpgroup's 64 rows of a finished tile, as an epilogue sees them.

  Attributes:
    sums: For each matrix of a term, its columns of the tile in float32.
    rows: Their slice of all rows.
    column: The tile's index along the output's columns.
    scales: These rows' `RowScales`, each broadcast to 64 × 64.
    read_saved: Maps a 64 × 64 subtile's index to that subtile of each saved pre-activation.
  """

  sums: Sequence[Array]
  rows: Any
  column: Array
  scales: RowScales
  read_saved: Callable[[int], list[Array]]

  def subtiles(self) -> list[Array]:
    return _subtiles(self.sums[0])

  def subtile_of(self, out: Ref, index: int) -> Ref:
    return out.at[self.rows, _subtile(self.column * (self.sums[0].shape[1] // SUBTILE) + index)]


def _over_row_tiles(
  name: str,
  terms: Sequence[Term],
  plan: SortPlan,
  epilogue: Callable[..., Stores],
  out_type: Any,
  scales: RowScales = RowScales(None),  # noqa: B008 (it is immutable)
  transposed: bool = False,
  saved: Sequence[Array] = (),
) -> Any:
  """Multiplies each live tile's rows by its group's matrices, and calls `epilogue(tile, *outputs)`.

  The matrices of a term share the tile's 256 columns. `saved` are one or two arrays shaped like a
  transposed product, which the epilogue reads.
  """
  _, *matrices = terms[0]
  parts, width = len(matrices), matrices[0].shape[1 if transposed else 2]
  columns, depths = COLUMNS // parts, [x.shape[1] for x, *_ in terms]
  assert plan.tile == ROWS and all(size % DEPTH == 0 for size in (width, *depths))
  *first_steps, steps = itertools.accumulate((depth // DEPTH for depth in depths), initial=0)
  across = pl.cdiv(width, columns)

  def describe(buffers: pipeline.Buffers, inputs: Any, *outputs: Ref) -> pipeline.Work:
    (terms, live, scales, saved), (left, right, _, loaded, _) = inputs, buffers

    def load_operands(term: Any, coords: Any, step: Array, slot: Array) -> None:
      (x, tile_group, *matrices), (row, column), arrived = term, coords, loaded.at[slot]
      inner, outer = pl.ds(step * DEPTH, DEPTH), pl.ds(column * columns, columns)
      block = (tile_group[row], outer, inner) if transposed else (tile_group[row], inner, outer)
      plgpu.copy_gmem_to_smem(x.at[pl.ds(row * ROWS, ROWS), inner], left.at[slot], arrived)
      for part, matrix in enumerate(matrices):
        plgpu.copy_gmem_to_smem(matrix.at[block], right.at[slot, part], arrived)

    def load_saved(coords: Any, index: Array, slot: Array) -> None:
      # The slot's barrier waits for two copies, so a lone array comes in two halves.
      (row, column), height = coords, ROWS * len(saved) // 2
      for first in (0, height):
        rows = pl.ds(row * ROWS + first % ROWS, height)
        source = saved[first // ROWS].at[rows, _subtile(column * (COLUMNS // SUBTILE) + index)]
        plgpu.copy_gmem_to_smem(source, right.at[slot, 0, pl.ds(first, height)], loaded.at[slot])

    def load(coords: Any, step: Array, slot: Array) -> None:
      for term, first, end in zip(terms, first_steps, [*first_steps[1:], steps], strict=True):
        is_own = (step >= first) & (step < end)
        pl.when(is_own)(functools.partial(load_operands, term, coords, step - first, slot))
      if saved:
        pl.when(step >= steps)(lambda: load_saved(coords, step - steps, slot))

    def multiply(accumulators: Sequence[Ref], slot: Array) -> None:
      for part, accumulator in enumerate(accumulators):
        matrix = right.at[slot, part].transpose((1, 0)) if transposed else right.at[slot, part]
        plgpu.wgmma(accumulator, left.at[slot, pipeline.own_rows()], matrix)

    def finish(coords: Any, sums: Sequence[Array], read: pipeline.ReadSlot) -> Stores:
      def read_saved(index: int) -> list[Array]:
        places = [pipeline.own_rows(number * ROWS) for number in range(len(saved))]
        return read(index, lambda slot: [right[slot, 0, place] for place in places])

      rows = pipeline.own_rows(coords[0] * ROWS)
      own_scales = RowScales(*(None if ref is None else _per_row(ref, rows) for ref in scales))
      return epilogue(_Tile(sums, rows, coords[1], own_scales, read_saved), *outputs)

    return pipeline.Work(
      tiles=live[0] * across,
      locate=lambda tile: (pipeline.in_bands(tile, live[0], across), steps),
      load=load,
      multiply=multiply,
      epilogue=finish,
      accumulators=parts,
      epilogue_loads=COLUMNS // SUBTILE if saved else 0,
    )

  return pipeline.kernel(
    describe,
    left_shape=(ROWS, DEPTH),
    right_shape=(parts, columns, DEPTH) if transposed else (parts, DEPTH, columns),
    copies=1 + parts,
    name=name,
    out_type=out_type,
    flops=2 * plan.fill * len(terms[0][0]) * sum(depths) * width * parts,
    unread_bytes=sum(_other_layers_bytes(w) for _, *matrices in terms for w in matrices),
  )(([_located(term, plan) for term in terms], plan.live_tiles.reshape(1), scales, saved))


def _located(term: Term, plan: SortPlan) -> tuple[Array, ...]:
  """The term's input, each tile's index into its weights, and the arrays that hold those."""
  x, *matrices = term
  if not isinstance(matrices[0], InStack):
    return x, plan.tile_group, *matrices
  stacks, firsts = zip(*(matrix.merged for matrix in matrices), strict=True)
  return x, plan.tile_group + firsts[0], *stacks


def _other_layers_bytes(weight: Array | InStack) -> int:
  if not isinstance(weight, InStack):
    return 0
  return (len(weight.stack) - 1) * math.prod(weight.shape) * weight.stack.dtype.itemsize


def _subtile(index: Array) -> Any:
  return pl.ds(index * SUBTILE, SUBTILE)


def _subtiles(total: Array) -> list[Array]:
  return [total[:, first : first + SUBTILE] for first in range(0, total.shape[1], SUBTILE)]


def _per_row(vector: Ref, rows: Any) -> Array:
  return lax.broadcast_in_dim(hopper.load_per_row(vector.at[rows]), (SUBTILE, SUBTILE), [0])


def _scaled(scale: Array | None, subtiles: Sequence[Array]) -> Sequence[Array]:
  return subtiles if scale is None else [scale * subtile for subtile in subtiles]
