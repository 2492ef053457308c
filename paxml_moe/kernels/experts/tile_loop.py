"""The CPU's grouped matmul: a loop of plain matmuls over the live tiles.

XLA's ragged dot on the CPU multiplies every row by every expert.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.plan import Plan
from paxml_moe.kernels.experts.portable import Blocks, Kernels

_TILE_COST_IN_ROWS = 32  # Fetching an expert's matrix takes as long as multiplying this many rows.


@dataclasses.dataclass(frozen=True)
class TileLoopKernels(Kernels):
  def tile_for(self, mean_rows: float) -> int:
    """Balances the padding, half a tile for each group, against the fixed cost of each tile."""
    return layout.round_up(math.ceil(math.sqrt(2 * _TILE_COST_IN_ROWS * mean_rows)), 8)

  @jax.jit(static_argnames=('self', 'row_shape', 'transposed'))
  def matmul(
    self, xs: list[Array], weights: Blocks, plan: Plan, row_shape: layout.RowShape, transposed: bool
  ) -> list[Array]:
    def step(tile: Array, outs: list[Array]) -> list[Array]:
      def product(x: Array, weight: Array) -> Array:
        matrix = _take(weight, plan.tile_group[tile])
        matrix = matrix.T if transposed else matrix
        return layout.flatten(_take(x, tile), len(matrix)) @ matrix

      return [
        _put(out, tile, layout.unflatten(jnp.asarray(sum(map(product, tiled, column))), row_shape))
        for out, column in zip(outs, zip(*weights, strict=True), strict=True)
      ]

    tiled = [_split(x, plan) for x in xs]
    outs = [jnp.zeros((*tiled[0].shape[:2], *row_shape))] * len(weights[0])
    outs = jax.lax.fori_loop(0, plan.live_tiles, step, outs)
    return [out.reshape(-1, *row_shape).astype(xs[0].dtype) for out in outs]

  @jax.jit(static_argnames=('self', 'shape'))
  def outer_products(
    self, xs: list[Array], ys: list[Array], plan: Plan, shape: tuple[int, ...]
  ) -> Blocks:
    def step(tile: Array, totals: Blocks) -> Blocks:
      def rows(x: Array, width: int) -> Array:
        return layout.flatten(_take(_split(x, plan), tile), width)

      # Left to itself, XLA folds the transpose into a matmul that runs at half the speed.
      lefts = [jax.lax.optimization_barrier(rows(x, shape[1]).T) for x in xs]
      products = [[left @ rows(y, shape[2]) for y in ys] for left in lefts]
      group = plan.tile_group[tile]
      return jax.tree.map(lambda a, b: _put(a, group, _take(a, group) + b), totals, products)

    totals = jax.lax.fori_loop(0, plan.live_tiles, step, [[jnp.zeros(shape)] * len(ys)] * len(xs))
    return jax.tree.map(lambda total: total.astype(xs[0].dtype), totals)


def _split(rows: Array, plan: Plan) -> Array:
  return rows.reshape(-1, plan.tile, *rows.shape[1:])


def _take(stack: Array, index: Array) -> Array:
  """stack[index] in float32, which is what a CPU multiplies in."""
  part = jax.lax.dynamic_index_in_dim(stack, index, keepdims=False, allow_negative_indices=False)
  return part.astype(jnp.float32)


def _put(stack: Array, index: Array, value: Array) -> Array:
  return jax.lax.dynamic_update_index_in_dim(stack, value, index, 0, allow_negative_indices=False)
