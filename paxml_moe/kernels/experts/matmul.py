"""The grouped matmul with its gradients."""

import jax
from jax import Array

from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.plan import Plan
from paxml_moe.kernels.experts.portable import Kernels


def grouped_matmul(
  kernels: Kernels,
  xs: list[Array],
  weights: list[list[Array]],
  plan: Plan,
  row_shape: layout.RowShape,
  transposed: bool = False,
) -> list[Array]:
  """`Kernels.matmul`, with gradients.

  Matrices that share an input go in one call, so that its gradient is summed as it is computed.
  """
  return _matmul((kernels, row_shape, transposed), (xs, weights), plan)


_Settings = tuple[Kernels, layout.RowShape, bool]
_Operands = tuple[list[Array], list[list[Array]]]


def _forward(settings: _Settings, operands: _Operands, plan: Plan) -> list[Array]:
  kernels, row_shape, transposed = settings
  return kernels.matmul(*operands, plan, row_shape, transposed)


def _backward(
  settings: _Settings, saved: tuple[_Operands, Plan], grads: list[Array]
) -> tuple[_Operands, None]:
  kernels, _, transposed = settings
  (xs, weights), plan = saved

  def weight_grad(x: Array, grad: Array) -> Array:
    left, right = (grad, x) if transposed else (x, grad)
    return kernels.outer_product(left, right, plan, weights[0][0].shape)

  columns = list(zip(*weights, strict=True))
  x_grads = kernels.matmul(grads, columns, plan, xs[0].shape[1:], not transposed)
  return (x_grads, [[weight_grad(x, grad) for grad in grads] for x in xs]), None


_matmul = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_matmul.defvjp(lambda settings, *inputs: (_forward(settings, *inputs), inputs), _backward)
