"""A multiplicative hash in 64-bit integers, computed in 32-bit words since JAX has x64 off."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp


class _Words(NamedTuple):
  """Integers of 64 bits, as two uint32 arrays."""

  low: jax.Array
  high: jax.Array


def xor_hash(ids: Sequence[jax.Array], multipliers: jax.Array, moduli: jax.Array) -> jax.Array:
  """(ids[0] * multipliers[0] ^ ids[1] * multipliers[1] ^ ...) % moduli, as NumPy gives it in int64.

  Args:
    ids: n int32 arrays [...], none negative.
    multipliers: [n, 2] int32: the low and the high word of each int64.
    moduli: [N] int32, all positive.

  Returns:
    [..., N] int32, not negative even where a product overflows into the sign bit.
  """
  words = jax.lax.bitcast_convert_type(multipliers, jnp.uint32)
  products = [_times(x.astype(jnp.uint32), _Words(*words[at])) for at, x in enumerate(ids)]
  mixed = functools.reduce(functools.partial(jax.tree.map, jnp.bitwise_xor), products)
  mixed = jax.tree.map(lambda word: word[..., None], mixed)
  return _remainder(mixed, moduli.astype(jnp.uint32)).astype(jnp.int32)


def _times(x: jax.Array, factor: _Words) -> _Words:
  """The product modulo 2^64. It finds the low word's carry from halves of 16 bits."""
  (x_high, x_low), (high, low) = ((y >> 16, y & 0xFFFF) for y in (x, factor.low))
  first = x_high * low + (x_low * low >> 16)
  second = x_low * high + (first & 0xFFFF)
  carry = x_high * high + (first >> 16) + (second >> 16)
  return _Words(x * factor.low, x * factor.high + carry)


def _remainder(x: _Words, moduli: jax.Array) -> jax.Array:
  """Long division, a bit at a time: a remainder is below 2^31, so doubling it cannot overflow."""
  # For a negative x, ~x is not negative, and x % m = m - 1 - ~x % m.
  is_negative = x.high >> 31 == 1
  low, high = (jnp.where(is_negative, ~word, word) for word in x)

  def take_bit(rest: jax.Array, bit: jax.Array) -> tuple[jax.Array, None]:
    return (rest << 1 | low >> bit & 1) % moduli, None

  rest, _ = jax.lax.scan(take_bit, high % moduli, jnp.arange(32, dtype=jnp.uint32)[::-1], unroll=8)
  return jnp.where(is_negative, moduli - 1 - rest, rest)
