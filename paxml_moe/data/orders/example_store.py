"""An indexed corpus's examples as they are packed, and their lengths."""

import dataclasses
import logging
import pathlib
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from paxml_moe.data import cache, records
from paxml_moe.data.long_examples import RowLimit
from paxml_moe.data.sources import base, read_ahead

_UNKNOWN = -1
_ANNOUNCED_EXAMPLES = 1000


@dataclasses.dataclass
class ExampleRef:
  """Wraps an example so that it can be cached weakly, which Python does not allow for a tuple."""

  example: records.Example


class ExampleStore:
  def __init__(self, corpus: base.IndexedCorpus, row_limit: RowLimit) -> None:
    self._corpus, self._row_limit = corpus, row_limit
    self.ahead = read_ahead.ReadAhead(corpus.fetch, corpus.is_remote)
    # Many rows are often in the middle of the same few very long documents, and share one copy.
    self._in_use: weakref.WeakValueDictionary[int, ExampleRef] = weakref.WeakValueDictionary()
    self._just_read: list[ExampleRef] = []
    self._lengths: np.ndarray | None = None  # By example: 2 * targets + is_running_text.

  def hold(self, index: int, if_longer_than: int = 0) -> ExampleRef:
    """Reads an example. One above `if_longer_than` tokens is cached while a reference is held."""
    if not self._in_use or (held := self._in_use.get(index)) is None:
      held = ExampleRef(self._row_limit.fit(self.ahead.example(index)))
      if len(held.example.input_ids) > if_longer_than:
        self._in_use[index] = held
    return held

  def length(self, index: int, keep: bool = True) -> tuple[int, bool]:
    """An example's (number of targets, is_running_text). `keep` caches it until `release`."""
    if self._lengths is None:
      self._lengths = np.full(len(self._corpus), _UNKNOWN, np.int32)
    if (length := int(self._lengths[index])) == _UNKNOWN:
      held = self.hold(index)
      self._just_read += [held] * keep
      self._lengths[index] = length = _length(held.example)
    return length >> 1, bool(length & 1)

  def has_length(self, index: int) -> bool:
    return self._lengths is not None and self._lengths[index] != _UNKNOWN

  def release(self) -> None:
    self._just_read.clear()

  def measure(self) -> int:
    """Finds every example's length, and returns the number of targets in an epoch."""
    corpus = self._corpus

    def measured() -> np.ndarray:
      if len(corpus) > _ANNOUNCED_EXAMPLES:
        records.notify(f'Counting the tokens of {len(corpus):,} examples.', logging.INFO)
      examples = map(self.ahead.example, self.ahead.prefetching(range(len(corpus))))
      return np.fromiter(map(_length, map(self._row_limit.fit, examples)), '<i4', len(corpus))

    def build(folder: pathlib.Path) -> dict[str, Any]:
      measured().tofile(folder / 'lengths')
      return {}

    if corpus.cache_key is None:
      self._lengths = measured()
    else:
      with cache.entry([], (corpus.cache_key, self._row_limit), build) as (folder, _):
        self._lengths = np.fromfile(folder / 'lengths', '<i4')
    return int((self._lengths >> 1).sum())

  def lengths(self, indexes: np.ndarray) -> Iterator[tuple[int, bool]]:
    """The `length` of many examples, after `measure`."""
    assert self._lengths is not None
    found = self._lengths[indexes]
    return zip((found >> 1).tolist(), (found & 1).astype(bool).tolist(), strict=True)


def _length(example: records.Example) -> int:
  return 2 * max(len(example.input_ids) - 1, 0) + example.is_running_text
