"""Rectangular parts of an array, such as a device's shard or a stored chunk."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

Box = tuple[range, ...]  # The indices that the part has along each axis.


def whole(shape: Sequence[int]) -> Box:
  return tuple(map(range, shape))


def of(index: Any, shape: Sequence[int]) -> Box:
  """The box that a tuple of slices takes from an array of this shape."""
  return tuple(range(size)[cut] for cut, size in zip(index, shape, strict=True))


def slices(box: Box) -> tuple[slice, ...]:
  return tuple(slice(axis.start, axis.stop) for axis in box)


def relative(box: Box, outer: Box) -> Box:
  pairs = zip(box, outer, strict=True)
  return tuple(range(axis.start - base.start, axis.stop - base.start) for axis, base in pairs)


def overlap(first: Box, second: Box) -> Box:
  """What two boxes share. If that is nothing, one of its ranges is empty."""
  pairs = zip(first, second, strict=True)
  return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)


def tiles(box: Box, shape: Sequence[int]) -> Iterator[Box]:
  """Cuts a box at the multiples of `shape`."""
  cuts = (
    [
      range(max(start, axis.start), min(start + step, axis.stop))
      for start in range(axis.start - axis.start % step, axis.stop, step)
    ]
    for axis, step in zip(box, shape, strict=True)
  )
  return itertools.product(*cuts)
