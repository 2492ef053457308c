"""The grouped matmul with its gradients."""

import functools
from collections.abc import Sequence

import jax
from jax import Array

from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.plan import Plan
from paxml_moe.kernels.experts.portable import Kernels

_Inputs = tuple[list[Array], list[list[Array]], Plan]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def grouped_matmul(
  kernels: Kernels,
  row_shape: layout.RowShape,
  xs: list[Array],
  weights: list[list[Array]],
  plan: Plan,
) -> list[Array]:
  """Result j [R, *row_shape] is the sum of xs[i] [R, ...] times weights[i][j] [G, in, out].

  Matrices that share an input go in one call, so that its gradient is summed as it is computed.
  """
  return kernels.matmul(xs, weights, plan, row_shape, transposed=False)


def _forward(
  kernels: Kernels,
  row_shape: layout.RowShape,
  xs: list[Array],
  weights: list[list[Array]],
  plan: Plan,
) -> tuple[list[Array], _Inputs]:
  return kernels.matmul(xs, weights, plan, row_shape, transposed=False), (xs, weights, plan)


def _backward(
  kernels: Kernels, _: layout.RowShape, inputs: _Inputs, grads: Sequence[Array]
) -> tuple[list[Array], list[list[Array]], None]:
  xs, weights, plan = inputs
  columns = list(zip(*weights, strict=True))
  x_grads = kernels.matmul(grads, columns, plan, xs[0].shape[1:], transposed=True)
  shape = weights[0][0].shape
  return x_grads, [[kernels.outer_product(x, y, plan, shape) for y in grads] for x in xs], None


grouped_matmul.defvjp(_forward, _backward)
