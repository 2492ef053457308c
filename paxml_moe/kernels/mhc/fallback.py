"""mHC in plain JAX, for any device."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import precision
from paxml_moe.kernels.mhc.gates import Gates, Weights
from paxml_moe.kernels.mhc.tokens import MATRIX_AXES, total, weighted_sum


def connect(
  gates: Gates,
  values: Sequence[Array],
  weights: Weights,
  mixing: Callable[[Array], Array],
  branch: Callable[[Array], Array],
) -> tuple[tuple[Array, ...], Array]:
  """Returns the k new streams, and the matrix [k, k, B, T] that mixed them.

  Args:
    gates: The sizes and epsilons.
    values: The k streams.
    weights: The projection to M logits, and three scales and M biases.
    mixing: Maps logits [M - 2k, B, T] to the matrix.
    branch: The sub-layer, from [B, T, D] to the same.
  """
  pre, post, logits = _logits(gates, values, weights)
  matrix = mixing(logits)
  sources = (*values, branch(_read(gates, values, pre)))
  shares = jnp.concatenate([matrix, 2 * jax.nn.sigmoid(post)[None]])
  return tuple(weighted_sum(column, sources) for column in jnp.unstack(shares, axis=1)), matrix


def read(gates: Gates, values: Sequence[Array], weights: Weights) -> Array:
  """What `connect` gives its branch, from the weights of only those k logits."""
  return _read(gates, values, *_logits(gates, values, weights))


def sinkhorn(rate: int, iterations: int, epsilon: float, logits: Array) -> Array:
  """Logits [k², B, T] to doubly stochastic matrices [k, k, B, T]."""
  logits = sharding.reshape(logits, (rate, rate, *logits.shape[1:]), MATRIX_AXES)
  matrix = jax.nn.softmax(logits, axis=1) + epsilon
  matrix /= matrix.sum(0) + epsilon

  # Sinkhorn's loop carries only the k x k matrix's row and column divisors: 2k values, not k².
  @functools.partial(jax.checkpoint, prevent_cse=False)
  def iterate(_: int, divisors: tuple[Array, Array]) -> tuple[Array, Array]:
    rows, columns = divisors
    rows = _divided_sums(matrix, columns, 1) + epsilon * rows
    return rows, _divided_sums(matrix, rows, 0) + epsilon * columns

  ones = jnp.ones_like(matrix[0])
  rows, columns = jax.lax.fori_loop(1, iterations, iterate, (ones, ones))
  return matrix / rows[:, None] / columns


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _divided_sums(matrix: Array, divisors: Array, axis: int) -> Array:
  """Divides a matrix [k, k, B, T] by [k, B, T] along `axis`, and sums along it."""
  return total(map(operator.mul, jnp.unstack(matrix, axis=axis), jnp.unstack(1 / divisors)))


@_divided_sums.defjvp
def _divided_sums_jvp(axis: int, operands: Any, tangents: Any) -> tuple[Array, Array]:
  """A JVP arranged so that JAX transposes its sums into broadcasts in the backward pass."""
  (matrix, divisors), (matrix_tangent, divisors_tangent) = operands, tangents
  # This division stops XLA from fusing Sinkhorn's row and column steps. Fused, they are far slower
  # on a CPU.
  factors_tangent = -divisors_tangent / jnp.square(divisors)
  lines = jnp.unstack(matrix, axis=1 - axis)
  by_divisors = jnp.stack([(line * factors_tangent).sum(0) for line in lines])
  by_matrix = (matrix_tangent * jnp.expand_dims(1 / divisors, 1 - axis)).sum(axis)
  return _divided_sums(matrix, divisors, axis), by_divisors + by_matrix


def _logits(gates: Gates, values: Sequence[Array], weights: Weights) -> list[Array]:
  """Float32 logits [n, B, T] for each scale. n is k for all but the last."""
  kernel, scale, bias = weights
  # The RMS norm is applied after the matmul, which is equivalent and avoids copying the streams.
  multiply = functools.partial(sharding.einsum, 'btd,md->btm', out=TOKEN_AXES)
  project = functools.partial(precision.product, multiply)
  projected = total(map(project, values, jnp.split(kernel, len(values), axis=1)))
  mean_square = total(map(_sum_of_squares, values)) / kernel.shape[1]
  normed = jnp.moveaxis(projected, -1, 0) * jax.lax.rsqrt(mean_square + gates.norm_epsilon)

  ends = [group * gates.rate for group in range(1, len(scale))]
  maps = zip(jnp.unstack(scale), jnp.split(normed, ends), jnp.split(bias, ends), strict=True)
  return [alpha * dynamic + static[:, None, None] for alpha, dynamic, static in maps]


def _read(gates: Gates, values: Sequence[Array], logits: Array) -> Array:
  return weighted_sum(jax.nn.sigmoid(logits) + gates.epsilon, values)


@functools.partial(jax.checkpoint, prevent_cse=False)  # Saves no float32 copy of the stream.
def _sum_of_squares(value: Array) -> Array:
  value = value.astype(jnp.float32)
  return (value * value).sum(-1)  # `jnp.square` would save 2 * value for the backward pass too.
