"""Reads the examples of a distant corpus many at a time, before they are needed."""

import collections
import concurrent.futures
import functools

from paxml_moe.data import records
from paxml_moe.data.sources import base

# An example takes two requests, one after the other. At 30 ms each, 64 give 1,000 a second.
_THREADS = 96
_AHEAD = 384


class ReadAhead(base.IndexedCorpus):
  """It keeps nothing once it has been asked for, so it is no cache."""

  lookahead = _AHEAD

  def __init__(self, corpus: base.IndexedCorpus) -> None:
    self._corpus, self.cache_key = corpus, corpus.cache_key
    self._coming = collections.OrderedDict[int, concurrent.futures.Future[records.Example]]()

  def __len__(self) -> int:
    return len(self._corpus)

  def expect(self, index: int) -> None:
    if index not in self._coming:
      self._coming[index] = _threads().submit(self._corpus.example, index)
      if len(self._coming) > 16 * _AHEAD:  # Some are never asked for.
        self._coming.popitem(last=False)[1].cancel()

  def example(self, index: int) -> records.Example:
    if (coming := self._coming.pop(index, None)) is None:
      return self._corpus.example(index)
    try:
      return coming.result()
    except Exception:  # The rest would fail as slowly, and keep the process from ending.
      while self._coming:
        self._coming.popitem()[1].cancel()
      raise


@functools.cache
def _threads() -> concurrent.futures.Executor:
  return concurrent.futures.ThreadPoolExecutor(_THREADS, 'read_ahead')
