"""The CPU's grouped matmul: a loop of small batched matmuls over the live tiles.

XLA's ragged dot on the CPU multiplies every row by every expert.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.plan import Plan
from paxml_moe.kernels.experts.portable import Blocks, Kernels

_TILE_COST_IN_ROWS = 32  # Fetching an expert's matrix takes as long as multiplying this many rows.
_TILES_AT_ONCE = 2  # One is too small to share between cores, and many fall out of their caches.


@dataclasses.dataclass(frozen=True)
class TileLoopKernels(Kernels):
  def tile_for(self, mean_rows: float) -> int:
    """Balances the padding, half a tile for each group, against the fixed cost of each tile."""
    return layout.round_up(math.ceil(math.sqrt(2 * _TILE_COST_IN_ROWS * mean_rows)), 8)

  @jax.jit(static_argnames=('self', 'row_shape', 'transposed'))
  def matmul(
    self, xs: list[Array], weights: Blocks, plan: Plan, row_shape: layout.RowShape, transposed: bool
  ) -> list[Array]:
    def step(tiles: _Tiles, outs: list[Array]) -> list[Array]:
      def product(x: Array, weight: Array) -> Array:
        matrices = weight.at[tiles.groups].get(mode='promise_in_bounds').astype(jnp.float32)
        matrices = matrices.mT if transposed else matrices
        return tiles.rows_of(x, matrices.shape[1]) @ matrices

      return [
        tiles.put(out, jnp.asarray(sum(map(product, xs, column))))
        for out, column in zip(outs, zip(*weights, strict=True), strict=True)
      ]

    outs = _over_live_tiles(step, [jnp.zeros((len(xs[0]), *row_shape))] * len(weights[0]), plan)
    return [out.astype(xs[0].dtype) for out in outs]

  @jax.jit(static_argnames=('self', 'shape'))
  def outer_products(
    self, xs: list[Array], ys: list[Array], plan: Plan, shape: tuple[int, ...]
  ) -> Blocks:
    def step(tiles: _Tiles, totals: Blocks) -> Blocks:
      # Left to itself, XLA folds the transpose into a slower matmul.
      lefts = [jax.lax.optimization_barrier(tiles.rows_of(x, shape[1]).mT) for x in xs]
      products = [[left @ tiles.rows_of(y, shape[2]) for y in ys] for left in lefts]
      groups = jnp.where(tiles.counts, tiles.groups, shape[0])
      return jax.tree.map(lambda a, b: a.at[groups].add(b, mode='drop'), totals, products)

    totals = _over_live_tiles(step, [[jnp.zeros(shape)] * len(ys)] * len(xs), plan)
    return jax.tree.map(lambda total: total.astype(xs[0].dtype), totals)


class _Tiles(NamedTuple):
  """C neighbouring tiles."""

  first_row: Array
  size: int
  groups: Array  # [C]
  counts: Array  # [C]; false for a tile that is dead, or that the step before has had.

  def rows_of(self, x: Array, width: int) -> Array:
    """[C, size, width] in float32, which is what a CPU multiplies in."""
    rows = jax.lax.dynamic_slice_in_dim(
      x, self.first_row, len(self.groups) * self.size, allow_negative_indices=False
    )
    return layout.flatten(rows, width).astype(jnp.float32).reshape(-1, self.size, width)

  def put(self, out: Array, rows: Array) -> Array:
    rows = layout.unflatten(rows.reshape(-1, rows.shape[-1]), out.shape[1:])
    return jax.lax.dynamic_update_slice_in_dim(
      out, rows, self.first_row, 0, allow_negative_indices=False
    )


def _over_live_tiles(step: Callable[[_Tiles, Any], Any], start: Any, plan: Plan) -> Any:
  count = min(_TILES_AT_ONCE, len(plan.tile_group))

  def body(index: Array, carry: Any) -> Any:
    first = jnp.minimum(index * count, len(plan.tile_group) - count)
    places = first + jnp.arange(count)
    counts = (places >= index * count) & (places < plan.live_tiles)
    groups = jax.lax.dynamic_slice_in_dim(plan.tile_group, first, count)
    return step(_Tiles(first * plan.tile, plan.tile, groups, counts), carry)

  return jax.lax.fori_loop(0, (plan.live_tiles + count - 1) // count, body, start)
