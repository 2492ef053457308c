"""Rotary position embeddings (RoPE), and the frequency scalings that extend the context length."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe.base_layer import Context, Layer
from paxml_moe.errors import UserError, check_choice, check_range
from paxml_moe.kernels import backend


@dataclasses.dataclass(frozen=True)
class RopeScaling:
  """Divides every frequency by `factor`. Subclasses blend scaled and unscaled frequencies."""

  factor: float = 1.0

  def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
    slowed = self._slowed_share(frequencies, theta)
    return frequencies * (1 - slowed + slowed / self.factor)

  def _slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
    return np.ones_like(frequencies)


@dataclasses.dataclass(frozen=True)
class BandedScaling(RopeScaling):
  """Llama 3.1's scaling, by how many rotations a frequency makes in `original_length` tokens.

  It scales those below `low_turns` rotations, keeps those above `high_turns`, and blends between.
  """

  original_length: int = 8192
  low_turns: float = 1.0
  high_turns: float = 4.0

  def _slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
    turns = self.original_length * frequencies / (2 * math.pi)
    if self.high_turns == self.low_turns:
      return (turns < self.low_turns).astype(float)
    return np.clip((self.high_turns - turns) / (self.high_turns - self.low_turns), 0, 1)


@dataclasses.dataclass(frozen=True)
class YarnScaling(RopeScaling):
  """YaRN: like `BandedScaling`, but it blends by the pair's index."""

  original_length: int = 4096
  low_turns: float = 1.0
  high_turns: float = 32.0
  round_bounds: bool = True

  def _slowed_share(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
    check_range('Under YaRN, ROPE_THETA', theta, above=1)
    pairs = len(frequencies)
    first, last = (
      pairs * math.log(self.original_length / (2 * math.pi * turns)) / math.log(theta)
      for turns in (self.high_turns, self.low_turns)
    )
    if self.round_bounds:
      first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - first) / (last - first or 1e-3), 0, 1)


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
  """The correction by which YaRN sharpens attention over a stretched context."""
  return 1 + 0.1 * strength * math.log(max(factor, 1))


def _rotate_half(x: jax.Array, left: np.ndarray, right: np.ndarray) -> jax.Array:
  """Each pair of channels (a, b) of x [..., H] becomes (-b, a). Any other channel becomes 0."""
  size = x.shape[-1]
  matrix = np.zeros((size, size), np.float32)
  matrix[left, right], matrix[right, left] = 1, -1
  # A TPU swaps channels faster by a matmul than by a shuffle. On a GPU, `jnp.flip` fuses with the
  # ops around it, whereas a matmul would be a separate kernel.
  if backend.current().name != 'gpu' or not len(left):
    return jnp.matmul(x, matrix.astype(x.dtype), precision='highest')
  start, stop = left[0], right[-1] + 1
  pairs = x[..., start:stop].reshape(*x.shape[:-1], -1, 2, right[0] - start)
  swapped = jnp.flip(pairs, -2).reshape(*x.shape[:-1], -1)
  swapped = jnp.pad(swapped, [(0, 0)] * (x.ndim - 1) + [(start, size - stop)])
  return swapped * matrix.sum(0).astype(x.dtype)


class Rope(Layer):
  """Rotates pairs of channels of x [B, T, N, H] by their token's position.

  Attributes:
    theta: The base of the wavelengths.
    pairing: 'halves' pairs channel i with i + R/2 of the R rotated ones; 'adjacent', 2i with 2i+1.
    rotated_dims: R, the number of channels that are rotated. None is all of H.
    side: Whether the R channels are the first or the last of H.
    moving_share: The fraction of the pairs that are rotated, from the highest frequency down.
    scaling: Scales the frequencies for a longer context.
    magnitude: Multiplies the rotated channels.
  """

  theta: float = 10_000.0
  pairing: Literal['halves', 'adjacent'] = 'halves'
  rotated_dims: int | None = None
  side: Literal['first', 'last'] = 'first'
  moving_share: float = 1.0
  scaling: RopeScaling | None = None
  magnitude: float = 1.0

  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    return self.rotate(x, ctx.positions)

  def rotate(self, x: jax.Array, positions: jax.Array) -> jax.Array:
    """Applies RoPE to x at the given positions [B, T]. Negated positions undo the rotation."""
    check_choice('RoPE pairing', self.pairing, ('halves', 'adjacent'))
    check_choice('RoPE side', self.side, ('first', 'last'))
    check_range('ROPE_THETA', self.theta, above=0)
    check_range('The width of a head', size := x.shape[-1], at_most=2**13)
    dims = size if self.rotated_dims is None else self.rotated_dims
    if dims % 2 or dims > size:
      raise UserError(f'RoPE cannot rotate {dims} channels of a head of {size} in pairs.')
    channels = np.arange(dims) + (0 if self.side == 'first' else size - dims)
    left, right = channels.reshape(2, -1) if self.pairing == 'halves' else channels.reshape(-1, 2).T

    frequencies, magnitudes = np.zeros(size, np.float32), np.ones(size, np.float32)
    frequencies[left] = frequencies[right] = self._frequencies(dims)
    magnitudes[channels] = self.magnitude
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    rotated = _rotate_half(x, left, right)
    return (x * (jnp.cos(angles) * magnitudes) + rotated * (jnp.sin(angles) * magnitudes)).astype(
      x.dtype
    )

  def _frequencies(self, dims: int) -> np.ndarray:
    frequencies = float(self.theta) ** (-np.arange(0, dims, 2) / dims)
    if self.scaling is not None:
      frequencies = self.scaling(frequencies, self.theta)
    return frequencies * (np.arange(dims // 2) < int(self.moving_share * dims // 2))


class PositionTemperature(Layer):
  """Multiplies queries x [B, T, N, H] by 1 + strength * ln(1 + (position + 1) // period)."""

  period: int = 8192
  strength: float = 0.1

  def __call__(self, x: jax.Array, ctx: Context) -> jax.Array:
    periods = ((ctx.positions + 1) // self.period).astype(jnp.float32)
    return (x * (1 + self.strength * jnp.log1p(periods))[..., None, None]).astype(x.dtype)
