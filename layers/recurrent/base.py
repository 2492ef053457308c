"""What the recurrent mixers share: the short convolution, the decay, and the cached state."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer
from paxml_moe.base_layer.variables import Mixing
from paxml_moe.errors import UserError, check_choice
from paxml_moe.kernels.activations import ACTIVATIONS
from paxml_moe.kernels.recurrence import STATE_AXES, recurrence
from paxml_moe.kernels.recurrence.tokens import FORGET, Tokens
from paxml_moe.layers.short_convolution import convolve
from paxml_moe.weights import Constant, Uniform, scaled_normal


class RecurrentMixer(Layer):
  """Maps x [B, T, D] to [B, T, D]. Each document starts with an empty state and history.

  A subclass has the fields `chunk_size`, `activation` (after the convolution) and `linear_tpl`.

  Attributes:
    num_key_heads: Query and key heads.
    num_value_heads: A multiple of them. Neighbouring value heads share a key head.
    key_dims: The width of a query or key head.
    value_dims: The width of a value head.
    conv_width: The width of the short causal convolution on queries, keys and values.
  """

  num_key_heads: int
  num_value_heads: int
  key_dims: int
  value_dims: int
  conv_width: int

  @nn.nowrap
  def _convolved(self: Any, name: str, x: jax.Array, ctx: Context, bias: bool = False) -> jax.Array:
    """Projects x to the heads of `name`, convolves them and applies the activation, in float32."""
    shape, head_axis = (self.num_key_heads, self.key_dims), 'kv_heads'
    if name == 'value':
      shape, head_axis = (self.num_value_heads, self.value_dims), 'heads'
    heads = self.child(name, self.linear_tpl)(x, shape, (head_axis, None))
    init = scaled_normal(self.conv_width)
    taps = self.weight(f'{name}_conv', (self.conv_width, *shape), (None, head_axis), init)
    self.count_flops(2 * heads.size * self.conv_width)
    convolved = convolve(self, f'{name}_history', heads, taps, ctx, head_axis)
    if bias:
      convolved += self.weight(f'{name}_conv_bias', shape, (head_axis,), Constant(0))
    return ACTIVATIONS[self.activation](convolved)

  @nn.nowrap
  def _per_head(self: Any, name: str, x: jax.Array) -> jax.Array:
    linear = self.child(name, self.linear_tpl)
    return linear(x, (self.num_value_heads,), ('heads',)).astype(jnp.float32)

  @nn.nowrap
  def _time_step(self, logits: jax.Array) -> jax.Array:
    """How far each token advances time, for `logits` [B, T, heads] or [B, T, heads, K]."""
    # It starts between 0.001 and 0.1, as in Mamba, so some heads have a long memory.
    init = Uniform(math.log(1e-3), math.log(0.1))
    return jax.nn.softplus(logits + self.weight('decay_bias', logits.shape[2:], ('heads',), init))

  @nn.nowrap
  def _log_decay(self, time_step: jax.Array, ctx: Context) -> jax.Array:
    """[B, T, heads, K or 1], as `time_step` is. It resets the state where a document starts."""
    shape = (self.num_value_heads,)
    log_rate = self.weight('decay_log_rate', shape, ('heads',), _LogOfUniform(0.01, 16))
    log_decay = jnp.maximum(-jnp.exp(log_rate)[:, None] * time_step, FORGET)
    return jnp.where(ctx.positions[..., None, None] > 0, log_decay, FORGET)

  @nn.nowrap
  def _reads(self: Any, tokens: Tokens, delta_rule: bool) -> jax.Array:
    """What each token reads from the state, [B, T, heads, V]. Decoding continues the state."""
    state = self.recall('state')
    if state is None:
      shape = (len(tokens.value), self.num_value_heads, self.key_dims, self.value_dims)
      state = sharding.zeros(shape, jnp.float32, STATE_AXES)
    reads, state = recurrence(tokens, state, delta_rule, self.chunk_size)
    self.remember('state', state)
    # A token's products with the state: one to write, one to read, and the delta rule's own read.
    width = (2 + delta_rule) * self.value_dims
    products = Mixing('recurrence', math.prod(reads.shape[:-1]), self.key_dims, width)
    self.count_flops(products.flops)
    self.record('_mixing', products)
    return reads

  @nn.nowrap
  def _check_settings(self: Any) -> None:
    kind = type(self).__name__
    check_choice('activation', self.activation, ACTIVATIONS)
    for name in ('num_key_heads', 'conv_width', 'chunk_size'):
      if getattr(self, name) < 1:
        raise UserError(f"{kind}'s {name} must be at least 1, not {getattr(self, name)}.")
    if self.num_value_heads % self.num_key_heads:
      raise UserError(
        f"{kind}'s {self.num_value_heads} value heads must be a multiple of its "
        f'{self.num_key_heads} key heads.'
      )


class _LogOfUniform(Uniform):
  def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.log(super().__call__(key, shape, dtype))
