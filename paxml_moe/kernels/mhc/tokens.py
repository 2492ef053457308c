"""Lays out and sums mHC's streams and coefficients. Every token is treated alone."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.context import HIDDEN_AXES, TOKEN_AXES

MATRIX_AXES = (None, None, *TOKEN_AXES)  # Of the matrices [k, k, B, T] that mix the streams.
TOKEN_UNIT = 128  # The kernels take a multiple of this many tokens.


def on_each_device(
  kernel: Callable[..., Any], streams: Any, coefficients: Any, weights: Any = ()
) -> tuple[Any, Any]:
  """Calls `kernel(streams, coefficients, weights)` on each device's N tokens, padded with zeros.

  Args:
    kernel: Takes streams as [N, D] and coefficients as [n, N], and returns a tree of each.
    streams: A tree of arrays [B, T, D].
    coefficients: A tree of arrays [n, B, T].
    weights: A tree of arrays that every device gets whole.

  Returns:
    The kernel's streams as [B, T, D], and its coefficients as [n, B, T].
  """

  def local(streams: Any, coefficients: Any, weights: Any) -> tuple[Any, Any]:
    some_streams, some_coefficients = map(jax.tree.leaves, (streams, coefficients))
    batch, length = some_streams[0].shape[:2] if some_streams else some_coefficients[0].shape[1:]
    count = batch * length
    padding = (0, -count % TOKEN_UNIT)
    streams, coefficients = kernel(
      jax.tree.map(lambda x: jnp.pad(x.reshape(count, -1), (padding, (0, 0))), streams),
      jax.tree.map(lambda x: jnp.pad(x.reshape(-1, count), ((0, 0), padding)), coefficients),
      weights,
    )
    return (
      jax.tree.map(lambda x: x[:count].reshape(batch, length, -1), streams),
      jax.tree.map(lambda x: x[:, :count].reshape(-1, batch, length), coefficients),
    )

  axes: list[Any] = [HIDDEN_AXES, (None, *TOKEN_AXES)]
  return sharding.per_shard(local, [*axes, None], axes)(streams, coefficients, weights)


# Autodiff would save a float32 copy of each bfloat16 array, for each sum that it is part of.
@functools.partial(jax.checkpoint, prevent_cse=False)
def weighted_sum(weights: Array, values: Sequence[Array]) -> Array:
  """Sums n arrays [B, T, D] with the weights [n, B, T], accumulating in float32."""
  terms = map(operator.mul, jnp.unstack(weights[..., None]), values)
  return total(terms).astype(values[0].dtype)


def total(terms: Iterable[Array]) -> Array:
  return functools.reduce(operator.add, terms)
