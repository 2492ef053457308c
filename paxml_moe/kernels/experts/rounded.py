"""The grouped matmuls of any kernels, with their operands quantized to 8 bits."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.eight_bit import Rounding
from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.plain import Kernels
from paxml_moe.kernels.experts.plan import Plan
from paxml_moe.kernels.experts.tiles import Blocks


@dataclasses.dataclass(frozen=True)
class Rounded:
  """`Kernels.matmul` and `Kernels.outer_products`. The kernels never see a scale."""

  kernels: Kernels
  rounding: Rounding

  def matmul(
    self, xs: list[Array], weights: Blocks, plan: Plan, row_shape: layout.RowShape, transposed: bool
  ) -> list[Array]:
    """Has a scale for each row, and each column of each group. Summed blocks share theirs."""
    rounding, inner = self.rounding, 2 if transposed else 1
    rounding.check_terms(weights[0][0].shape[inner])
    of_rows = rounding.scales(*(jnp.abs(x).max(range(1, x.ndim)) for x in xs))
    of_columns = [
      rounding.scales(*(jnp.abs(weight).max(inner) for weight in column))
      for column in zip(*weights, strict=True)
    ]
    rows = [rounding.values(x, layout.per_row(of_rows, x)) for x in xs]
    matrices = [
      [
        rounding.values(weight, jnp.expand_dims(scales, inner))
        for weight, scales in zip(row, of_columns, strict=True)
      ]
      for row in weights
    ]

    def restore(sums: Array, scales: Array) -> Array:
      of_tiles = layout.unflatten(scales[plan.tile_group], row_shape)[:, None]
      tiles = (sums * layout.per_row(of_rows, sums)).reshape(-1, plan.tile, *row_shape)
      return (tiles * of_tiles).reshape(sums.shape).astype(xs[0].dtype)

    sums = self.kernels.matmul(rows, matrices, plan, row_shape, transposed)
    return list(map(restore, sums, of_columns))

  def outer_products(
    self, xs: list[Array], ys: list[Array], plan: Plan, shape: tuple[int, ...]
  ) -> Blocks:
    """Has a scale for each column, over the rows of all groups."""
    self.rounding.check_terms(plan.tile)
    has_token = plan.slot_of_row < plan.row_of_slot.size

    def split(rows: Array, width: int) -> tuple[Array, Array]:
      rows = jnp.where(layout.per_row(has_token, rows), rows, 0)  # A dead tile may hold anything.
      scales = self.rounding.scales(jnp.abs(rows).max(0, keepdims=True))
      return self.rounding.values(rows, scales), layout.flatten(scales, width)

    lefts, rights = [split(x, shape[1]) for x in xs], [split(y, shape[2]) for y in ys]
    sums = self.kernels.outer_products([x for x, _ in lefts], [y for y, _ in rights], plan, shape)
    return [
      [
        (total * left.T * right).astype(xs[0].dtype)
        for total, (_, right) in zip(row, rights, strict=True)
      ]
      for row, (_, left) in zip(sums, lefts, strict=True)
    ]
