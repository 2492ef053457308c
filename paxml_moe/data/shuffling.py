"""Seeded orders that are computed from any entry on, so that they need no memory and no replay.

Saved cursors count along these orders. Changing them would change the data of every resumed run.
"""

from typing import TypeVar

import numpy as np

Indexes = TypeVar('Indexes', int, np.ndarray)  # One index, or a uint64 array of them.
_MASK = (1 << 64) - 1
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # The golden ratio's fractional part, times 2**64.
_ROUNDS = 4


def mix(seed: int | Indexes, value: Indexes) -> Indexes:
  """A 64-bit hash of two integers: entry `value` of the SplitMix64 sequence from `seed`."""
  x = ((seed & _MASK) + (value + 1) * _GOLDEN_RATIO) & _MASK
  x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
  x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MASK
  return x ^ (x >> 31)


def shuffled_epochs(counts: np.ndarray, size: int, seed: int) -> np.ndarray:
  """Entries `counts` [N] of an endless sequence of permutations of range(size), as [N] uint64."""
  epochs, indexes = np.divmod(counts.astype(np.uint64), size)
  keys, left = mix(seed, epochs), np.arange(len(counts))
  while len(left):  # Cycle walking: permuting again until in range still gives a permutation.
    indexes[left] = _feistel(indexes[left], size, keys[left])
    left = left[indexes[left] >= size]
  return indexes


def _feistel(index: np.ndarray, size: int, key: np.ndarray) -> np.ndarray:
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
