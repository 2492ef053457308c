"""Matmuls that keep to their dtype on every device.

A TPU rounds a float32 operand to bfloat16 unless told otherwise. A GPU multiplies in float32 as
soon as one operand is, at a fifteenth of the speed, or else rounds to TF32.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels import backend


def true_float32(target: backend.Backend) -> contextlib.AbstractContextManager[Any]:
  """Keeps a GPU from using TF32 in this block, unless the user has set JAX's own default."""
  if target.name != 'gpu' or jax.config.values['jax_default_matmul_precision']:
    return contextlib.nullcontext()
  return jax.default_matmul_precision('highest')


def product(multiply: Callable[..., Array], left: Array, right: Array) -> Array:
  """`multiply(left, right)` in float32. Its gradients' matmuls keep the operands' dtype too.

  `multiply` takes `preferred_element_type`, as `jnp.matmul` and a partial `jnp.einsum` do.
  """
  if _is_bfloat16_on_gpu(left.dtype):
    return _product(multiply, left, right)
  if backend.current().name == 'cpu':  # XLA lacks some batched bfloat16 products there.
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
  return multiply(left, right, preferred_element_type=jnp.float32)


def einsum(subscripts: str, left: Array, right: Array) -> Array:
  """`product` for an einsum."""
  return product(functools.partial(jnp.einsum, subscripts), left, right)


def precise_matmul(left: Array, right: Array, dtype: Any, precision: jax.lax.Precision) -> Array:
  """left @ right of float32 arrays for which bfloat16 is too coarse, in a model of `dtype`."""
  if _is_bfloat16_on_gpu(dtype):
    return _split_matmul(left, jnp.broadcast_to(right, (*left.shape[:-2], *right.shape[-2:])))
  return jnp.matmul(left, right, precision=precision)


def _is_bfloat16_on_gpu(dtype: Any) -> bool:
  return dtype == jnp.bfloat16 and backend.current().name == 'gpu'


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _product(multiply: Callable[..., Array], left: Array, right: Array) -> Array:
  return multiply(left, right, preferred_element_type=jnp.float32)


@_product.defjvp
def _product_jvp(multiply: Callable[..., Array], operands: Any, tangents: Any) -> Any:
  # The cast's transpose rounds the result's gradient before it meets an operand.
  tangent = jax.jvp(multiply, operands, tangents)[1].astype(jnp.float32)
  return _product(multiply, *operands), tangent


def _by_parts(left: Array, right: Array) -> Array:
  """A matmul good to 16 bits, from each operand's high and low bfloat16 parts, less low · low."""

  def parts(x: Array) -> tuple[Array, Array]:
    high = jax.lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)  # XLA may drop a cast.
    return high.astype(jnp.bfloat16), (x - high).astype(jnp.bfloat16)

  (left_high, left_low), (right_high, right_low) = parts(left), parts(right)
  return jnp.matmul(
    jnp.concatenate([left_high, left_high, left_low], axis=-1),
    jnp.concatenate([right_high, right_low, right_high], axis=-2),
    preferred_element_type=jnp.float32,
  )


_split_matmul = jax.custom_vjp(_by_parts)
_split_matmul.defvjp(
  lambda left, right: (_by_parts(left, right), (left, right)),
  lambda saved, grad: (_by_parts(grad, saved[1].mT), _by_parts(saved[0].mT, grad)),
)
