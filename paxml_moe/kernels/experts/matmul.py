"""The grouped matmul with its gradients."""

from typing import Any

import jax
from jax import Array

from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.plain import Kernels
from paxml_moe.kernels.experts.plan import Plan
from paxml_moe.kernels.experts.rounded import Rounded
from paxml_moe.kernels.experts.tiles import Blocks


def grouped_matmul(
  kernels: Kernels,
  xs: list[Array],
  weights: Blocks,
  plan: Plan,
  row_shape: layout.RowShape,
  transposed: bool = False,
) -> list[Array]:
  """`Kernels.matmul`, with gradients.

  Matrices that share an input go in one call, so that its gradient is summed as it is computed.
  """
  return _matmul((kernels, row_shape, transposed), xs, weights, plan)


_Settings = tuple[Kernels, layout.RowShape, bool]


def _products(kernels: Kernels) -> Kernels | Rounded:
  return Rounded(kernels, kernels.rounding) if kernels.rounding else kernels


def _forward(settings: _Settings, xs: list[Array], weights: Blocks, plan: Plan) -> list[Array]:
  kernels, row_shape, transposed = settings
  return _products(kernels).matmul(xs, weights, plan, row_shape, transposed)


def _backward(
  settings: _Settings, saved: tuple[list[Array], Blocks, Plan], grads: list[Array]
) -> Any:
  kernels, _, transposed = settings
  xs, weights, plan = saved
  shape = weights[0][0].shape
  if transposed:
    weight_grads = _columns(_products(kernels).outer_products(grads, xs, plan, shape))
  else:
    weight_grads = _products(kernels).outer_products(xs, grads, plan, shape)
  if kernels.runs_one_at_a_time:
    # Each buffer of rows is then freed before the next is made, and while the weights' gradients
    # travel there is a matmul to do.
    weight_grads, grads = jax.lax.optimization_barrier((weight_grads, grads))
  x_grads = _products(kernels).matmul(
    grads, _columns(weights), plan, xs[0].shape[1:], not transposed
  )
  return x_grads, weight_grads, None


def _columns(rows: Blocks) -> Blocks:
  return [list(column) for column in zip(*rows, strict=True)]


_matmul = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_matmul.defvjp(lambda settings, *inputs: (_forward(settings, *inputs), inputs), _backward)
