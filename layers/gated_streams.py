"""A residual of k streams that never mix, which sub-layers read and write through learned gates.

`CopyStreams` follows the embedding, `GatedResidual` is every block's residual, and `GatedRead`
precedes the head. Each read norms the streams, so the blocks and the head need no other norm.
"""

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax import struct

from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.errors import UserError, check_range
from paxml_moe.layers.block import Branch
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.normalization import rms_normalize
from paxml_moe.weights import Constant

STREAM_AXES = (None, 'embed')  # The logical axes of a token's streams, [k, D].


@struct.dataclass
class GatedStreams:
  """The k residual streams that pass from block to block."""

  values: jax.Array  # [B, T, k, D]

  def as_hidden(self) -> jax.Array:
    """The mean of the streams, [B, T, D]. Tasks get this as a block's output."""
    return self.values.mean(2)


def values_of(streams: GatedStreams) -> jax.Array:
  if not isinstance(streams, GatedStreams):
    raise UserError("A layer needs gated streams. Set the model's expand_tpl to CopyStreams.")
  return streams.values


class CopyStreams(Layer):
  """Starts `count` streams as copies of x [B, T, D]."""

  count: int

  def __call__(self, x: jax.Array) -> GatedStreams:
    check_range('The number of residual streams', self.count, at_least=1)
    return GatedStreams(jnp.stack([x] * self.count, axis=2))


class StreamNorm(Layer):
  """`RmsNorm` on each stream of x [B, T, k, D], with a gain of its own."""

  epsilon: float = 1e-6
  gain_offset: float = 0.0  # Added to the stored weight to give the gain.

  @nn.compact
  def __call__(self, x: jax.Array) -> jax.Array:
    count, width = x.shape[2:]
    # As a vector, the gain is replicated and has no weight decay, like that of any other norm.
    gain = self.weight('gain', (count * width,), (None,), Constant(1 - self.gain_offset))
    normed = rms_normalize(x, self.epsilon) * (gain.reshape(count, width) + self.gain_offset)
    return normed.astype(x.dtype)


class GatedRead(Layer):
  """Reduces the streams to [B, T, D]: the mean over streams of n · sigmoid(up(SiLU(down(n) / k))).

  n is the normed streams. `down` maps all of a token's k·D values to `rank`, and `up` maps back.
  """

  rank: int
  norm_tpl: Template = template(StreamNorm)
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, streams: GatedStreams) -> jax.Array:
    return self._read(self._normed(streams))

  @nn.nowrap
  def _normed(self, streams: GatedStreams) -> jax.Array:
    return self.child('norm', self.norm_tpl)(values_of(streams))

  @nn.nowrap
  def _read(self, normed: jax.Array) -> jax.Array:
    latent = jax.nn.silu(self._project('down', normed, self.rank))
    logits = self.child('up', self.linear_tpl)(latent, normed.shape[2:], STREAM_AXES, (None,))
    return (jax.nn.sigmoid(logits.astype(jnp.float32)) * normed).mean(2).astype(normed.dtype)

  @nn.nowrap
  def _project(self, name: str, normed: jax.Array, size: int) -> jax.Array:
    """Maps [B, T, k, D] to [B, T, size], and divides by k."""
    linear = self.child(name, self.linear_tpl)
    return linear(normed, (size,), (None,), STREAM_AXES) / normed.shape[2]


class GatedResidual(GatedRead):
  """Stream i gains 2 · sigmoid(write(n)[i] / k) times the branch's output on a `GatedRead`."""

  @nn.compact
  def __call__(self, streams: GatedStreams, branch: Branch, ctx: Context) -> GatedStreams:  # type: ignore[override]
    normed = self._normed(streams)
    logits = self._project('write', normed, normed.shape[2]).astype(jnp.float32)
    change = 2 * jax.nn.sigmoid(logits)[..., None] * branch(self._read(normed))[:, :, None]
    return GatedStreams((streams.values + change).astype(normed.dtype))
