"""Reads the examples of a distant corpus many at a time, before they are needed."""

import collections
import concurrent.futures
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from paxml_moe.data import files, records
from paxml_moe.data.sources import base

# An example takes two requests, one after the other. At 30 ms each, 60 threads give 1,000 a second.
_THREADS = 96
_TOKENS_AHEAD, _TURNS_AHEAD = 1 << 18, 2
_Coming = concurrent.futures.Future[Callable[[], records.Example]]


def if_distant(corpus: base.IndexedCorpus, found: Sequence[files.File]) -> base.IndexedCorpus:
  """Several threads must be able to `fetch` from `corpus` at once."""
  return _ReadAhead(corpus) if any(file.place.is_in_bucket for file in found) else corpus


class _ReadAhead(base.IndexedCorpus):
  """It keeps no example that has been used, so it is no cache."""

  def __init__(self, corpus: base.IndexedCorpus) -> None:
    self._corpus, self.cache_key = corpus, corpus.cache_key
    self.batch_fields, self.heeded_options = corpus.batch_fields, corpus.heeded_options
    self.skipped_records = corpus.skipped_records
    self._coming = weakref.WeakValueDictionary[int, _Coming]()
    self._examples, self._tokens = 1, 4096  # So far, after a cautious guess.

  def __len__(self) -> int:
    return len(self._corpus)

  def announced(
    self,
    items: Iterable[base.T],
    index_of: Callable[[Any], int | None] = int,
    readers: int = 1,
    tokens_at_once: int = 0,
  ) -> Iterator[base.T]:
    tokens = max(_TOKENS_AHEAD // readers, _TURNS_AHEAD * tokens_at_once)
    waiting = collections.deque[tuple[base.T, _Coming | None]]()
    for item in items:
      waiting.append((item, None if (index := index_of(item)) is None else self._start(index)))
      while len(waiting) > 1 + tokens * self._examples // self._tokens:
        yield waiting[0][0]
        waiting.popleft()
    while waiting:
      yield waiting[0][0]
      waiting.popleft()

  def example(self, index: int) -> records.Example:
    try:
      example = self._start(index).result()()
    except Exception:  # The rest would fail as slowly, and keep the process from ending.
      for coming in list(self._coming.values()):
        coming.cancel()
      raise
    self._examples, self._tokens = self._examples + 1, self._tokens + len(example.input_ids) + 1
    return example

  def _start(self, index: int) -> _Coming:
    if (coming := self._coming.get(index)) is None or coming.cancelled():
      self._coming[index] = coming = _threads().submit(self._corpus.fetch, index)
    return coming


@functools.cache
def _threads() -> concurrent.futures.Executor:
  return concurrent.futures.ThreadPoolExecutor(_THREADS, 'read_ahead')
