"""The grouped matmul of any `Kernels`, with its gradients, and with 8-bit operands if asked."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.layout import RowShape
from paxml_moe.kernels.expert_mlp.routing import SortPlan
from paxml_moe.kernels.expert_mlp.unfused.xla import Blocks, Kernels


def _matmul(
  kernels: Kernels,
  xs: list[Array],
  weights: Blocks,
  plan: SortPlan,
  shape: RowShape,
  transposed: bool,
  stacks: Any = (),
) -> list[Array]:
  """`kernels.matmul`. It reads the weights from `stacks`, their `InStack`s, if there are any.

  In 8 bits, each row has a scale, as does each column of each matrix. Blocks whose products are
  summed must share their scales.
  """
  if not (quantizer := kernels.quantizer):
    return kernels.matmul(xs, stacks or weights, plan, shape, transposed)
  inner = 2 if transposed else 1
  quantizer.check_terms(weights[0][0].shape[inner])
  of_rows = quantizer.scales(*(jnp.abs(x).max(range(1, x.ndim)) for x in xs))
  of_columns = [
    quantizer.scales(*(jnp.abs(weight).max(inner) for weight in column))
    for column in zip(*weights, strict=True)
  ]
  rows = [quantizer.operand(x, layout.per_row(of_rows, x)) for x in xs]
  columns = [jnp.expand_dims(scales, inner) for scales in of_columns]
  matrices = [list(map(quantizer.operand, row, columns)) for row in weights]

  def restore(sums: Array, scales: Array) -> Array:
    of_tiles = layout.unflatten(scales[plan.tile_group], shape)[:, None]
    tiles = (sums * layout.per_row(of_rows, sums)).reshape(-1, plan.tile, *shape)
    return (tiles * of_tiles).reshape(sums.shape).astype(xs[0].dtype)

  sums = kernels.matmul(rows, matrices, plan, shape, transposed)
  return list(map(restore, sums, of_columns))


def _weight_gradients(
  kernels: Kernels, xs: list[Array], ys: list[Array], plan: SortPlan, shape: tuple[int, ...]
) -> Blocks:
  """`kernels.weight_gradients`. In 8 bits, all experts share a scale for each column."""
  if not (quantizer := kernels.quantizer):
    return kernels.weight_gradients(xs, ys, plan, shape)
  quantizer.check_terms(plan.tile)

  def split(rows: Array, width: int) -> tuple[Array, Array]:
    # Rows with no token may be uninitialized, and must not affect the quantization scales.
    rows = jnp.where(layout.per_row(plan.has_token, rows), rows, 0)
    scales = quantizer.scales(jnp.abs(rows).max(0, keepdims=True))
    return quantizer.operand(rows, scales), layout.flatten(scales, width)

  lefts, of_lefts = zip(*(split(x, shape[1]) for x in xs), strict=True)
  rights, of_rights = zip(*(split(y, shape[2]) for y in ys), strict=True)
  sums = kernels.weight_gradients(list(lefts), list(rights), plan, shape)
  return [
    [(sums[i][j] * left.T * right).astype(xs[0].dtype) for j, right in enumerate(of_rights)]
    for i, left in enumerate(of_lefts)
  ]


def _forward(kernels: Kernels, *args: Any) -> tuple[list[Array], Any]:
  xs, weights, plan, _, _, stacks = args
  return _matmul(kernels, *args), (xs, weights, plan, stacks)


def _backward(kernels: Kernels, _: Any, transposed: bool, saved: Any, grads: list[Array]) -> Any:
  xs, weights, plan, stacks = saved
  shape = weights[0][0].shape
  if transposed:
    weight_grads = _columns(_weight_gradients(kernels, grads, xs, plan, shape))
  else:
    weight_grads = _weight_gradients(kernels, xs, grads, plan, shape)
  if kernels.runs_one_at_a_time:
    # Computing the weight gradients first frees each row buffer before the next is allocated, and
    # lets their reduce-scatter overlap the matmul below.
    weight_grads, grads = jax.lax.optimization_barrier((weight_grads, grads))
  row_shape, stacks = xs[0].shape[1:], _columns(stacks)
  x_grads = _matmul(kernels, grads, _columns(weights), plan, row_shape, not transposed, stacks)
  return x_grads, weight_grads, None, None


def _columns(rows: Blocks) -> Blocks:
  return [list(column) for column in zip(*rows, strict=True)]


# `grouped_matmul(kernels, ...)` is `kernels.matmul(...)` with gradients. Pass the matrices that
# share an input in one call, so that the input's gradient is summed as it is computed.
grouped_matmul = jax.custom_vjp(_matmul, nondiff_argnums=(0, 4, 5))
grouped_matmul.defvjp(_forward, _backward)
