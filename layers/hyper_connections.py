"""Manifold-constrained hyper-connections (mHC, arXiv 2512.24880): a residual of k streams.

`ExpandStreams` follows the embedding, `HyperConnection` is every block's residual, and `SumStreams`
or `WeightedStreams` precedes the final norm.

A TPU pads an array's last two dimensions to full tiles, so the small k is never one of them. Each
stream is a separate array, and the coefficients that mix them have the shape [..., B, T].

The layers hold the weights, and `kernels/mhc` does the arithmetic.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import struct

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.errors import UserError, check_range
from paxml_moe.kernels import op_spec
from paxml_moe.kernels.mhc import fallback
from paxml_moe.kernels.mhc.choice import ConnectionSpec, SinkhornSpec
from paxml_moe.kernels.mhc.gates import Gates, Weights
from paxml_moe.kernels.mhc.tokens import MATRIX_AXES, total
from paxml_moe.layers.block import Branch
from paxml_moe.metrics import Max
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant, scaled_normal

_MOST_PERMUTED_STREAMS = 6  # mHC-lite has k! logits for k streams: 720 for 6, 5,040 for 7.


@struct.dataclass
class Streams:
  """The k residual streams that pass from block to block."""

  values: tuple[jax.Array, ...]  # k arrays [B, T, D]
  composed: jax.Array  # [k, k, B, T] float32: the product of all mixing matrices so far

  @property
  def dtype(self) -> jnp.dtype:
    return self.values[0].dtype

  def as_hidden(self) -> jax.Array:
    """The mean of the streams, [B, T, D]. Tasks get this as a block's output."""
    summed = total(value.astype(jnp.float32) for value in self.values)
    return (summed / len(self.values)).astype(self.dtype)

  def row_dims(self) -> Any:
    """The index of each array's batch axis, which a pipeline needs to split microbatches."""
    return dataclasses.replace(self, values=(0,) * len(self.values), composed=2)  # type: ignore[arg-type]

  def __mul__(self, factor: jax.Array) -> Self:
    return type(self)(tuple(value * factor for value in self.values), self.composed)


class ExpandStreams(Layer):
  """Starts `rate` streams as copies of x [B, T, D]."""

  rate: int

  def __call__(self, x: jax.Array) -> Streams:
    check_range('The mHC expansion rate', self.rate, at_least=1)
    zeros = sharding.zeros((self.rate, self.rate, *x.shape[:2]), jnp.float32, MATRIX_AXES)
    return Streams((x,) * self.rate, zeros + jnp.eye(self.rate)[..., None, None])


class Sinkhorn(Layer):
  """Makes k² logits a doubly stochastic matrix, by alternately normalizing rows and columns."""

  iterations: int = 20
  epsilon: float = 1e-6

  @nn.nowrap
  def num_logits(self, rate: int) -> int:
    return rate * rate

  def __call__(self, logits: jax.Array, rate: int) -> jax.Array:
    """[k², B, T] to [k, k, B, T]."""
    check_range('The number of Sinkhorn iterations', self.iterations, at_least=1)
    return op_spec.select(SinkhornSpec(rate, self.iterations, self.epsilon)).code(logits)


class PermutationMixture(Layer):
  """mHC-lite: a weighted mean of all k! permutation matrices. It is exactly doubly stochastic."""

  @nn.nowrap
  def num_logits(self, rate: int) -> int:
    if rate > _MOST_PERMUTED_STREAMS:
      raise UserError(
        f'mHC-lite would weigh {math.factorial(rate):,} permutations of {rate} streams. '
        f'Use at most {_MOST_PERMUTED_STREAMS} streams, or Sinkhorn mixing.'
      )
    return math.factorial(rate)

  def __call__(self, logits: jax.Array, rate: int) -> jax.Array:
    """[k!, B, T] to [k, k, B, T]."""
    permutations = jnp.asarray(np.eye(rate)[list(itertools.permutations(range(rate)))], jnp.float32)
    weights = jax.nn.softmax(logits, axis=0)
    return sharding.einsum(
      'pij,pbt->ijbt', permutations, weights, out=MATRIX_AXES, precision='highest'
    )


MIXINGS = {'sinkhorn': Sinkhorn, 'lite': PermutationMixture}


class _StreamReader(Layer):
  """The weights that map a token's streams, normed as one vector of k·D values, to its logits.

  Attributes:
    use_gain: Whether that norm has a learned gain.
    norm_epsilon: The epsilon of that norm.
    epsilon: Added to the weight with which each stream is read, to keep it above zero.
    scale_init: The initial value of α, which scales the token-dependent part of the logits.
    init_std: The initial std of the projection to the logits. None is 1 / sqrt(k·D).
  """

  use_gain: bool = True
  norm_epsilon: float = 1e-6
  epsilon: float = 1e-6
  scale_init: float = run_setting(default=0.01)
  init_std: float | None = run_setting(default=None)

  @nn.nowrap
  def _weights(self, values: Sequence[jax.Array], sizes: Sequence[int]) -> Weights:
    """The projection [M, k·D] times the norm's gain, a scale for each of `sizes`, and the bias."""
    dtype, width, count = values[0].dtype, len(values) * values[0].shape[-1], sum(sizes)
    init = scaled_normal(width, self.init_std)
    kernel = self.weight('kernel', (count, width), (None, 'embed'), init, cast=dtype)
    bias = self.weight('bias', (count,), (None,), Constant(0))
    scale = self.weight('scale', (len(sizes),), (None,), Constant(self.scale_init))
    self.count_flops(2 * len(values) * values[0].size * count)
    if self.use_gain:
      kernel = (kernel * self.weight('gain', (width,), (None,), Constant(1))).astype(dtype)
    return kernel, scale, bias

  @nn.nowrap
  def _gates(self, values: Sequence[jax.Array]) -> Gates:
    return Gates(len(values), values[0].shape[-1], self.norm_epsilon, self.epsilon)


class HyperConnection(_StreamReader):
  """out[j] = Σ_i R[i, j]·x[i] + post[j]·branch(Σ_i pre[i]·x[i]), with R from `mixing_tpl`."""

  mixing_tpl: Template = template(Sinkhorn)

  @nn.compact
  def __call__(self, streams: Streams, branch: Branch, ctx: Context) -> Streams:
    values = _values_of(streams)
    rate = len(values)
    mixing = self.child('mixing', self.mixing_tpl)
    sizes = rate, rate, mixing.num_logits(rate)
    spec = ConnectionSpec(streams.dtype.name, self._gates(values), sum(sizes), ctx.reads_cache)
    connect, weights = op_spec.select(spec).code, self._weights(values, sizes)
    mixed, matrix = connect(values, weights, lambda logits: mixing(logits, rate), branch)
    return Streams(mixed, _matrix_product(streams.composed, jax.lax.stop_gradient(matrix)))


class SumStreams(Layer):
  """Reduces the residual streams to one array [B, T, D] by summing them."""

  def __call__(self, streams: Streams, ctx: Context) -> jax.Array:
    values = _values_of(streams)
    _report_gains(self, streams, ctx)
    return total(value.astype(jnp.float32) for value in values).astype(streams.dtype)


class WeightedStreams(_StreamReader):
  """Reduces the residual streams to one array [B, T, D] by a learned, per-token weighted sum."""

  use_gain: bool = False
  scale_init: float = run_setting(default=1.0)

  @nn.compact
  def __call__(self, streams: Streams, ctx: Context) -> jax.Array:
    values = _values_of(streams)
    _report_gains(self, streams, ctx)
    return fallback.read(self._gates(values), values, self._weights(values, (len(values),)))


def _values_of(streams: Streams) -> tuple[jax.Array, ...]:
  if not isinstance(streams, Streams):
    raise UserError("An mHC layer got no streams. Set the model's expand_tpl to ExpandStreams.")
  return streams.values


def _report_gains(layer: Layer, streams: Streams, ctx: Context) -> None:
  """Reports the most that all layers' mixing can amplify a token's activations or gradients."""
  for name, axis in (('mhc_gain_forward', 0), ('mhc_gain_backward', 1)):
    gains = jnp.abs(streams.composed).sum(axis)
    layer.add_summary(name, Max(jnp.where(ctx.token_mask, gains, 0).max()))


def _matrix_product(left: jax.Array, right: jax.Array) -> jax.Array:
  """Multiplies two k x k matrices for each token. Both are [k, k, B, T]."""
  return total(map(operator.mul, jnp.unstack(left[:, :, None], axis=1), jnp.unstack(right)))
