"""The `Kernels` for GPUs: ours for Hopper, and tokamax's. They import Pallas only when run."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.layout import RowShape
from paxml_moe.kernels.expert_mlp.routing import SortPlan
from paxml_moe.kernels.expert_mlp.unfused.xla import Blocks, Kernels
from paxml_moe.sharding.ops import by_rows
from paxml_moe.sharding.storage import InStack, Stored, stacks_of

ROW_TILE = 128
MAX_WIDTH = 16_384  # The widest token that a single TMA copy can move.


@dataclasses.dataclass(frozen=True)
class HopperKernels(Kernels):
  """Selects the fused MLP if `is_fused`, and else gives the unfused one our grouped matmuls."""

  is_fused: bool

  sorted_at_once: ClassVar[int] = 2048  # XLA sorts this many ids in one launch, in shared memory.

  def stacks_for(self, matrices: Sequence[Stored]) -> list[InStack]:
    return stacks_of(matrices)

  def tile_for(self, mean_rows: float) -> int:
    return ROW_TILE

  def combine(self, rows: Array, plan: SortPlan) -> Array:
    # The barrier makes XLA compute all K masks in one kernel launch, not in one launch each.
    has_row = jax.lax.optimization_barrier(plan.row_of_slot < len(rows))
    total = jnp.zeros(())
    for choice, mask in zip(plan.row_of_slot, has_row, strict=True):
      term = rows.at[choice].get(mode='clip', wrap_negative_indices=False)
      total += jnp.where(mask[:, None], term.astype(jnp.float32), 0)
    # The barrier stops XLA from fusing the gathers into their consumer, which is slower.
    return jax.lax.optimization_barrier(total.astype(rows.dtype))

  def matmul(  # type: ignore[override]
    self, xs: list[Array], weights: Blocks, plan: SortPlan, row_shape: RowShape, transposed: bool
  ) -> list[Array]:
    from paxml_moe.kernels.expert_mlp.gpu import matmuls

    terms = (list(zip(xs, column, strict=True)) for column in zip(*weights, strict=True))
    return [matmuls.grouped_matmul(own, plan, transposed) for own in terms]

  def weight_gradients(  # type: ignore[override]
    self, xs: list[Array], ys: list[Array], plan: SortPlan, shape: tuple[int, ...]
  ) -> Blocks:
    from paxml_moe.kernels.expert_mlp.gpu import matmuls

    return [[matmuls.grouped_wgrad(x, y, plan) for y in ys] for x in xs]


@dataclasses.dataclass(frozen=True)
class TokamaxKernels(Kernels):
  """tokamax's grouped matmuls between XLA's sort and combine, for flat rows in bfloat16.

  The weight gradient is left to XLA. On an H100, tokamax's kernel for it is wrong by 3 to 9%.
  """

  device_kind: str

  def tile_for(self, mean_rows: float) -> int:
    return layout.round_up(super().tile_for(mean_rows), ROW_TILE)

  @jax.jit(static_argnames=('self', 'row_shape', 'transposed'))  # Identical layers share one trace.
  def matmul(
    self, xs: list[Array], weights: Blocks, plan: SortPlan, row_shape: RowShape, transposed: bool
  ) -> list[Array]:
    def product(x: Array, weight: Array) -> Array:
      return mosaic_gpu.grouped_matmul(self.device_kind, x, weight, plan.group_rows, plan.fill)

    def total(column: tuple[Array, ...]) -> Array:
      matrices = [by_rows(weight).mT if transposed else by_rows(weight) for weight in column]
      # To sum xs[i] @ matrices[i], concatenate the operands along the contracted axis and run one
      # kernel, if that copy moves fewer bytes than a separate [R, D] output for each product.
      if sum(part.size for part in (*xs, *column)) < (len(xs) - 1) * len(xs[0]) * row_shape[0]:
        return product(jnp.concatenate(xs, axis=1), jnp.concatenate(matrices, axis=1))
      return functools.reduce(jnp.add, map(product, xs, matrices))

    return list(map(total, zip(*weights, strict=True)))
