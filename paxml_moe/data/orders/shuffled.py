"""Training on an indexed corpus: a new shuffle each epoch, with no replay on resuming."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paxml_moe import errors
from paxml_moe.data import records, shuffling
from paxml_moe.data.orders.backlog import Backlog
from paxml_moe.data.orders.base import SHARED, End, Order, OrderSpec, State, end_of
from paxml_moe.data.orders.example_store import ExampleRef, ExampleStore
from paxml_moe.data.packing import QueuedExample, RowPacker, Segment, count_rows
from paxml_moe.data.sources import base

Row = list[Segment]
# A corpus counts as small with up to 1,024 examples, or up to 4 for each row of a batch.
_SMALL, _SMALL_FOR_EACH_ROW = 1024, 4
_WORTH_SHARING = 1 << 14  # Rows share one copy of any example that has over this many tokens.
_INDEXES_AT_ONCE = 1 << 16
_epoch_key = functools.lru_cache(64)(shuffling.mix)


class _Slot(NamedTuple):
  """A position in the order that a packer reads, before the example at it is loaded."""

  number: int
  example: int  # The example's index in the corpus.
  packed: int  # How many of the example's targets were packed before the batch size changed.
  end: int | None  # The offset in the example at which NUM_EPOCHS ends, or None.


class Shuffled(Order):
  """In a batch of B rows, row r takes examples r, r + B, r + 2B, ... of the shuffled epochs.

  Rows are packed independently, so each host reads only the examples of its own rows.

  In a small corpus, rows that are in different epochs can reach the same text in the same batch.
  So there every host tracks all rows, from the examples' lengths alone. Once two rows would be
  duplicates, one packer takes over all rows, and postpones any duplicate to the next batch.
  With NUM_EPOCHS one packer fills all rows from the start, so that they all end in the same batch.
  """

  def __init__(self, corpus: base.IndexedCorpus, spec: OrderSpec, state: State) -> None:
    self._spec, self._size, self._seed = spec, len(corpus), spec.seed or 0
    self._store = ExampleStore(corpus, spec.row_limit)
    self._holding: dict[int, ExampleRef] = {}  # Each row's last example, which may be unfinished.
    self._backlogs = list(map(Backlog, state.get('backlogs', ())))
    self._postponed = [row for saved in state.get('postponed', ()) for row in self._refitted(saved)]
    self._end = None if spec.num_epochs is None else self._find_end(spec.num_epochs)
    is_small = self._size <= max(_SMALL, _SMALL_FOR_EACH_ROW * spec.batch_size)
    self._tracks_all_rows = spec.avoids_duplicates and is_small
    packers = state['lanes']
    if SHARED in packers:
      self._open({SHARED: packers[SHARED]})
    elif self._end:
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
    elif not self._tracks_all_rows:
      return {row: packer.next_row() for row in rows if (packer := self._packers.get(str(row)))}
    else:
      before = self.state()['lanes']
      filled = {row: self._packers[str(row)].next_row() for row in rows}
      if self._has_avoidable_duplicates(list(filled.values())):
        message = 'The corpus is small, so rows are now packed in sequence to avoid duplicates.'
        records.notify(message, logging.INFO)
        self._use_one_packer(before)
        return self.fill(rows)
    own = filled.keys() & self._spec.own_rows
    wanted = self._store.ahead.prefetching(part.example for row in own for part in filled[row])
    holding = {index: self._store.hold(index) for index in wanted}
    for row in own:
      held = [holding[segment.example] for segment in filled[row]]
      filled[row] = [
        Segment(ref.example, *segment[1:]) for ref, segment in zip(held, filled[row], strict=True)
      ]
      self._holding |= {row: held[-1]} if held else {}
    self._store.release()
    return filled

  def count_rows(self) -> int:
    assert self._end
    epoch, place, offset = self._packers[SHARED].cursor()
    first, shift = self._count((epoch, place)), sum(backlog.done for backlog in self._backlogs)
    # Only examples in a backlog or at the end are partly packed. The others are counted in bulk.
    bulk_start = max(first + 1, sum(map(len, self._backlogs)))
    bulk_stop = max(self._count(self._end[0]) - shift, bulk_start)

    def one_by_one(start: int, stop: float) -> Iterator[tuple[int, bool]]:
      for entry in self._entries(1, True, 1, divmod(start, self._size)):
        if (count := self._count(entry.position)) >= stop:
          return
        packed = max(entry.start, offset * (count == first))
        yield max(entry.stop - packed, 0), entry.is_running_text

    examples = itertools.chain(
      one_by_one(first, bulk_start),
      itertools.chain.from_iterable(self._lengths(bulk_start + shift, bulk_stop + shift)),
      one_by_one(bulk_stop, math.inf),
    )
    return len(self._postponed) + count_rows(examples, self._spec.row_limit.seq_len)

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
    num_epochs, packers = self._spec.num_epochs, self._packers
    if num_epochs and not self._postponed and packers[SHARED].unfinished_entry() is None:
      return num_epochs
    stride = 1 if SHARED in packers else self._spec.batch_size
    each = [
      self._count(packer.cursor()) // stride + packer.fraction_packed for packer in packers.values()
    ]
    done = sum(backlog.done for backlog in self._backlogs) + stride * sum(each) / max(len(each), 1)
    return min(done / self._size, num_epochs or math.inf)

  def _count(self, cursor: Sequence[int]) -> int:
    return cursor[0] * self._size + cursor[1]

  def _open(self, cursors: dict[str, list[int]]) -> None:
    is_shared = SHARED in cursors
    entries = functools.partial(
      self._entries,
      1 if is_shared else self._spec.batch_size,
      is_shared or self._tracks_all_rows,
      len(cursors),
    )
    seq_len = self._spec.row_limit.seq_len
    self._packers = {
      name: RowPacker(entries, cursor, seq_len, True) for name, cursor in cursors.items()
    }

  def _use_one_packer(self, packers: dict[str, list[int]]) -> None:
    self._put_in_backlog(packers)
    self._open({SHARED: [0, 0, 0]})

  def _put_in_backlog(self, packers: dict[str, list[int]]) -> None:
    if cursors := [(self._count(cursor), cursor[2]) for cursor in packers.values()]:
      self._backlogs.append(Backlog(cursors))

  def _entries(
    self, stride: int, by_index: bool, packers: int, start: base.Position
  ) -> Iterator[QueuedExample]:
    def to_read(slot: _Slot) -> int | None:
      return None if by_index and self._store.has_length(slot.example) else slot.example

    slots, length = self._slots(self._count(start), stride), self._spec.row_limit.seq_len
    for count, index, packed, end in self._store.ahead.prefetching(slots, to_read, packers, length):
      example: int | records.Example = index
      if by_index:
        stop, is_running_text = self._store.length(index)
      else:
        example = (held := self._store.hold(index, _WORTH_SHARING)).example
        stop, is_running_text = len(held.example.input_ids) - 1, held.example.is_running_text
      stop = stop if end is None else end
      yield QueuedExample(divmod(count, self._size), example, packed, stop, is_running_text)

  def _slots(self, first: int, stride: int) -> Iterator[_Slot]:
    for count in itertools.count(first, stride):
      true_count, packed, is_behind, end = count, 0, False, None
      for backlog in reversed(self._backlogs):
        is_behind |= true_count < len(backlog)
        true_count, offset = backlog.earlier(true_count)
        packed = max(packed, offset)
      epoch, place = divmod(true_count, self._size)
      if self._end and (epoch, place) >= self._end[0]:
        if (epoch, place) == self._end[0]:
          end = self._end[1]
        elif is_behind:
          continue
        else:
          return
      index = shuffling.permute(place, self._size, _epoch_key(self._seed, epoch))
      yield _Slot(count, index, packed, end)

  def _lengths(self, start: int, stop: int) -> Iterator[Iterator[tuple[int, bool]]]:
    """The lengths of the examples from `start` to `stop` of the shuffled epochs, in chunks."""
    while start < stop:
      epoch, place = divmod(start, self._size)
      count = min(stop - start, self._size - place, _INDEXES_AT_ONCE)
      key = _epoch_key(self._seed, epoch)
      yield self._store.lengths(shuffling.permute_range(place, place + count, self._size, key))
      start += count

  def _find_end(self, num_epochs: float) -> End:
    tokens, start = self._store.measure(), int(num_epochs) * self._size
    last_epoch = itertools.chain.from_iterable(self._lengths(start, start + self._size))
    return end_of(num_epochs, last_epoch, tokens)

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
      and self._store.length(first.example, keep=False)[0] >= len(rows) * seq_len
      for first, other in itertools.pairwise(alone)
    ):
      return False
    covered, reached = 0, Segment(-1, 0, 0)
    for segment in sorted(itertools.chain(*rows)):
      start = max(segment.start, reached.stop if reached.example == segment.example else 0)
      if segment.stop > start:
        covered, reached = covered + segment.stop - start, segment
    targets = (self._store.length(index, keep=False)[0] for index in range(self._size))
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
