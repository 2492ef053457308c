"""Training on an indexed corpus: a new shuffle each epoch, with no replay on resuming."""

import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import packing, records, shuffling
from paxml_moe.data.orders.backlog import Backlog
from paxml_moe.data.orders.base import SHARED, Order, OrderSpec, State, end_of
from paxml_moe.data.orders.example_store import ExampleStore
from paxml_moe.data.packing import QueuedExample, RowPacker, Segment
from paxml_moe.data.sources import base

Row = list[Segment]
# For avoiding duplicate rows in a batch, a corpus is small if its number of examples is at most
# max(_SMALL, _SMALL_FOR_EACH_ROW * batch size).
_SMALL, _SMALL_FOR_EACH_ROW = 1024, 4
# How many shuffled indexes are computed at once, when packing examples and when only counting them.
_CHUNK, _COUNTING_CHUNK = 256, 1 << 16


class Shuffled(Order):
  """In a batch of B rows, row r takes examples r, r + B, r + 2B, ... of the shuffled epochs.

  Rows are packed independently, so each host reads only the examples of its own rows.

  In a small corpus, rows that are in different epochs can reach the same text in the same batch.
  So there every host tracks all rows, from the examples' lengths alone. Once two rows would be
  duplicates, one packer takes over all rows, and postpones any duplicate to the next batch.
  With NUM_EPOCHS one packer fills all rows from the start, so that they all end in the same batch.

  Packers see only an example's index and length. `fill` replaces the indexes with the examples.
  """

  def __init__(self, corpus: base.IndexedCorpus, spec: OrderSpec, state: State) -> None:
    self._spec, self._size, self._seed = spec, len(corpus), spec.seed or 0
    is_small = self._size <= max(_SMALL, _SMALL_FOR_EACH_ROW * spec.batch_size)
    self._tracks_all_rows, packers = spec.avoids_duplicates and is_small, state['lanes']
    self._store = ExampleStore(corpus, spec.row_limit, self._tracks_all_rows or SHARED in packers)
    self._last, self._last_stop = self._find_end(spec.num_epochs)
    self._backlogs = list(map(Backlog, state.get('backlogs', ())))
    self._postponed = [row for saved in state.get('postponed', ()) for row in self._refitted(saved)]
    if SHARED in packers:
      self._open({SHARED: packers[SHARED]})
    elif spec.num_epochs:
      self._use_one_packer(packers)
    else:
      if state.get('batch_size', spec.batch_size) != spec.batch_size:
        self._put_in_backlog(packers)
        packers = {}
      rows = range(spec.batch_size) if self._tracks_all_rows else spec.own_rows
      if missing := packers and [row for row in rows if str(row) not in packers]:
        raise errors.UserError(
          f'The saved input position lacks row {missing[0]}: it is for other data, or for one host '
          'only.'
        )
      self._open({str(row): packers.get(str(row), [0, row, 0]) for row in rows})

  def fill(self, rows: Sequence[int]) -> dict[int, Row]:
    if SHARED in self._packers:
      filled = dict(zip(rows, self._distinct_rows(len(rows)), strict=False))
    else:
      before = self.state()['lanes'] if self._tracks_all_rows else None
      filled = {row: packer.next_row() for row in rows if (packer := self._packers.get(str(row)))}
      if before and self._has_avoidable_duplicates(list(filled.values())):
        message = 'The corpus is small, so rows are now packed in sequence to avoid duplicates.'
        records.notify(message, logging.INFO)
        self._use_one_packer(before)
        return self.fill(rows)
    own = filled.keys() & self._spec.own_rows
    examples = self._store.batch(
      {segment.example for row in own for segment in filled[row]},
      (entry.example for packer in self._packers.values() for entry in packer.waiting),
    )
    for row in own:
      filled[row] = [Segment(examples[index], start, stop) for index, start, stop in filled[row]]
    return filled

  def count_rows(self) -> int:
    packer = self._packers[SHARED]
    if self._spec.looks_ahead and not self._store.is_all_running_text():
      return len(self._postponed) + sum(1 for _ in iter(packer.next_row, []))
    # Examples that are packed in order can be counted many times faster.
    epoch, place, offset = packer.cursor()
    first = self._count((epoch, place))

    def unpacked() -> Iterator[tuple[int, bool]]:
      for counts, indexes, packed, is_last in self._chunks(first, _COUNTING_CHUNK):
        targets, is_running_text = self._store.lengths(indexes)
        starts = np.maximum(packed, offset * (counts == first))
        left = np.where(is_last, self._last_stop, targets) - starts
        yield from _zipped(left.clip(0), is_running_text)

    return len(self._postponed) + packing.count_rows(unpacked(), self._spec.row_limit.seq_len)

  def state(self) -> State:
    rest = {
      'backlogs': [backlog.packers for backlog in self._backlogs],
      'postponed': [[list(segment) for segment in row] for row in self._postponed],
    }
    packers = {name: packer.cursor() for name, packer in self._packers.items()}
    return {'lanes': packers} | {name: value for name, value in rest.items() if value}

  @property
  def epochs_done(self) -> float:
    """Epochs by examples read. A host that tracks only its own rows assumes the rest keep pace."""
    num_epochs, packers, stride = self._spec.num_epochs, self._packers, self._stride
    if num_epochs and not self._postponed and packers[SHARED].has_ended():
      return num_epochs
    each = [p.progress + self._count(p.newest) // stride for p in packers.values()]
    done = sum(backlog.done for backlog in self._backlogs) + stride * sum(each) / max(len(each), 1)
    return min(done / self._size, num_epochs or math.inf)

  def _count(self, position: base.Position) -> int:
    return position[0] * self._size + position[1]

  def _open(self, cursors: dict[str, list[int]]) -> None:
    self._stride = 1 if SHARED in cursors else self._spec.batch_size
    seq_len, looks_ahead = self._spec.row_limit.seq_len, self._spec.looks_ahead
    self._packers = {
      name: RowPacker(self._entries, cursor, seq_len, looks_ahead=looks_ahead)
      for name, cursor in cursors.items()
    }

  def _use_one_packer(self, packers: dict[str, list[int]]) -> None:
    self._put_in_backlog(packers)
    self._open({SHARED: [0, 0, 0]})

  def _put_in_backlog(self, packers: dict[str, list[int]]) -> None:
    def counted(cursor: list[int]) -> list[int]:
      offsets = packing.offsets_by_position(cursor).items()
      return [number for position, offset in offsets for number in (self._count(position), offset)]

    if packers:
      self._backlogs.append(Backlog(list(map(counted, packers.values()))))

  def _entries(self, start: base.Position) -> Iterator[QueuedExample]:
    def to_read(slot: tuple[int, ...]) -> int | None:
      return None if self._store.has_length(slot[1]) else slot[1]

    slots = (slot for chunk in self._chunks(self._count(start), _CHUNK) for slot in _zipped(*chunk))
    readers, seq_len = len(self._packers), self._spec.row_limit.seq_len
    ahead = self._store.ahead.prefetching(slots, to_read, readers, seq_len)
    for count, index, packed, is_last in ahead:
      targets, is_running_text = self._store.length(index)
      stop = self._last_stop if is_last else targets
      yield QueuedExample(divmod(count, self._size), index, packed, stop, is_running_text)

  def _chunks(self, first: int, size: int) -> Iterator[tuple[np.ndarray, ...]]:
    """A packer's examples from number `first` of its order on, as arrays of up to `size`.

    Yields their numbers, their indexes in the corpus, how many of their targets were packed before
    the batch size changed, and whether each is the example in which NUM_EPOCHS ends.
    """
    for start in itertools.count(first, size * self._stride):
      counts = in_epochs = start + self._stride * np.arange(size)
      packed, is_behind = np.zeros(size, int), np.zeros(size, bool)
      for backlog in reversed(self._backlogs):
        is_behind |= in_epochs < backlog.size
        in_epochs, offsets = backlog.earlier(in_epochs)
        packed = np.maximum(packed, offsets)
      indexes = shuffling.shuffled_epochs(in_epochs, self._size, self._seed)
      is_read = in_epochs <= self._last
      yield tuple(array[is_read] for array in (counts, indexes, packed, in_epochs == self._last))
      # Stop at an example beyond NUM_EPOCHS, unless it was left unread when the batch size changed:
      # those examples come out of order, so ones within NUM_EPOCHS may still follow.
      if not (is_read | is_behind).all():
        return

  def _find_end(self, num_epochs: float | None) -> tuple[float, int]:
    """The number in the shuffled epochs of the last example, and the offset at which it ends."""
    if num_epochs is None:
      return math.inf, 0

    def last_epoch() -> Iterator[tuple[int, bool]]:
      counts = range(int(num_epochs) * self._size, int(num_epochs + 1) * self._size)
      for start in counts[::_COUNTING_CHUNK]:
        chunk = np.arange(start, min(start + _COUNTING_CHUNK, counts.stop))
        indexes = shuffling.shuffled_epochs(chunk, self._size, self._seed)
        yield from _zipped(*self._store.lengths(indexes))

    position, offset = end_of(num_epochs, last_epoch(), self._store.measure())
    return self._count(position), offset

  def _distinct_rows(self, count: int) -> list[Row]:
    rows: dict[tuple[Segment, ...], Row] = {}
    waiting, copies = iter(self._postponed), list[Row]()
    candidates = itertools.chain(waiting, iter(self._packers[SHARED].next_row, []))
    # After two batches' worth of duplicates, the corpus is too small for a batch of distinct rows.
    while len(rows) < count and len(copies) < 2 * count and (row := next(candidates, None)):
      if rows.setdefault(tuple(row), row) is not row:
        copies.append(row)
    lacking = count - len(rows)
    self._postponed = [*copies[lacking:], *waiting]
    return [*rows.values(), *copies[:lacking]]

  def _has_avoidable_duplicates(self, rows: list[Row]) -> bool:
    """Whether rows repeat, or nearly repeat a stretch of text, though other text is left."""
    seq_len = self._spec.row_limit.seq_len
    alone = sorted(row[0] for row in rows if len(row) == 1)
    if len(set(map(tuple, rows))) == len(rows) and not any(
      first.example == other.example
      and 2 * (first.stop - other.start) > seq_len
      and self._store.length(first.example)[0] >= len(rows) * seq_len
      for first, other in itertools.pairwise(alone)
    ):
      return False
    covered, reached = 0, Segment(-1, 0, 0)
    for segment in sorted(itertools.chain(*rows)):
      start = max(segment.start, reached.stop if reached.example == segment.example else 0)
      if segment.stop > start:
        covered, reached = covered + segment.stop - start, segment
    targets = (self._store.length(index)[0] for index in range(self._size))
    return any(total > covered for total in itertools.accumulate(targets))

  def _refitted(self, saved: Sequence[Sequence[int]]) -> list[Row]:
    """A saved row as rows that fit: several, if MAX_SEQ_LEN has been lowered since."""
    seq_len = self._spec.row_limit.seq_len
    row = [
      Segment(index, start, min(stop, self._store.length(index)[0])) for index, start, stop in saved
    ]
    sizes = [stop - start for _, start, stop in row]
    if all(size > 0 for size in sizes) and sum(sizes) <= seq_len:
      return [row]
    cuts = ((index, at, stop) for index, start, stop in row for at in range(start, stop, seq_len))
    return [[Segment(index, at, min(at + seq_len, stop))] for index, at, stop in cuts]


def _zipped(*arrays: np.ndarray) -> Iterator[Any]:
  return zip(*(array.tolist() for array in arrays), strict=True)
