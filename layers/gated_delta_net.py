"""Gated DeltaNet: linear attention, whose state is one matrix per head at any sequence length."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.errors import UserError, check_choice
from paxml_moe.kernels.activations import ACTIVATIONS
from paxml_moe.kernels.convolution import causal_convolution
from paxml_moe.kernels.delta_rule import FORGET, STATE_AXES, delta_rule
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.templates import run_setting
from paxml_moe.weights import Uniform, scaled_normal


class GatedDeltaNet(Layer):
  """Maps x [B, T, D] to [B, T, D]. Each document starts with an empty state and history.

  Attributes:
    num_key_heads: Query and key heads.
    num_value_heads: A multiple of them. Neighbouring value heads share a key head.
    key_dims: The width of a query or key head.
    value_dims: The width of a value head.
    conv_width: The width of the short causal convolution on queries, keys and values.
    chunk_size: The tokens in each chunk of the chunked delta rule. It affects only rounding.
    activation: The activation after the convolution.
    output_norm_tpl: The norm on each head's output, before the gate.
  """

  num_key_heads: int
  num_value_heads: int
  key_dims: int
  value_dims: int
  conv_width: int
  chunk_size: int = run_setting(default=64)
  activation: str = 'silu'
  output_norm_tpl: Template | None = template(RmsNorm)
  linear_tpl: Template = template(Linear)
  _: dataclasses.KW_ONLY
  gate_activation: str = 'silu'

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    self._check_settings()
    key_shape = (self.num_key_heads, self.key_dims)
    value_shape = (self.num_value_heads, self.value_dims)
    query = _unit_length(self._convolved('query', x, key_shape, 'kv_heads', ctx))
    key = _unit_length(self._convolved('key', x, key_shape, 'kv_heads', ctx))
    value = self._convolved('value', x, value_shape, 'heads', ctx)

    state = self.recall('state')
    if state is None:
      shape = (len(x), self.num_value_heads, self.key_dims, self.value_dims)
      state = sharding.zeros(shape, jnp.float32, STATE_AXES)
    reads, state = delta_rule(
      (query * self.key_dims**-0.5).astype(x.dtype),
      key.astype(x.dtype),
      value.astype(x.dtype),
      jax.nn.sigmoid(self._per_head('beta', x)),
      self._log_decay(x, ctx),
      state,
      self.chunk_size,
    )
    self.remember('state', state)
    # Each token makes three products with the recurrent state: two to read it, and one to write.
    self.count_flops(3 * 2 * value.size * self.key_dims)

    gate = self.child('gate', self.linear_tpl)(x, value_shape, ('heads', None))
    gated = self.apply_child('output_norm', self.output_norm_tpl, reads, ctx) * ACTIVATIONS[
      self.gate_activation
    ](gate)
    return self.child('output', self.linear_tpl)(gated, x.shape[-1:], ('embed',), ('heads', None))

  @nn.nowrap
  def _convolved(
    self, name: str, x: jax.Array, shape: tuple[int, int], head_axis: str, ctx: Context
  ) -> jax.Array:
    """Projects x to [B, T, *shape], convolves it and applies the activation, in float32."""
    heads = self.child(name, self.linear_tpl)(x, shape, (head_axis, None))
    init = scaled_normal(self.conv_width)
    taps = self.weight(f'{name}_conv', (self.conv_width, *shape), (None, head_axis), init)
    self.count_flops(2 * heads.size * self.conv_width)

    history_axes = ('batch', None, head_axis)
    history = self.recall(f'{name}_history')
    if history is None:
      history = sharding.zeros((len(x), self.conv_width - 1, *shape), x.dtype, history_axes)
    if ctx.decoding:
      seen = jnp.concatenate([history, sharding.constrain(heads, history_axes)], axis=1)
      self.remember(f'{name}_history', seen[:, x.shape[1] :])
    convolved = causal_convolution(heads, taps, ctx.positions, history, head_axis)
    return ACTIVATIONS[self.activation](convolved)

  @nn.nowrap
  def _log_decay(self, x: jax.Array, ctx: Context) -> jax.Array:
    """The log of the state's decay, [B, T, heads]. It resets the state where a document starts."""
    shape = (self.num_value_heads,)
    log_rate = self.weight('decay_log_rate', shape, ('heads',), _LogOfUniform(0.01, 16))
    # The time step starts between 0.001 and 0.1, as in Mamba, so some heads have a long memory.
    bias = self.weight('decay_bias', shape, ('heads',), Uniform(math.log(1e-3), math.log(0.1)))
    log_decay = -jnp.exp(log_rate) * jax.nn.softplus(self._per_head('decay', x) + bias)
    return jnp.where(ctx.positions[..., None] > 0, jnp.maximum(log_decay, FORGET), FORGET)

  @nn.nowrap
  def _per_head(self, name: str, x: jax.Array) -> jax.Array:
    linear = self.child(name, self.linear_tpl)
    return linear(x, (self.num_value_heads,), ('heads',)).astype(jnp.float32)

  @nn.nowrap
  def _check_settings(self) -> None:
    check_choice('activation', self.activation, ACTIVATIONS)
    for name in ('num_key_heads', 'conv_width', 'chunk_size'):
      if getattr(self, name) < 1:
        raise UserError(f"Gated DeltaNet's {name} must be at least 1, not {getattr(self, name)}.")
    if self.num_value_heads % self.num_key_heads:
      raise UserError(
        f"Gated DeltaNet's {self.num_value_heads} value heads must be a multiple of its "
        f'{self.num_key_heads} key heads.'
      )


class _LogOfUniform(Uniform):
  def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.log(super().__call__(key, shape, dtype))


def _unit_length(x: jax.Array) -> jax.Array:
  return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
