"""Seeded orders that are computed entry by entry, so that they need no memory and no replay.

Saved cursors count along these orders. Changing them would change the data of every resumed run.
"""

from typing import TypeVar

import numpy as np

Indexes = TypeVar('Indexes', int, np.ndarray)  # One index, or a uint64 array of them.
_MASK = (1 << 64) - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # The golden ratio's fractional part, times 2**64.
_ROUNDS = 4


def mix(seed: int, value: Indexes) -> Indexes:
  """A 64-bit hash of two integers: entry `value` of the SplitMix64 sequence from `seed`."""
  x = ((seed & _MASK) + (value + 1) * _GOLDEN_RATIO) & _MASK
  x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
  x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
  return x ^ (x >> 31)


def permute(index: int, size: int, key: int) -> int:
  """Entry `index` of the permutation of range(size) that `key` picks."""
  while (index := _feistel(index, size, key)) >= size:
    pass  # Cycle walking: re-permuting until the index is in range still gives a permutation.
  return index


def permute_range(start: int, stop: int, size: int, key: int) -> np.ndarray:
  """`permute` of each index from `start` to `stop`, as [stop - start] uint64."""
  found = _feistel(np.arange(start, stop, dtype=np.uint64), size, key)
  while len(outside := np.flatnonzero(found >= size)):
    found[outside] = _feistel(found[outside], size, key)
  return found


def _feistel(index: Indexes, size: int, key: int) -> Indexes:
  """Permutes the integers below the next power of two from `size`."""
  bits = max(2, (size - 1).bit_length())
  low_bits, high_bits = bits // 2, bits - bits // 2
  low_mask, high_mask = (1 << low_bits) - 1, (1 << high_bits) - 1
  high, low = index >> low_bits, index & low_mask
  for step in range(0, _ROUNDS, 2):
    high = (high + mix(key + step, low)) & high_mask
    low = (low + mix(key + step + 1, high)) & low_mask
  return high << low_bits | low


def low_discrepancy_point(index: int, seed: int) -> float:
  """A point in [0, 1). Any run of consecutive indexes covers that range evenly."""
  return ((mix(seed, 0) + index * _GOLDEN_RATIO) & _MASK) / 2**64
