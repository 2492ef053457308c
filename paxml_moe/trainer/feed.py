"""Keeps the next batches ready on the devices."""

import collections
import concurrent.futures
from collections.abc import Iterator
from typing import NamedTuple

from paxml_moe.data.batch import Batch
from paxml_moe.data.inputs import Cursor, Reader
from paxml_moe.execution.program import Program

_AHEAD = 2


class Fed(NamedTuple):
  batch: Batch
  cursor: Cursor  # This host's position just after this batch, however far the reader has gone.
  skipped_records: int
  epoch: float


def prefetch(program: Program, reader: Reader, batch_size: int) -> Iterator[Fed]:
  """A reader's batches, read in a thread. Its errors come out at the batch that they belong to."""

  def read() -> Fed | None:
    if (batch := next(reader, None)) is None:
      return None
    epoch = reader.epoch  # First, since it may move a lane on to its next example.
    return Fed(program.put_batch(batch, batch_size), reader.cursor(), reader.skipped_records, epoch)

  thread = concurrent.futures.ThreadPoolExecutor(1, 'input')
  try:
    ahead = collections.deque(thread.submit(read) for _ in range(_AHEAD))
    while (fed := ahead.popleft().result()) is not None:
      ahead.append(thread.submit(read))
      yield fed
  finally:
    thread.shutdown(wait=False, cancel_futures=True)
