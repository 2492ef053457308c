"""The matmul of a dense layer, with control over its gradients' sharding and precision."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import backend, derivatives, op_spec, precision
from paxml_moe.kernels.quantization import DenseSpec, Quantizer
from paxml_moe.sharding import Axes, Stored, storage
from paxml_moe.sharding.axes import as_spec, split_by


def project(
  subscripts: str,
  x: Array,
  weight: Stored,
  gathered: Array,
  dtype: str | None,
  exact_in: Any = None,
) -> Array:
  """An einsum of x [B, T, ...] and a weight, such as 'bti,imn->btmn'.

  Args:
    subscripts: The result's dimensions have the logical axes that they have in the weight.
    x: The tokens.
    weight: With its FSDP sharding. Its gradient is explicitly reduce-scattered to that sharding.
    gathered: The weight after its FSDP all-gather.
    dtype: An 8-bit dtype for the forward matmul and both backward matmuls, or None.
    exact_in: For x [B, T, D] and a float32 weight [D, E]: the dtype of the model's activations,
      to ask for a float32 result with float32's accuracy whatever that dtype is.
  """
  quantizer = op_spec.select(DenseSpec(dtype)).code if dtype else None
  exact = exact_in is not None
  # For one token in each sequence, splitting the operands would take longer than the matmul.
  in_bfloat16_parts = exact and precision.is_bfloat16_on_gpu(exact_in) and x.shape[1] > 1
  if exact and not in_bfloat16_parts:
    x = x.astype(jnp.float32)
  product = _Product(subscripts, weight.replace(value=None), quantizer, exact)
  if in_bfloat16_parts:
    product = _SplitProduct(subscripts, product.stored, None, exact, x.dtype)
  if quantizer or in_bfloat16_parts or any(weight.fsdp_split):
    # The gradient goes to the sharded weight, and not to its gathered copy. The copy stays
    # differentiable, so that second derivatives are right. Quantized gradients are not linear.
    define = derivatives.with_reverse_gradients if quantizer else derivatives.with_gradients
    return define(
      lambda x, _, gathered: product.result(x, gathered),
      lambda x, _, gathered, grad: product.input_gradient(grad, gathered),
      lambda x, _, gathered, grad: product.weight_gradient(x, grad),
    )(x, weight.value, gathered)
  source, both, target = product.letters
  if backend.is_one_cpu() and both == source[2:] + target[2:]:
    # XLA's CPU back end is a third faster on 2D operands. The reshape needs unsharded arrays.
    fan_in = math.prod(x.shape[2:])
    y = _cpu_matmul(x.reshape(-1, fan_in), gathered.reshape(fan_in, -1))
    return y.reshape(*x.shape[:2], *gathered.shape[x.ndim - 2 :])
  return product.result(x, gathered)


@dataclasses.dataclass(frozen=True)
class _Product:
  """A projection's forward matmul and its two gradients. `stored` gives only the sharding."""

  subscripts: str
  stored: Stored
  quantizer: Quantizer | None
  exact: bool

  @property
  def letters(self) -> list[str]:
    return self.subscripts.replace('->', ',').split(',')

  def result(self, x: Array, weight: Array) -> Array:
    multiply = functools.partial(sharding.einsum, out=self._axes(self.letters[2]))
    return self._einsum(multiply, self.subscripts, x, weight)

  def input_gradient(self, grad: Array, weight: Array) -> Array:
    source, both, target = self.letters
    multiply = functools.partial(sharding.einsum, out=self._axes(source))
    return self._einsum(multiply, f'{target},{both}->{source}', grad, weight)

  def weight_gradient(self, x: Array, grad: Array) -> Array:
    """xᵀ · grad, reduce-scattered to the weight's stored sharding."""
    (source, both, target), summed = self.letters, sum(split_by(TOKEN_AXES), ())

    def local(x: Array, grad: Array) -> Array:
      term = self._einsum(jnp.einsum, f'{source},{target}->{both}', x, grad)
      # Without the barrier, XLA on a GPU delays the reduce-scatter by one scan iteration, and keeps
      # the unsharded gradient alive.
      return jax.lax.optimization_barrier(storage.scatter(term, self.stored.fsdp_split, summed))

    in_axes = self._axes(source), self._axes(target)
    return sharding.per_shard(local, in_axes, as_spec(self.stored.split))(x, grad)

  def _axes(self, letters: str) -> Axes:
    known = dict(zip(self.letters[1], self.stored.axes, strict=True))
    return (*TOKEN_AXES, *(known[letter] for letter in letters[2:]))

  def _einsum(self, multiply: Callable[..., Array], subscripts: str, *operands: Array) -> Array:
    if self.quantizer:
      return self.quantizer.einsum(multiply, subscripts, *operands)
    return multiply(subscripts, *operands, precision='highest' if self.exact else None)


@dataclasses.dataclass(frozen=True)
class _SplitProduct(_Product):
  """A float32 projection as a sum of bfloat16 matmuls. On a GPU, float32 is 15 times slower."""

  input_dtype: Any

  def result(self, x: Array, weight: Array) -> Array:
    y = precision.einsum_by_parts(self.subscripts, x, weight)
    return sharding.constrain(y, self._axes(self.letters[2]))

  def input_gradient(self, grad: Array, weight: Array) -> Array:
    d_x = precision.matmul_by_parts(grad, weight.T, self.input_dtype, precision.TRANSPOSABLE)
    return sharding.constrain(d_x, self._axes(self.letters[0]))

  def _einsum(self, multiply: Callable[..., Array], subscripts: str, *operands: Array) -> Array:
    return precision.einsum_by_parts(subscripts, operands[0], operands[1], precision.TRANSPOSABLE)


_cpu_matmul = derivatives.with_reverse_gradients(
  lambda x, kernel: x @ kernel,
  lambda x, kernel, grad: grad @ kernel.T,
  # On a CPU, contracting the left operand's first axis runs at half speed, so transpose x first.
  lambda x, kernel, grad: jax.lax.optimization_barrier(x.T) @ grad,
)
