"""Mamba-2, as linear attention: its C is the query, its B the key, and its x the value."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Template, template
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels.recurrence.tokens import Tokens
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.recurrent.base import RecurrentMixer
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant


class Mamba2(RecurrentMixer):
  """The key heads are Mamba's groups, and `key_dims` is its state size.

  Attributes:
    chunk_size: The tokens in each chunk of the recurrence in XLA. It affects only rounding.
    activation: The activation after the convolution.
    use_conv_bias: Whether the convolution has a bias.
    min_time_step: The time step, which scales both the write and the decay, is at least this.
    max_time_step: And at most this. None is no limit.
    norm_epsilon: That of the RMS norm after the gate, which takes each group of heads apart.
  """

  chunk_size: int = run_setting(default=64)
  activation: str = 'silu'
  use_conv_bias: bool = True
  min_time_step: float = 0.0
  max_time_step: float | None = None
  norm_epsilon: float = 1e-5
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    self._check_settings()
    query, key, value = (
      self._convolved(name, x, ctx, self.use_conv_bias).astype(x.dtype)
      for name in ('query', 'key', 'value')
    )
    time_step = self._time_step(self._per_head('decay', x))
    time_step = jnp.clip(time_step, self.min_time_step, self.max_time_step)
    tokens = Tokens(query, key, value, time_step, self._log_decay(time_step[..., None], ctx))
    skip = self.weight('skip', value.shape[2:3], ('heads',), Constant(1))
    reads = self._reads(tokens, delta_rule=False) + skip[:, None] * value
    gate = self.child('gate', self.linear_tpl)(x, value.shape[2:], ('heads', None))
    y = self._normed_by_group(reads * jax.nn.silu(gate.astype(jnp.float32))).astype(x.dtype)
    return self.child('output', self.linear_tpl)(y, x.shape[-1:], ('embed',), ('heads', None))

  @nn.nowrap
  def _normed_by_group(self, y: jax.Array) -> jax.Array:
    """y is [B, T, heads, V]. A group may span devices, which then share only its heads' means."""
    size = self.num_value_heads // self.num_key_heads
    of_heads = sharding.constrain(jnp.square(y).mean(-1), TOKEN_AXES)
    of_groups = of_heads.reshape(*y.shape[:2], -1, size).mean(-1, keepdims=True)
    scales = jax.lax.rsqrt(of_groups + self.norm_epsilon) * np.ones(size, np.float32)
    scales = sharding.constrain(scales.reshape(y.shape[:3]), (*TOKEN_AXES, 'heads'))
    gain = self.weight('norm_gain', y.shape[2:], ('heads',), Constant(1), decay=False)
    return y * scales[..., None] * gain
