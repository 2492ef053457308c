"""A hyper-connection on a Hopper GPU, with a backward pass that writes each gradient once.

A stream has four uses: the projection, the norm, the branch's input and the new streams. Left to
autodiff, each use adds its own term to the stream's gradient in memory. Here `_read`'s backward
pass computes all four terms in one kernel, and `_write`'s only hands it the factors of the last.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels.mhc import stream_kernels, token_kernels
from paxml_moe.kernels.mhc.gates import Gates, Weights
from paxml_moe.kernels.mhc.tokens import MATRIX_AXES, on_each_device, weighted_sum

_ROW_UNIT = 32  # The kernels take a projection whose rows are padded to a multiple of this.


class _Link(NamedTuple):
  """What `_read` passes to `_write`, and to nothing else.

  Its cotangent is the streams' gradient in factored form: `values` holds the gradients of the new
  streams, and `matrix` the matrix that has yet to multiply them.
  """

  values: tuple[Array, ...]
  matrix: Array  # [k², B, T]. In the forward pass it is zero, and unused.


def connect(
  gates: Gates,
  values: Sequence[Array],
  weights: Weights,
  mixing: Callable[[Array], Array],
  branch: Callable[[Array], Array],
) -> tuple[tuple[Array, ...], Array]:
  """`fallback.connect`, for bfloat16 streams."""
  kernel, scale, bias = weights
  affine = jnp.concatenate([scale, bias]).astype(jnp.float32)
  x, post, logits, link = _read(gates, tuple(values), kernel, affine)
  matrix = mixing(logits)
  flat = sharding.reshape(matrix, link.matrix.shape, (None, *TOKEN_AXES)).astype(jnp.float32)
  return _write(link, branch(x), flat, post), matrix


def sinkhorn(rate: int, iterations: int, epsilon: float, logits: Array) -> Array:
  """`fallback.sinkhorn`, in one launch for each pass."""

  def run(kernel: Callable[..., Array], *arrays: Array) -> Array:
    def local(_: Any, arrays: Sequence[Array], __: Any) -> Any:
      return (), kernel(rate, iterations, epsilon, *arrays)

    return on_each_device(local, (), arrays)[1]

  op = jax.custom_vjp(lambda logits: run(token_kernels.sinkhorn, logits))
  op.defvjp(
    lambda logits: (run(token_kernels.sinkhorn, logits), logits),
    lambda logits, grad: (run(token_kernels.sinkhorn_gradient, logits, grad),),
  )
  matrices = op(logits.astype(jnp.float32))
  return sharding.reshape(matrices, (rate, rate, *logits.shape[1:]), MATRIX_AXES)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _read(gates: Gates, *arguments: Any) -> tuple[Array, Array, Array, _Link]:
  """The branch's input, the weights for writing its output, and the matrix's logits."""
  return _read_forward(gates, *arguments)[0]


def _read_forward(gates: Gates, values: Any, kernel: Array, affine: Array) -> Any:
  def project(values: Any, _: Any, weights: Any) -> Any:
    return (), stream_kernels.project(gates, values, *weights)

  weights = jnp.pad(kernel, ((0, -len(kernel) % _ROW_UNIT), (0, 0))), affine
  _, (pre, post, logits, sums) = on_each_device(project, values, (), weights)
  unused = sharding.zeros((gates.rate**2, *pre.shape[1:]), jnp.float32, (None, *TOKEN_AXES))
  x = _stored(weighted_sum(pre, values))
  return (x, post, logits, _Link(values, unused)), (values, weights, pre, sums)


def _read_backward(gates: Gates, saved: Any, grads: Any) -> Any:
  (values, weights, pre, sums), (d_x, d_post, d_logits, link) = saved, grads
  d_x = _stored(d_x)
  d_pre = [(d_x.astype(jnp.float32) * value).sum(-1)[None] for value in values]

  def gradients(streams: Any, coefficients: Any, weights: Any) -> Any:
    (kernel, affine), (matrix, pre, sums, grads) = weights, coefficients
    d_projected, d_squares, d_affine = token_kernels.gate_gradients(
      gates, len(kernel), sums, grads, affine
    )
    shares = matrix, pre, d_squares
    d_values = stream_kernels.stream_gradients(*streams, shares, d_projected, kernel)
    return tuple(d_values), (d_projected, d_affine)

  streams = values, (*link.values, d_x)
  coefficients = link.matrix, pre, sums, (*d_pre, d_post, d_logits)
  d_values, (d_projected, d_affine) = on_each_device(gradients, streams, coefficients, weights)
  parts = [sharding.einsum('mbt,btd->md', d_projected, value, out=()) for value in values]
  d_kernel = jnp.concatenate(parts, axis=1)[: len(sums) - 1]
  return d_values, d_kernel, _stored(d_affine.sum((1, 2)))


_read.defvjp(_read_forward, _read_backward)


@jax.custom_vjp
def _write(link: _Link, y: Array, matrix: Array, post: Array) -> tuple[Array, ...]:
  """out[j] = Σ_i matrix[i·k + j]·values[i] + post[j]·y."""
  rate, sources = len(post), (*link.values, _stored(y))
  # If the rows of `matrix` are sliced one at a time, XLA gives each slice a launch of its own.
  columns = [jnp.concatenate([matrix[at::rate], post[at : at + 1]]) for at in range(rate)]
  return _stored(tuple(weighted_sum(column, sources) for column in columns))


def _write_backward(saved: Any, grads: tuple[Array, ...]) -> Any:
  def gradients(streams: Any, post: Array, _: Any) -> Any:
    d_y, *d_coefficients = stream_kernels.write_gradients(*streams, post)
    return d_y, d_coefficients

  link, y, matrix, post = saved
  d_y, d_coefficients = on_each_device(gradients, (link.values, y, grads), post)
  return _Link(grads, matrix), d_y, *d_coefficients


_write.defvjp(lambda *arguments: (_write.fun(*arguments), arguments), _write_backward)


def _stored(arrays: Any) -> Any:
  """Makes XLA compute these once. It would keep float32 copies of them, or redo them per use."""
  return jax.lax.optimization_barrier(arrays)
