"""Gated DeltaNet, and Kimi's delta attention, which gives each key channel its own decay."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import Context, Template, template
from paxml_moe.errors import check_choice
from paxml_moe.kernels.activations import ACTIVATIONS
from paxml_moe.kernels.recurrence.tokens import Tokens
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import RmsNorm
from paxml_moe.layers.recurrent.base import RecurrentMixer
from paxml_moe.templates import run_setting


class GatedDeltaNet(RecurrentMixer):
  """Linear attention with the delta rule, and a decay for each head.

  Attributes:
    chunk_size: The tokens in each chunk of the recurrence in XLA. It affects only rounding.
    activation: The activation after the convolution.
    output_norm_tpl: The norm on each head's output, before the gate.
    gate_activation: The activation of that gate.
  """

  chunk_size: int = run_setting(default=64)
  activation: str = 'silu'
  output_norm_tpl: Template | None = template(RmsNorm)
  linear_tpl: Template = template(Linear)
  _: dataclasses.KW_ONLY
  gate_activation: str = 'silu'

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    self._check_settings()
    check_choice('gate_activation', self.gate_activation, ACTIVATIONS)
    query = _unit_length(self._convolved('query', x, ctx)) * self.key_dims**-0.5
    key = _unit_length(self._convolved('key', x, ctx))
    value = self._convolved('value', x, ctx)
    query, key, value = (heads.astype(x.dtype) for heads in (query, key, value))
    beta = jax.nn.sigmoid(self._per_head('beta', x))
    tokens = Tokens(query, key, value, beta, self._log_decay(self._time_steps(x), ctx))
    reads = self._reads(tokens, delta_rule=True)
    gate = ACTIVATIONS[self.gate_activation](self._gate(x))
    gated = self.apply_child('output_norm', self.output_norm_tpl, reads, ctx) * gate
    return self.child('output', self.linear_tpl)(gated, x.shape[-1:], ('embed',), ('heads', None))

  @nn.nowrap
  def _time_steps(self, x: jax.Array) -> jax.Array:
    return self._time_step(self._per_head('decay', x))[..., None]

  @nn.nowrap
  def _gate(self, x: jax.Array) -> jax.Array:
    shape = (self.num_value_heads, self.value_dims)
    return self.child('gate', self.linear_tpl)(x, shape, ('heads', None))


class KimiDeltaAttention(GatedDeltaNet):
  """Its decay and its gate are low-rank projections, through as many channels as a head has."""

  _: dataclasses.KW_ONLY
  gate_activation: str = 'sigmoid'

  @nn.nowrap
  def _time_steps(self, x: jax.Array) -> jax.Array:
    return self._time_step(self._low_rank('decay', x, self.key_dims).astype(jnp.float32))

  @nn.nowrap
  def _gate(self, x: jax.Array) -> jax.Array:
    return self._low_rank('gate', x, self.value_dims)

  @nn.nowrap
  def _low_rank(self, name: str, x: jax.Array, dims: int) -> jax.Array:
    latent = self.child(f'{name}_down', self.linear_tpl)(x, (dims,), (None,))
    shape = (self.num_value_heads, dims)
    return self.child(name, self.linear_tpl)(latent, shape, ('heads', None), (None,))


def _unit_length(x: jax.Array) -> jax.Array:
  return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
