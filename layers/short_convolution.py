"""A depthwise causal convolution that keeps its last inputs for decoding."""

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer
from paxml_moe.kernels.convolution import causal_convolution


def convolve(
  layer: Layer,
  name: str,
  x: jax.Array,
  taps: jax.Array,
  ctx: Context,
  head_axis: str | None = None,
  dilation: int = 1,
) -> jax.Array:
  """`causal_convolution` of x [B, T, N, H], whose history is in the layer's cache under `name`."""
  axes, history = ('batch', None, head_axis), layer.recall(name)
  if history is None:
    history = sharding.zeros((len(x), (len(taps) - 1) * dilation, *x.shape[2:]), x.dtype, axes)
  if ctx.decoding:
    seen = jnp.concatenate([history, sharding.constrain(x, axes)], axis=1)
    layer.remember(name, seen[:, x.shape[1] :])
  return causal_convolution(x, taps, ctx.positions, history, head_axis, dilation)
