"""Prefetches the examples of a corpus in a bucket, many at a time, before they are needed."""

import collections
import functools
import itertools
import pathlib
import shutil
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from paxml_moe.data import cache, files, records
from paxml_moe.utils.daemon_pool import DaemonPool

T = TypeVar('T')
_THREADS = DaemonPool(96, 'read_ahead')  # Enough threads to keep a core busy at 30 ms a request.
_LARGEST_COPY = 4 << 30
ReadRange = Callable[[int, int], bytes]  # Reads (offset, length) of a file.
_TOKENS_AHEAD, _ROWS_AHEAD = 1 << 18, 2
Fetched = Callable[[], records.Example]  # Parses an example whose bytes have been read.


def index_readers(indexes: Sequence[files.DataFile]) -> list[ReadRange]:
  """A reader for each index. Remote ones are copied to disk, which halves the requests made."""
  starts = [0, *itertools.accumulate(index.size for index in indexes)]
  if starts[-1] > _LARGEST_COPY or not any(index.path.is_in_bucket for index in indexes):
    return [index.read_range for index in indexes]

  def copy(folder: pathlib.Path) -> None:
    with open(folder / 'indexes', 'wb') as copied:
      for index in indexes:
        with index.open(decompress=False) as stream:
          shutil.copyfileobj(stream, copied)

  with cache.entry(indexes, 'copy', copy) as (folder, _):
    file = cache.OpenFile(folder / 'indexes')
    cache.announce(folder, f'The index {indexes[0].name}{", with others" * (len(indexes) > 1)}')

  def read(start: int, stop: int, offset: int, length: int) -> bytes:
    return file.read_range(start + offset, max(min(length, stop - start - offset), 0))

  return [functools.partial(read, *ends) for ends in itertools.pairwise(starts)]


class ReadAhead:
  """Reads a corpus. A remote one's examples are fetched in threads, and dropped after use."""

  def __init__(self, fetch: Callable[[int], Fetched], is_remote: bool) -> None:
    self._fetch, self._is_remote = fetch, is_remote
    self._pending = weakref.WeakValueDictionary[int, Future[Fetched]]()
    # The examples and tokens read so far, starting from a guess at an example's mean length.
    self._examples, self._tokens = 1, 4096

  def prefetching(
    self,
    items: Iterable[T],
    index_of: Callable[[Any], int | None] = int,
    readers: int = 1,
    tokens_at_once: int = 0,
  ) -> Iterator[T]:
    """Yields the same items, and starts to fetch their examples before they are asked for.

    Args:
      items: Each stands for an example that is about to be asked for.
      index_of: An item's example, or None if it needs none.
      readers: How many such sequences are read at once, and share the prefetching budget.
      tokens_at_once: How many tokens the caller takes from this sequence at a time.
    """
    if not self._is_remote:
      yield from items
      return
    tokens = max(_TOKENS_AHEAD // readers, _ROWS_AHEAD * tokens_at_once)
    started = (
      (item, None if (at := index_of(item)) is None else self._start(at)) for item in items
    )
    waiting = collections.deque(itertools.islice(started, 1))
    while waiting:
      wanted = 2 + tokens * self._examples // self._tokens
      waiting.extend(itertools.islice(started, max(wanted - len(waiting), 0)))
      yield waiting[0][0]
      waiting.popleft()

  def examples(self, indexes: Iterable[int]) -> Iterator[records.Example]:
    return map(self.example, self.prefetching(indexes))

  def example(self, index: int) -> records.Example:
    if not self._is_remote:
      return self._fetch(index)()
    example = self._start(index).result()()
    self._examples, self._tokens = self._examples + 1, self._tokens + len(example.input_ids) + 1
    return example

  def _start(self, index: int) -> Future[Fetched]:
    if (pending := self._pending.get(index)) is None:
      self._pending[index] = pending = _THREADS.submit(lambda: self._fetch(index))
    return pending
