"""Packs examples into rows, and rows into a Batch.

An example of n tokens takes n - 1 positions in a row, one for each target. When it is split between
rows, the next segment's first input is the last target of the one before, so that every target is
trained on exactly once.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, records
from paxml_moe.data.sources import base

_MAX_EXAMPLES_WITHOUT_TARGETS = 100_000
# Looking ahead. Changing any of these would change the batches of every resumed run.
_LOOK_AHEAD = 64  # How many examples the end of a row is chosen from.
_RECONSIDERED = 8  # How many of those may be examples that the row had already taken.
_NEGLIGIBLE_PADDING = 1 / 512  # The share of a row that is not worth a further search.


class Segment(NamedTuple):
  """The part of an example that is in one row: inputs [start, stop), and the tokens after them."""

  example: Any  # An Example, or its index in the corpus while it has not been read.
  start: int
  stop: int

  @classmethod
  def of(cls, example: records.Example) -> 'Segment':
    """The whole example."""
    return cls(example, 0, len(example.input_ids) - 1)


class QueuedExample(NamedTuple):
  """An example whose targets [start, stop) are still to be packed, and its place in the epochs."""

  position: base.Position
  example: Any
  start: int
  stop: int
  is_running_text: bool


class RowPacker:
  """Packs a sequence of examples into consecutive rows.

  Its cursor has three numbers for each example that has been read and is still waiting, and last
  for the newest one read: its epoch, its index in that epoch, and its targets already packed.
  """

  def __init__(
    self,
    open_entries: Callable[[base.Position], Iterator[QueuedExample]],
    cursor: Sequence[int],
    seq_len: int,
    fill_rows: bool = True,
    looks_ahead: bool = False,
  ) -> None:
    """`fill_rows` splits running text to leave no padding. Without it, as in evaluation, only
    an example longer than a row is split, so its loss does not depend on its neighbours.
    `looks_ahead` lets later examples go first, where they leave less padding.
    """
    self._saved = offsets_by_position(cursor)  # Those that have not been read again yet.
    self._entries = open_entries(min(self._saved))
    self.newest = max(self._saved)  # The position of the last example read.
    self._newest_stop = self._saved[self.newest]
    self.waiting = collections.deque[QueuedExample]()
    self._seq_len, self._fill_rows, self._looks_ahead = seq_len, fill_rows, looks_ahead

  def cursor(self) -> list[int]:
    offsets = {entry.position: entry.start for entry in self.waiting} | self._saved
    offsets.setdefault(self.newest, self._newest_stop)
    cursor: list[int] = []
    for (epoch, place), offset in sorted(offsets.items()):
      cursor += epoch, place, offset
    return cursor

  @property
  def progress(self) -> float:
    """The examples packed beyond those before `newest`: at most 1, and negative if some wait."""
    if self._saved == {self.newest: 0} and not self.waiting:
      return 0
    while self._saved and self._read():
      pass
    begun = sum(entry.start / entry.stop for entry in self.waiting if entry.start)
    return (self._newest_stop > 0) + begun - len(self.waiting)

  def next_row(self) -> list[Segment]:
    """The segments of the next row; none once the examples have ended."""
    row: list[QueuedExample] = []
    free, waiting = self._seq_len, self.waiting
    while free and (waiting or self._read()):
      entry = waiting[0]
      if (left := entry.stop - entry.start) <= free:
        row.append(waiting.popleft())
        free -= left
      elif not row or (self._fill_rows and (entry.is_running_text or left > self._seq_len)):
        row.append(entry._replace(stop=entry.start + free))
        waiting[0], free = entry._replace(start=entry.start + free), 0
      else:
        if self._looks_ahead:
          self._refill(row, free)
        break
    return [Segment(entry.example, entry.start, entry.stop) for entry in row]

  def has_ended(self) -> bool:
    return not (self.waiting or self._read())

  def _refill(self, row: list[QueuedExample], free: int) -> None:
    """Chooses the end of `row` again, from its last examples and the next ones of their epoch.

    The row keeps its first example, which has waited longest, so none is put off for ever.
    """
    waiting, epoch = self.waiting, self.waiting[0].position[0]
    if free <= (slack := int(self._seq_len * _NEGLIGIBLE_PADDING)):
      return
    for _ in range(min(len(row) - 1, _RECONSIDERED)):
      if row[-1].position[0] == epoch:
        waiting.appendleft(entry := row.pop())
        free += entry.stop - entry.start

    def lengths() -> Iterator[int]:
      unread = (waiting[-1] for _ in iter(self._read, False))
      for position, _, start, stop, _ in itertools.chain(tuple(waiting), unread):
        if position[0] != epoch:
          return
        yield stop - start

    chosen = fullest_subset(itertools.islice(lengths(), _LOOK_AHEAD), free, slack)
    for removed, number in enumerate(chosen):
      row.append(waiting[number - removed])
      del waiting[number - removed]

  def _read(self) -> bool:
    """Adds the next example with targets left to `waiting`. False if the examples have ended."""
    empty = 0
    for entry in self._entries:
      if entry.position > self.newest:
        self.newest, self._newest_stop = entry.position, entry.stop
        if self._saved:
          self._saved = {}
      elif entry.position in self._saved:
        entry = entry._replace(start=max(entry.start, self._saved.pop(entry.position)))
        if entry.position == self.newest:
          self._newest_stop = max(entry.start, entry.stop)
      else:
        continue  # It was packed ahead of its turn, before the cursor was saved.
      if entry.start < entry.stop:
        self.waiting.append(entry)
        return True
      if (empty := empty + 1) == _MAX_EXAMPLES_WITHOUT_TARGETS:
        raise errors.UserError(
          'The corpus is empty once tokenized: no document has two tokens, or LONG_EXAMPLES drops '
          'all.'
        )
    return False


def offsets_by_position(cursor: Sequence[int]) -> dict[base.Position, int]:
  """The examples that a `RowPacker`'s cursor names, oldest first, and their targets packed."""
  return {(cursor[at], cursor[at + 1]): cursor[at + 2] for at in range(0, len(cursor), 3)}


def fullest_subset(lengths: Iterable[int], room: int, slack: int) -> list[int]:
  """The indexes of the lengths with the largest sum that fits `room`, preferring early ones.

  It reads no further once some of them come within `slack` of filling the room.
  """
  sums, fitting = 1, (2 << room) - 1  # Bit n of `sums` is set if some subset adds up to n.
  tried = []  # For each length that fits: its index, itself, and the sums of those before it.
  for index, length in enumerate(lengths):
    if length <= room:
      tried.append((index, length, sums))
      sums |= (sums << length) & fitting
      if sums.bit_length() > room - slack:
        break
  total, chosen = sums.bit_length() - 1, []
  for index, length, earlier_sums in reversed(tried):
    if not earlier_sums >> total & 1:
      chosen.append(index)
      total -= length
  return chosen[::-1]


def count_rows(examples: Iterable[tuple[int, bool]], seq_len: int) -> int:
  """The number of rows that these (number of targets, is_running_text) fill, in their order."""
  used = 0  # Positions filled so far, including padding.
  for targets, is_running_text in examples:
    if not is_running_text and (free := -used % seq_len) < targets <= seq_len:
      used += free
    used += targets
  return -(-used // seq_len)


def assemble(
  rows: Sequence[Sequence[Segment]],
  seq_len: int,
  batch_fields: frozenset[str],
  routes: batch.RouteShape | None,
  extra_fields: Sequence[str] = (),
) -> batch.Batch:
  """A Batch of [len(rows), seq_len] with the optional fields that `batch_fields` names."""
  shape = (len(rows), seq_len)
  input_ids, labels, segment_ids, positions = (np.zeros(shape, np.int32) for _ in range(4))
  weights = np.zeros(shape, np.float32)
  per_target = {name: np.zeros_like(weights) for name in batch_fields - {records.ROUTES_FIELD}}
  extras = {name: np.zeros_like(weights) for name in extra_fields}
  forced = None
  if routes and records.ROUTES_FIELD in batch_fields:
    forced = np.full((*shape, len(routes.moe_layers), routes.top_k), batch.NO_EXPERT, np.int32)
  counting = np.arange(seq_len, dtype=np.int32)
  for row, segments in enumerate(rows):
    end = 0
    for segment, (example, start, stop) in enumerate(_documents(segments), 1):
      inputs, targets = slice(start, stop), slice(start + 1, stop + 1)
      places = row, slice(end, end := end + stop - start)
      input_ids[places] = example.input_ids[inputs]
      labels[places] = example.input_ids[targets]
      weights[places] = 1 if example.loss_mask is None else example.loss_mask[targets]
      segment_ids[places] = segment
      positions[places] = counting[: stop - start]
      for name, values in per_target.items():
        if (given := getattr(example, records.BATCH_FIELDS[name])) is None:
          raise _uneven_stream(records.BATCH_FIELDS[name])
        values[places] = given[targets]
      for name, values in extras.items():
        given = (example.extras or {})[name]
        values[places] = given[targets] if given.ndim else given
      recorded = example.routed_experts
      if forced is not None:
        forced[places] = batch.ROUTE_LIVE if recorded is None else recorded[inputs]
      elif recorded is not None:
        raise _uneven_stream('routed_experts')
  return batch.Batch(
    input_ids, labels, weights, segment_ids, positions, forced, **per_target, extras=extras or None
  )


def _documents(segments: Sequence[Segment]) -> Iterator[Segment]:
  """Splits each preference pair in two, so chosen answers get odd segments, rejected even."""
  for segment in segments:
    if (middle := segment.example.rejected_start) is None:
      yield segment
    else:
      yield from (segment._replace(stop=middle), segment._replace(start=middle))


def _uneven_stream(field: str) -> errors.UserError:
  return errors.UserError(
    f'Only some records of a stream have {field}. Its first records decide what a batch holds, so '
    'give the field to all of them, or read the data from files.'
  )
