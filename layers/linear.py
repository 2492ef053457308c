"""The linear projection that all other layers use."""

import dataclasses
import math
from collections.abc import Sequence

import jax
from flax import linen as nn

from paxml_moe.base_layer import Layer, Template
from paxml_moe.sharding import Axes, Stored
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant, scaled_normal


class Linear(Layer):
  """Projects x [B, T, *inputs] to [B, T, *shape], in x's dtype. The caller gives the sizes."""

  use_bias: bool = False
  init_std: float | None = run_setting(default=None)  # None means 1 / sqrt(fan-in).
  _: dataclasses.KW_ONLY
  lora_tpl: Template | None = None

  @nn.compact
  def __call__(
    self, x: jax.Array, shape: Sequence[int], axes: Axes, in_axes: Axes = ('embed',)
  ) -> jax.Array:
    inputs = x.shape[2:]
    kernel = self._kernel(x, shape, axes, in_axes)
    self.count_flops(2 * x.size * math.prod(shape))
    source, target = 'ijk'[: len(inputs)], 'mno'[: len(shape)]
    y = self._times_weight(f'bt{source},{source}{target}->bt{target}', x, 'kernel', kernel)
    if self.lora_tpl is not None:
      y += self.child('lora', self.lora_tpl)(x, kernel)
    if self.use_bias:
      y += self.weight('bias', shape, axes, Constant(0), cast=x.dtype)
    return y

  @nn.compact
  def matrices(
    self, x: jax.Array, shape: Sequence[int], axes: Axes, in_axes: Axes = ('embed',)
  ) -> list[jax.Array]:
    """The terms [*inputs, *shape] of the matrix that a call multiplies by: its kernel and LoRA's.

    They are not added, because bfloat16 would round a small LoRA term away.
    """
    kernel = self._kernel(x, shape, axes, in_axes)
    terms = [self._gathered('kernel', kernel)]
    if self.lora_tpl is not None:
      terms += self.child('lora', self.lora_tpl).matrices(kernel, inputs=x.ndim - 2)
    return terms

  @nn.nowrap
  def _kernel(self, x: jax.Array, shape: Sequence[int], axes: Axes, in_axes: Axes) -> Stored:
    inputs = x.shape[2:]
    init = scaled_normal(math.prod(inputs), self.init_std)
    dims = tuple(range(len(inputs) + len(shape)))
    matrix = (dims[: len(inputs)], dims[len(inputs) :])
    return self.stored_weight(
      'kernel', (*inputs, *shape), (*in_axes, *axes), init, x.dtype, matrix=matrix
    )


class Projection(Layer):
  """A change of width: x [B, T, D] to [B, T, output_dims]."""

  output_dims: int
  init_std: float | None = run_setting(default=None)

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    linear = Linear(init_std=self.init_std, name='linear')
    return linear(x, (self.output_dims,), ('embed',), in_axes=(None,))
