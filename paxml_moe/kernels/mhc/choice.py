"""Chooses between mHC's Hopper kernels and the XLA fallback, and describes the kernels' checks."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.mhc import fallback
from paxml_moe.kernels.mhc.gates import Gates
from paxml_moe.kernels.op_spec import XLA_FALLBACK, XLA_ON_CPU, Case, Implementation, OpSpec

STREAM_KERNELS, SINKHORN_KERNELS = 'Hopper kernels for the streams', 'Hopper kernels for Sinkhorn'

_NAME = 'mhc'
_WIDTH_UNIT = 64
# More streams or logits would not fit in the stream kernels' registers.
_MOST_STREAMS, _MOST_LOGITS = 4, 64
_MOST_SINKHORN_STREAMS = 8
_MOST_DIVISORS = 448  # Sinkhorn's backward pass keeps 2k for each iteration in shared memory.
_TRIAL_TOKENS = 2, 100  # They span several thread blocks, and need padding.


@dataclasses.dataclass(frozen=True)
class ConnectionSpec(OpSpec):
  """A hyper-connection with M logits. Its `code` is a `connect` that has been given `gates`."""

  dtype: str
  gates: Gates
  num_logits: int
  decodes: bool = False  # A decoding step has too few tokens to fill a GPU with these kernels.

  def implementation(self, target: Backend) -> Implementation:
    plain, reason = functools.partial(fallback.connect, self.gates), None
    if self.decodes and target.name == 'gpu':
      return Implementation(_NAME, f'{XLA_FALLBACK} for the streams', plain)
    if self.gates.rate > _MOST_STREAMS or self.num_logits > _MOST_LOGITS:
      reason = f'the kernels take at most {_MOST_STREAMS} streams and {_MOST_LOGITS} logits'
    elif self.gates.width % _WIDTH_UNIT:
      reason = f'the kernels need a model width that {_WIDTH_UNIT} divides'
    if untuned := _untuned(target, STREAM_KERNELS, 'the streams', self.dtype, reason):
      return dataclasses.replace(untuned, code=plain)
    from paxml_moe.kernels.mhc import connection  # Pallas is slow to import.

    code = functools.partial(connection.connect, self.gates)
    return Implementation(_NAME, STREAM_KERNELS, code, is_tuned=True)

  def case(self, target: Backend) -> Case:
    connect, count = self.implementation(target).code, self.num_logits
    rate, width, norm_epsilon, epsilon = dataclasses.astuple(self.gates)

    def make_inputs(random: np.random.Generator) -> list[Any]:
      # The streams lie partly along the projection's rows, and the gradient along the streams. Then
      # all four terms of a stream's gradient are large enough to be checked, at any width.
      rows = random.normal(size=(count, rate, width))
      along = np.einsum('mid,mbt->ibtd', rows, random.normal(size=(count, *_TRIAL_TOKENS)))
      values = along * count**-0.5 + random.normal(size=along.shape)
      values *= random.uniform(0.5, 2, (*values.shape[:3], 1))
      kernel = rows.reshape(count, -1) * count**0.5 / (rate * width)
      arrays = values + random.normal(size=values.shape), values, kernel
      affine = np.array([0.7, 1.0, 1.4], np.float32), random.standard_normal(count, np.float32)
      return [*(array.astype(self.dtype) for array in arrays), *affine]

    def mixing(logits: Array) -> Array:
      """Not symmetric, and reads every logit however many there are."""
      table = np.random.default_rng(0).standard_normal((rate, rate, len(logits)), np.float32)
      return jax.nn.sigmoid((table[..., None, None] * logits).mean(2))

    def op(values: Array, *weights: Array) -> Array:
      return jnp.stack(connect(jnp.unstack(values), weights, mixing, jnp.tanh)[0])

    def formula(values: Array, kernel: Array, scale: Array, bias: Array) -> Array:
      normed = values / jnp.sqrt(jnp.square(values).mean((0, 3), keepdims=True) + norm_epsilon)
      logits = jnp.einsum('mid,ibtd->mbt', kernel.reshape(count, rate, width), normed)
      scales = scale[np.minimum(np.arange(count) // rate, 2)]
      logits = scales[:, None, None] * logits + bias[:, None, None]
      pre, post, rest = jnp.split(logits, [rate, 2 * rate])
      y = jnp.tanh(jnp.einsum('ibt,ibtd->btd', jax.nn.sigmoid(pre) + epsilon, values))
      mixed = jnp.einsum('ijbt,ibtd->jbtd', mixing(rest), values)
      return mixed + 2 * jax.nn.sigmoid(post)[..., None] * y

    return Case(_with_gradients(op), _with_gradients(formula), make_inputs, self.dtype)


@dataclasses.dataclass(frozen=True)
class SinkhornSpec(OpSpec):
  """Sinkhorn's iterations. Its `code` maps logits [k², B, T] to matrices [k, k, B, T]."""

  rate: int
  iterations: int
  epsilon: float

  def implementation(self, target: Backend) -> Implementation:
    settings = self.rate, self.iterations, self.epsilon
    reason, most = None, _MOST_DIVISORS // (2 * self.rate)
    if self.rate > _MOST_SINKHORN_STREAMS:
      reason = f'the kernels take at most {_MOST_SINKHORN_STREAMS} streams'
    elif self.iterations > most:
      reason = f'the kernels take at most {most} iterations for {self.rate} streams'
    # These kernels compute in float32, whatever the model's dtype.
    if untuned := _untuned(target, SINKHORN_KERNELS, 'Sinkhorn', 'bfloat16', reason):
      return dataclasses.replace(untuned, code=functools.partial(fallback.sinkhorn, *settings))
    from paxml_moe.kernels.mhc import connection  # Pallas is slow to import.

    code = functools.partial(connection.sinkhorn, *settings)
    return Implementation(_NAME, SINKHORN_KERNELS, code, is_tuned=True)

  def case(self, target: Backend) -> Case:
    shape = self.rate, self.rate, *_TRIAL_TOKENS

    def make_inputs(random: np.random.Generator) -> list[Any]:
      grad, logits = 2 * random.standard_normal((2, *shape), np.float32)
      return [grad, logits.reshape(-1, *_TRIAL_TOKENS)]

    def normalize(matrix: Array, axis: int) -> Array:
      return matrix / (matrix.sum(axis, keepdims=True) + self.epsilon)

    def formula(logits: Array) -> Array:
      shares = jax.nn.softmax(logits.reshape(shape), axis=1)
      first = normalize(shares + self.epsilon, 0)
      return jax.lax.fori_loop(
        1, self.iterations, lambda _, x: normalize(normalize(x, 1), 0), first
      )

    op = self.implementation(target).code
    return Case(_with_gradients(op), _with_gradients(formula), make_inputs, 'float32')


def _untuned(
  target: Backend, kernels: str, part: str, dtype: str, reason: str | None
) -> Implementation | None:
  """The XLA fallback's line in the log for this part of mHC, or None if `kernels` can run."""
  if target.name != 'gpu' or _NAME in target.plain:
    name = XLA_ON_CPU if target.name == 'cpu' else XLA_FALLBACK
    return Implementation(_NAME, name)
  if kernels in target.failed:
    reason = 'the kernels failed their check'
  elif unsupported := mosaic_gpu.unsupported_reason(target.device_kind, dtype):
    reason = unsupported
  elif mosaic_gpu.generation(target.device_kind) != mosaic_gpu.HOPPER:
    reason = 'the kernels need a Hopper GPU'
  name = f'{XLA_FALLBACK} for {part}'
  return Implementation(_NAME, name, unsupported_reason=reason) if reason else None


def _with_gradients(function: Callable[..., Array]) -> Callable[..., Any]:
  def run(grad: Array, *inputs: Array) -> Any:
    result, pull_back = jax.vjp(function, *inputs)
    return result, pull_back(grad)

  return run
