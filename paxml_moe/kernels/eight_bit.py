"""Matmuls whose operands are quantized to 8 bits, with a dynamic scale for each row and column."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from paxml_moe.errors import UserError
from paxml_moe.hardware import chips
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.derivatives import last_derivative
from paxml_moe.kernels.paths import Path, Use

DTYPES = ('float8_e4m3fn', 'int8')
_MOST_INT8_TERMS = 2**31 // 127**2


@dataclasses.dataclass(frozen=True)
class Rounding:
  """Quantizes to one of `DTYPES`. If `is_emulated`, the results are multiplied in float32."""

  dtype: str
  is_emulated: bool

  @classmethod
  def on(cls, target: Backend, dtype: str) -> 'Rounding':
    return cls(dtype, is_emulated=target.name == 'cpu')

  def scales(self, *bounds: Array) -> Array:
    """The scales that put the largest of `bounds` at the end of the range. A NaN stays a NaN."""
    bound = functools.reduce(jnp.maximum, bounds).astype(jnp.float32)
    return jnp.maximum(bound / self._largest, jnp.finfo(jnp.float32).tiny)

  def values(self, x: Array, scales: Array) -> Array:
    x = last_derivative('MATMUL_DTYPE', x)
    x = jnp.clip(x.astype(jnp.float32) / scales, -self._largest, self._largest)
    x = (jnp.round(x) if self.dtype == 'int8' else x).astype(self.dtype)
    return x.astype(jnp.float32) if self.is_emulated else x

  def check_terms(self, count: int) -> None:
    if self.dtype == 'int8' and not self.is_emulated and count > _MOST_INT8_TERMS:
      raise UserError(
        f'MATMUL_DTYPE=int8 can sum {_MOST_INT8_TERMS:,} products in 32 bits, not {count:,}. '
        'Give a device fewer tokens at a time, as by GRADIENT_ACCUMULATION_STEPS.'
      )

  def einsum(self, multiply: Callable[..., Array], subscripts: str, *operands: Array) -> Array:
    """`multiply(subscripts, left, right)`, each scaled over the dimensions that are summed."""
    inputs, result = subscripts.split('->')
    values, factors, dtype = [], [], operands[0].dtype
    for letters, x in zip(inputs.split(','), operands, strict=True):
      summed = [dim for dim, letter in enumerate(letters) if letter not in result]
      self.check_terms(math.prod(x.shape[dim] for dim in summed))
      scales = self.scales(jnp.abs(x).max(summed, keepdims=True))
      values.append(self.values(x, scales))
      factors.append(_lined_up(scales.squeeze(summed), letters, result))
    # Sums of floats can leave the matmul in the operands' own dtype, which has the range for them.
    accumulator = dtype if values[0].dtype == jnp.float8_e4m3fn else sum_dtype(values[0].dtype)
    sums = multiply(subscripts, *values, preferred_element_type=accumulator)
    return (sums.astype(jnp.float32) * factors[0] * factors[1]).astype(dtype)

  @property
  def _largest(self) -> float:
    return 127.0 if self.dtype == 'int8' else float(jnp.finfo(self.dtype).max)


def sum_dtype(operands: Any) -> Any:
  """The dtype in which a matmul accumulates the products of such operands."""
  return jnp.int32 if operands == jnp.int8 else jnp.float32


def result_dtype(operands: Any) -> Any:
  """The dtype of a matmul's result: that of its operands, or bfloat16 if they have 8 bits."""
  return jnp.dtype(jnp.bfloat16 if jnp.dtype(operands).itemsize == 1 else operands)


def obstacle(target: Backend, dtype: str) -> str | None:
  """Why these devices gain nothing from this dtype. A chip that we do not know is given it."""
  chip = chips.of_kind(target.device_kind)
  if chip is None or dtype in chip.fast_dtypes:
    return None
  return f'the {chip.name} has no faster {dtype} matmuls'


def describe(rounding: Rounding) -> str:
  emulated = ', which a CPU multiplies in float32 with no gain in speed'
  return f'operands rounded to {rounding.dtype}{emulated * rounding.is_emulated}'


@dataclasses.dataclass(frozen=True)
class DenseUse(Use):
  """Dense matmuls that are to take `dtype`. The path's code is a `Rounding`, or None."""

  dtype: str

  def path(self, target: Backend) -> Path:
    if reason := obstacle(target, self.dtype):
      return Path('dense matmuls', f'not in {self.dtype}', obstacle=reason)
    rounding = Rounding.on(target, self.dtype)
    return Path('dense matmuls', describe(rounding), rounding)


def _lined_up(scales: Array, letters: Sequence[str], result: str) -> Array:
  """Reshapes scales over those of `letters` that the result has, to broadcast against it."""
  kept = [letter for letter in letters if letter in result]
  scales = scales.transpose([kept.index(letter) for letter in result if letter in kept])
  return jnp.expand_dims(scales, [dim for dim, letter in enumerate(result) if letter not in kept])
