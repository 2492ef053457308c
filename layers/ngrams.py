"""Hashed n-gram embeddings, and the layer that adds them to gated residual streams."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from jax.typing import DTypeLike

from paxml_moe import sharding
from paxml_moe.base_layer import Context, Layer, Template, template
from paxml_moe.context import TOKEN_AXES
from paxml_moe.errors import UserError, check_range
from paxml_moe.kernels import table_lookup
from paxml_moe.kernels.hashing import xor_hash
from paxml_moe.layers.gated_streams import STREAM_AXES, GatedStreams, StreamNorm, values_of
from paxml_moe.layers.linear import Linear
from paxml_moe.layers.short_convolution import convolve
from paxml_moe.templates import run_setting
from paxml_moe.weights import Constant, Normal

_SEED_STEP = 10_007  # Between the seeds of one table and the next.
_SMALLEST_MATCH = 1e-6  # Keeps the slope of the gate's square root finite.


class NgramEmbedding(Layer):
  """Embeds the last 2, 3 and up to `longest` tokens at each position, as [B, T, dims] in all.

  Each length has `heads` heads. A head hashes the n-gram into its own rows of one table, whose
  number is a prime. The hash's constants are buffers, so loaded weights bring their own.

  Attributes:
    longest: The tokens in the longest n-gram.
    heads: The heads for each length.
    dims: The width of all heads together.
    min_rows: The heads' sizes are successive primes from here on.
    eos_id: Stands for tokens before the document, and before an earlier token with this id.
    vocab_size: Bounds the initial multipliers, so that their products with ids fit 63 bits.
    number: Counts a model's tables from 0, so that each has other primes and multipliers.
    row_multiple: The table is padded to a multiple of this many rows.
    seed: Decides the initial multipliers.
  """

  longest: int
  heads: int
  dims: int
  min_rows: int
  eos_id: int
  vocab_size: int = run_setting()
  number: int = 0
  row_multiple: int = 128
  seed: int = run_setting(default=1234)
  init_std: float = run_setting(default=0.02)

  @nn.compact
  def __call__(self, ctx: Context, dtype: DTypeLike) -> jax.Array:
    sizes = self._head_sizes()
    rows = sum(sizes) + -sum(sizes) % self.row_multiple
    check_range('The number of rows of an n-gram table', rows, at_most=2**31 - 1)
    constants = (
      self._buffer('multiplier_words', self._multipliers().view(np.int32).tolist()),
      self._buffer('head_sizes', sizes),
      self._buffer('head_offsets', [0, *itertools.accumulate(sizes[:-1])]),
    )
    find_rows = sharding.per_shard(self._rows_of, (TOKEN_AXES, None), TOKEN_AXES)
    shape, init = (rows, self.dims // len(sizes)), Normal(self.init_std)
    table = self.stored_weight(
      'table', shape, ('table_rows',), init, dtype, active_share=len(sizes) / rows
    )
    found = table_lookup.look_up(table, find_rows(self._last_ids(ctx), constants))
    return sharding.reshape(found, (*found.shape[:2], self.dims), TOKEN_AXES)

  @nn.nowrap
  def _last_ids(self, ctx: Context) -> list[jax.Array]:
    """The ids [B, T] of each token, of the one before it, and so on."""
    ids, is_cut = [ctx.token_ids], ctx.positions < 0
    for distance in range(1, self.longest):
      earlier = _earlier_ids(ctx, distance)
      is_cut |= (ctx.positions < distance) | (earlier == self.eos_id)
      ids.append(jnp.where(is_cut, self.eos_id, earlier))
    return ids

  @nn.nowrap
  def _rows_of(self, ids: list[jax.Array], constants: Sequence[jax.Array]) -> jax.Array:
    """The row [B, T, all heads] that each head reads."""
    words, sizes, offsets = constants
    multipliers, by_length = words.reshape(-1, 2), enumerate(sizes.reshape(-1, self.heads), 2)
    hashes = [xor_hash(ids[:n], multipliers[:n], primes) for n, primes in by_length]
    return jnp.concatenate(hashes, -1) + offsets

  @nn.nowrap
  def _buffer(self, name: str, values: Sequence[int]) -> jax.Array:
    init = _Values(tuple(values))
    return self.weight(name, (len(values),), (None,), init, role='buffer', dtype=jnp.int32)

  @nn.nowrap
  def _head_sizes(self) -> list[int]:
    check_range('The longest n-gram', self.longest, at_least=2)
    check_range("An n-gram head's number of rows", self.min_rows, at_least=1, at_most=2**31 - 1)
    check_range('The EOS id of n-grams', self.eos_id, at_least=0, at_most=self.vocab_size - 1)
    count = (self.longest - 1) * self.heads
    if count < 1 or self.dims % count:
      raise UserError(f"{count} n-gram heads do not divide the n-grams' width of {self.dims}.")
    first = self.number * count
    return list(itertools.islice(_primes_from(self.min_rows), first, first + count))

  @nn.nowrap
  def _multipliers(self) -> np.ndarray:
    """An odd int64 for each token of an n-gram. They are those of transformers for this seed."""
    choices = max((2**63 - 1) // self.vocab_size // 2, 1)
    draws = itertools.islice(_splitmix64(self.seed + _SEED_STEP * self.number), 1, self.longest + 1)
    return np.array([2 * (draw % choices) + 1 for draw in draws], '<i8')


class NgramInjection(Layer):
  """Adds to each residual stream a value from the token's n-grams, as far as they match the stream.

  The embedding gives one value, and a key for each stream. With m = norm(key) · norm(stream) /
  sqrt(D), a stream gains g = sigmoid(sign(m) · sqrt(|m|)) · value, and SiLU(convolution(norm(g))).

  Attributes:
    embedding_tpl: Called as `(ctx, dtype)`, it returns the n-grams' embedding [B, T, E].
    conv_width: The taps of the depthwise causal convolution.
    conv_dilation: The distance between their tokens.
  """

  embedding_tpl: Template
  conv_width: int = 4
  conv_dilation: int = 1
  norm_tpl: Template = template(StreamNorm)
  linear_tpl: Template = template(Linear)

  @nn.compact
  def __call__(self, streams: GatedStreams, ctx: Context) -> GatedStreams:
    check_range('The n-gram convolution', min(self.conv_width, self.conv_dilation), at_least=1)
    x = values_of(streams)
    embedded, width = self.child('ngrams', self.embedding_tpl)(ctx, x.dtype), x.shape[-1]
    key = self.child('key', self.linear_tpl)(embedded, x.shape[2:], STREAM_AXES, (None,))
    value = self.child('value', self.linear_tpl)(embedded, (width,), ('embed',), (None,))

    def norm(name: str, y: jax.Array) -> jax.Array:
      return self.child(f'{name}_norm', self.norm_tpl)(y.astype(jnp.float32))

    match = (norm('key', key) * norm('query', x)).sum(-1, keepdims=True) / math.sqrt(width)
    logits = jnp.sign(match) * jnp.sqrt(jnp.maximum(jnp.abs(match), _SMALLEST_MATCH))
    gated = jax.nn.sigmoid(logits) * value[:, :, None]

    taps = self.weight('value_conv', (self.conv_width, *x.shape[2:]), (), Constant(0))
    self.count_flops(2 * x.size * self.conv_width)
    normed = norm('conv', gated).astype(x.dtype)
    convolved = convolve(self, 'conv_history', normed, taps, ctx, dilation=self.conv_dilation)
    return GatedStreams((x + gated + jax.nn.silu(convolved)).astype(x.dtype))


@dataclasses.dataclass(frozen=True)
class _Values:
  """Initializes a vector to these values."""

  values: tuple[int, ...]

  def __call__(self, key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return jnp.array(self.values, dtype)


def _earlier_ids(ctx: Context, distance: int) -> jax.Array:
  """The id [B, T] that is `distance` places before each token. It may be another document's."""
  # The shift crosses context-parallel shards, so the sequence axis is all-gathered first.
  ids = sharding.constrain(ctx.history.token_ids, ('batch',))
  if ctx.reads_cache:
    is_there = ctx.history.positions == ctx.positions - distance
    return jnp.where(is_there, ids, 0).sum(1, keepdims=True)
  return sharding.constrain(jnp.pad(ids, [(0, 0), (distance, 0)])[:, :-distance], TOKEN_AXES)


def _primes_from(start: int) -> Iterator[int]:
  for number in itertools.count(max(start, 2)):
    if all(number % divisor for divisor in range(2, math.isqrt(number) + 1)):
      yield number


def _splitmix64(state: int) -> Iterator[int]:
  """The outputs of the SplitMix64 generator, from this state."""
  while True:
    value = state = (state + 0x9E3779B97F4A7C15) % 2**64
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
      value = (value ^ value >> shift) * factor % 2**64
    yield value ^ value >> 31
