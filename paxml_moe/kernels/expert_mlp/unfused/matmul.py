"""The grouped matmul of any `Kernels`, with its gradients, and with 8-bit operands if asked."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.layout import RowShape
from paxml_moe.kernels.expert_mlp.routing import SortPlan
from paxml_moe.kernels.expert_mlp.unfused.xla import Blocks, Kernels
from paxml_moe.kernels.quantization import Quantizer


@dataclasses.dataclass(frozen=True)
class _QuantizedMatmuls:
  """Quantizes the operands of the kernels' matmuls, and rescales the results."""

  kernels: Kernels
  quantizer: Quantizer

  def matmul(
    self, xs: list[Array], weights: Blocks, plan: SortPlan, row_shape: RowShape, transposed: bool
  ) -> list[Array]:
    """With a scale for each row, and for each column of each expert's matrix.

    Blocks whose products are summed must share their scales.
    """
    quantizer, inner = self.quantizer, 2 if transposed else 1
    quantizer.check_terms(weights[0][0].shape[inner])
    of_rows = quantizer.scales(*(jnp.abs(x).max(range(1, x.ndim)) for x in xs))
    of_columns = [
      quantizer.scales(*(jnp.abs(weight).max(inner) for weight in column))
      for column in zip(*weights, strict=True)
    ]
    rows = [quantizer.operand(x, layout.per_row(of_rows, x)) for x in xs]
    matrices = [
      [
        quantizer.operand(weight, jnp.expand_dims(scales, inner))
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

  def weight_gradients(
    self, xs: list[Array], ys: list[Array], plan: SortPlan, shape: tuple[int, ...]
  ) -> Blocks:
    """With a scale for each column of xs and ys, shared by all experts."""
    self.quantizer.check_terms(plan.tile)

    def split(rows: Array, width: int) -> tuple[Array, Array]:
      # Unused tiles are uninitialized, and must not affect the scales.
      rows = jnp.where(layout.per_row(plan.has_token, rows), rows, 0)
      scales = self.quantizer.scales(jnp.abs(rows).max(0, keepdims=True))
      return self.quantizer.operand(rows, scales), layout.flatten(scales, width)

    lefts, rights = [split(x, shape[1]) for x in xs], [split(y, shape[2]) for y in ys]
    sums = self.kernels.weight_gradients([x for x, _ in lefts], [y for y, _ in rights], plan, shape)
    return [
      [
        (total * left.T * right).astype(xs[0].dtype)
        for total, (_, right) in zip(row, rights, strict=True)
      ]
      for row, (_, left) in zip(sums, lefts, strict=True)
    ]


def _products(kernels: Kernels) -> Kernels | _QuantizedMatmuls:
  return _QuantizedMatmuls(kernels, kernels.quantizer) if kernels.quantizer else kernels


def _matmul(kernels: Kernels, *arguments: Any) -> list[Array]:
  return _products(kernels).matmul(*arguments)


def _backward(kernels: Kernels, _: Any, transposed: bool, saved: Any, grads: list[Array]) -> Any:
  xs, weights, plan = saved
  shape, products = weights[0][0].shape, _products(kernels)
  if transposed:
    weight_grads = _columns(products.weight_gradients(grads, xs, plan, shape))
  else:
    weight_grads = products.weight_gradients(xs, grads, plan, shape)
  if kernels.runs_one_at_a_time:
    # Computing the weight gradients first frees each row buffer before the next is allocated, and
    # lets their reduce-scatter overlap the matmul below.
    weight_grads, grads = jax.lax.optimization_barrier((weight_grads, grads))
  x_grads = products.matmul(grads, _columns(weights), plan, xs[0].shape[1:], not transposed)
  return x_grads, weight_grads, None


def _columns(rows: Blocks) -> Blocks:
  return [list(column) for column in zip(*rows, strict=True)]


# `grouped_matmul(kernels, ...)` is `kernels.matmul(...)` with gradients. Pass the matrices that
# share an input in one call, so that the input's gradient is summed as it is computed.
grouped_matmul = jax.custom_vjp(_matmul, nondiff_argnums=(0, 4, 5))
grouped_matmul.defvjp(lambda kernels, *args: (_matmul(kernels, *args), args[:3]), _backward)
