"""The matmul of a dense layer, with control over its gradients' sharding and precision."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import backend, derivatives, op_spec, precision
from paxml_moe.kernels.quantization import DenseSpec
from paxml_moe.sharding import Axes, Stored, storage
from paxml_moe.sharding.axes import as_spec, split_by


def project(
  subscripts: str,
  x: Array,
  weight: Stored,
  gathered: Array,
  dtype: str | None,
  exact_in: Any = None,
  reduces_late: bool = False,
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
    reduces_late: Lets XLA reduce-scatter the weight's gradient during the next layer of a scan.
  """
  quantizer = op_spec.select(DenseSpec(dtype)).code if dtype else None
  exact = exact_in is not None
  # In decoding, splitting float32 operands into sums of bfloat16 arrays costs more than the matmul.
  in_bfloat16_parts = exact and precision.is_bfloat16_on_gpu(exact_in) and x.shape[1] > 1
  if exact and not in_bfloat16_parts:
    x = x.astype(jnp.float32)
  source, both, target = subscripts.replace('->', ',').split(',')
  split, fsdp_split = weight.split, weight.fsdp_split
  known = dict(zip(both, weight.axes, strict=True))
  x_axes, y_axes = ((*TOKEN_AXES, *(known[dim] for dim in side[2:])) for side in (source, target))

  def einsum(subscripts: str, left: Array, right: Array, out: Axes | None = None) -> Array:
    multiply: Any = jnp.einsum if out is None else functools.partial(sharding.einsum, out=out)
    if in_bfloat16_parts:  # On a GPU, a float32 matmul is 15 times slower.
      return precision.einsum_by_parts(subscripts, left, right, precision.TRANSPOSABLE)
    if quantizer:
      return quantizer.einsum(multiply, subscripts, left, right)
    return multiply(subscripts, left, right, precision='highest' if exact else None)

  def result(x: Array, _: Array, gathered: Array) -> Array:
    if in_bfloat16_parts:
      return sharding.constrain(precision.einsum_by_parts(subscripts, x, gathered), y_axes)
    return einsum(subscripts, x, gathered, y_axes)

  def input_gradient(x: Array, _: Array, gathered: Array, grad: Array) -> Array:
    if in_bfloat16_parts:
      d_x = precision.matmul_by_parts(grad, gathered.T, x.dtype, precision.TRANSPOSABLE)
      return sharding.constrain(d_x, x_axes)
    return einsum(f'{target},{both}->{source}', grad, gathered, x_axes)

  def weight_gradient(x: Array, _: Array, gathered: Array, grad: Array) -> Array:
    summed = sum(split_by(TOKEN_AXES), ())

    def local(x: Array, grad: Array) -> Array:
      term = einsum(f'{source},{target}->{both}', x, grad)
      term = storage.scatter(term, fsdp_split, summed)
      # Without the barrier, XLA on a GPU delays the reduce-scatter by one scan iteration, and keeps
      # the unsharded gradient alive.
      return term if reduces_late else jax.lax.optimization_barrier(term)

    return sharding.per_shard(local, (x_axes, y_axes), as_spec(split))(x, grad)

  if quantizer or in_bfloat16_parts or any(fsdp_split):
    # The gradient goes to the sharded weight, and not to its gathered copy. The copy stays
    # differentiable, so that second derivatives are right. Quantized backward matmuls are not
    # linear in the cotangent, so they support only reverse mode.
    define = derivatives.with_reverse_gradients if quantizer else derivatives.with_gradients
    return define(result, input_gradient, weight_gradient)(x, weight.value, gathered)
  if backend.is_one_cpu() and both == source[2:] + target[2:]:
    # XLA's CPU back end is a third faster on 2D operands. The reshape needs unsharded arrays.
    fan_in = math.prod(x.shape[2:])
    y = _cpu_matmul(x.reshape(-1, fan_in), gathered.reshape(fan_in, -1))
    return y.reshape(*x.shape[:2], *gathered.shape[x.ndim - 2 :])
  return result(x, weight.value, gathered)


_cpu_matmul = derivatives.with_reverse_gradients(
  lambda x, kernel: x @ kernel,
  lambda x, kernel, grad: grad @ kernel.T,
  # On a CPU, contracting the left operand's first axis runs at half speed, so transpose x first.
  lambda x, kernel, grad: jax.lax.optimization_barrier(x.T) @ grad,
)
