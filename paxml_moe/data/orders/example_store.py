"""An indexed corpus's examples as they are packed, and their lengths."""

import logging
import pathlib
from collections.abc import Iterable

import numpy as np

from paxml_moe.data import cache, records
from paxml_moe.data.long_examples import RowLimit
from paxml_moe.data.sources import base, read_ahead

_UNKNOWN = -1
_ANNOUNCED_EXAMPLES = 1000


class ExampleStore:
  """Holds each example that it reads until the next `batch`, so that rows share one copy of it."""

  def __init__(self, corpus: base.IndexedCorpus, row_limit: RowLimit, keeps_lengths: bool) -> None:
    self._corpus, self._row_limit, self._held = corpus, row_limit, dict[int, records.Example]()
    self.ahead = read_ahead.ReadAhead(corpus.fetch, corpus.is_remote)
    # For each example, 2 * (number of target tokens) + is_running_text, or _UNKNOWN.
    self._lengths = np.full(len(corpus) if keeps_lengths else 0, _UNKNOWN, np.int32)

  def has_length(self, index: int) -> bool:
    return index < len(self._lengths) and self._lengths[index] != _UNKNOWN

  def length(self, index: int) -> tuple[int, bool]:
    """An example's (number of targets, is_running_text)."""
    length = int(self._lengths[index]) if self.has_length(index) else _length(self._read(index))
    if index < len(self._lengths):
      self._lengths[index] = length
    return length >> 1, bool(length & 1)

  def lengths(self, indexes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The `length` of [N] examples as two [N] arrays, after `measure`."""
    found = self._lengths[indexes]
    return found >> 1, found & 1

  def is_all_running_text(self) -> bool:
    """Whether every example can be split to fill a row, after `measure`."""
    return bool((self._lengths & 1).all())

  def batch(self, indexes: set[int], unfinished: Iterable[int]) -> dict[int, records.Example]:
    """A batch's examples by index. Of the others, only the `unfinished` are held any longer."""
    for index in self.ahead.prefetching(indexes - self._held.keys()):
      self._read(index)
    self._held = {index: self._held[index] for index in self._held.keys() & {*indexes, *unfinished}}
    return self._held

  def measure(self) -> int:
    """Finds every example's length, and returns the number of targets in an epoch."""
    size, key = len(self._corpus), self._corpus.cache_key

    def measured() -> np.ndarray:
      if size > _ANNOUNCED_EXAMPLES:
        records.notify(f'Counting the tokens of {size:,} examples.', logging.INFO)
      examples = map(self._row_limit.fit, self.ahead.examples(range(size)))
      return np.fromiter(map(_length, examples), '<i4', size)

    def build(folder: pathlib.Path) -> None:
      measured().tofile(folder / 'lengths')

    if key is None:
      self._lengths = measured()
    else:
      with cache.entry([], (key, self._row_limit), build) as (folder, _):
        self._lengths = np.fromfile(folder / 'lengths', '<i4')
    return int((self._lengths >> 1).sum())

  def _read(self, index: int) -> records.Example:
    if index not in self._held:
      self._held[index] = self._row_limit.fit(self.ahead.example(index))
    return self._held[index]


def _length(example: records.Example) -> int:
  return 2 * max(len(example.input_ids) - 1, 0) + example.is_running_text
