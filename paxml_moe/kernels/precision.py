"""Matmuls with the same precision on every kind of device.

By default a TPU rounds float32 operands to bfloat16. A GPU rounds them to TF32 or, if that is
turned off, runs any matmul with a float32 operand at a fifteenth of bfloat16's speed.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels import backend, derivatives

# The `precision` for a bfloat16 matmul inside a gradient of `derivatives.with_gradients`. JAX loses
# the operands' dtypes when it transposes such a gradient, so the matmul must name its algorithm.
# Use it only there: XLA drops the op name of a matmul that names an algorithm.
TRANSPOSABLE = jax.lax.DotAlgorithmPreset.BF16_BF16_F32


def true_float32(target: backend.Backend) -> contextlib.AbstractContextManager[Any]:
  """Keeps a GPU from using TF32 in this block, unless the user has set JAX's own default."""
  if target.name != 'gpu' or jax.config.values['jax_default_matmul_precision']:
    return contextlib.nullcontext()
  return jax.default_matmul_precision('highest')


def product(multiply: Callable[..., Array], left: Array, right: Array) -> Array:
  """`multiply(left, right)` with a float32 result. Backward matmuls keep the operands' dtype.

  `multiply` takes `preferred_element_type`, as `jnp.matmul` and a partial `jnp.einsum` do.
  """
  if is_bfloat16_on_gpu(left.dtype):
    return _product(multiply, left, right)
  if backend.current().name == 'cpu':  # XLA on a CPU lacks some batched bfloat16 matmuls.
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
  return multiply(left, right, preferred_element_type=jnp.float32)


def einsum(subscripts: str, left: Array, right: Array) -> Array:
  """An einsum with a float32 result, whose backward matmuls keep the operands' dtype."""
  return product(functools.partial(jnp.einsum, subscripts), left, right)


def matmul_in(dtype: Any, left: Array, right: Array) -> Array:
  """left @ right in float32, of operands that are rounded to `dtype` and no further."""
  exact = jax.lax.Precision.HIGHEST if dtype == jnp.float32 else None
  multiply = functools.partial(jnp.matmul, precision=exact)
  return product(multiply, left.astype(dtype), right.astype(dtype))


def precise_matmul(left: Array, right: Array, dtype: Any, precision: jax.lax.Precision) -> Array:
  """left @ right of float32 arrays for which bfloat16 is too coarse, in a model of `dtype`."""
  if is_bfloat16_on_gpu(dtype):
    return _split_matmul(left, jnp.broadcast_to(right, (*left.shape[:-2], *right.shape[-2:])))
  return jnp.matmul(left, right, precision=precision)


def widened(x: Any) -> Any:
  """x in float32 if it is floating point, and otherwise unchanged."""
  return x.astype(jnp.float32) if jnp.issubdtype(x.dtype, jnp.floating) else x


def is_bfloat16_on_gpu(dtype: Any) -> bool:
  return dtype == jnp.bfloat16 and backend.current().name == 'gpu'


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(multiply: Callable[..., Array], left: Array, right: Array) -> Array:
  return multiply(left, right, preferred_element_type=jnp.float32)


@_product.defjvp
def _product_jvp(multiply: Callable[..., Array], operands: Any, tangents: Any) -> Any:
  # Transposed, this cast rounds the cotangent to bfloat16, so the backward matmuls run in bfloat16.
  tangent = jax.jvp(multiply, operands, tangents)[1].astype(jnp.float32)
  return _product(multiply, *operands), tangent


def _parts(x: Array, count: int) -> list[Array]:
  """At most `count` bfloat16 arrays that add up to x, largest first. Three hold all of float32."""
  if x.dtype == jnp.bfloat16 or count == 1:
    return [x.astype(jnp.bfloat16)]
  # Round with `reduce_precision`, since XLA could optimize away a round trip through `astype`.
  high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)
  return [high.astype(jnp.bfloat16), *_parts(x - high, count - 1)]


def einsum_by_parts(subscripts: str, left: Array, right: Array, precision: Any = None) -> Array:
  """A float32 einsum on tensor cores, as a sum of products of its operands' bfloat16 parts.

  The parts of `right` lie side by side along its last axis, which must be the result's last too.
  """
  terms = []
  for rank, part in enumerate(_parts(left, 3)):
    # Each bfloat16 term of an operand is about 2^-8 of the one before. Skip the products of terms
    # that are too small to affect a float32 result.
    others = _parts(right, 3)[: 3 - rank]
    products = jnp.einsum(
      subscripts,
      part,
      jnp.concatenate(others, axis=-1),
      precision=precision,
      preferred_element_type=jnp.float32,
    )
    terms += jnp.split(products, len(others), axis=-1)
  return functools.reduce(jnp.add, reversed(terms))


def matmul_by_parts(
  left: Array, right: Array, dtype: Any = jnp.float32, precision: Any = None
) -> Array:
  """A matmul accurate to 16 bits, as bfloat16 products: high·high + high·low + low·high."""
  (left_high, *left_low), (right_high, *right_low) = _parts(left, 2), _parts(right, 2)
  return jnp.matmul(
    jnp.concatenate([left_high, *[left_high for _ in right_low], *left_low], axis=-1),
    jnp.concatenate([right_high, *right_low, *[right_high for _ in left_low]], axis=-2),
    precision=precision,
    preferred_element_type=dtype,
  )


_split_matmul = derivatives.with_reverse_gradients(
  lambda left, right: matmul_by_parts(left, right),
  lambda left, right, grad: matmul_by_parts(grad, right.mT),
  lambda left, right, grad: matmul_by_parts(left.mT, grad),
)
