"""Norms over the last axis, computed in float32."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import Layer
from paxml_moe.weights import Constant


def rms_normalize(x: jax.Array, epsilon: float) -> jax.Array:
  x = x.astype(jnp.float32)
  return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


class RmsNorm(Layer):
  """x / rms(x), times a learned gain that starts at 1."""

  epsilon: float = 1e-6
  use_gain: bool = True
  gain_offset: float = 0.0  # Added to the stored weight to give the gain.
  output_scale: float = 1.0

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    y = rms_normalize(x, self.epsilon)
    if self.use_gain:
      gain = self.weight('gain', x.shape[-1:], (None,), Constant(1 - self.gain_offset))
      y *= (gain + self.gain_offset) * self.output_scale
    else:
      y *= self.output_scale
    return y.astype(x.dtype)


class AllHeadsNorm(Layer):
  """`RmsNorm` over all the heads of x [B, T, N, H] together."""

  epsilon: float = 1e-6

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    upcast, (heads, dims) = x.astype(jnp.float32), x.shape[2:]
    gain = self.weight('gain', (heads * dims,), (None,), Constant(1)).reshape(heads, dims)
    mean_square = jnp.square(upcast).mean((2, 3), keepdims=True)
    return (upcast * jax.lax.rsqrt(mean_square + self.epsilon) * gain).astype(x.dtype)


class LayerNorm(Layer):
  """(x - mean(x)) / std(x), with a learned gain and bias."""

  epsilon: float = 1e-6

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    upcast = x.astype(jnp.float32)
    y = rms_normalize(upcast - upcast.mean(-1, keepdims=True), self.epsilon)
    y *= self.weight('gain', x.shape[-1:], (None,), Constant(1))
    return (y + self.weight('bias', x.shape[-1:], (None,), Constant(0))).astype(x.dtype)
