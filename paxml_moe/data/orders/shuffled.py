"""Training on an indexed corpus: a new shuffle each epoch, with no replay on resuming."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence

from paxml_moe import errors
from paxml_moe.data import records, shuffling
from paxml_moe.data.orders.backlog import Backlog
from paxml_moe.data.orders.base import SHARED, End, Order, OrderSpec, State, end_of
from paxml_moe.data.orders.example_store import ExampleStore
from paxml_moe.data.packing import QueuedExample, RowPacker, Segment, count_rows
from paxml_moe.data.sources import base

Row = list[Segment]
# An example before it is read: its number in the packers' order, its index in the corpus, how many
# of its targets were packed before the batch size changed, and where NUM_EPOCHS ends in it, if so.
_Slot = tuple[int, int, int, int | None]
# A corpus counts as small with up to 1,024 examples, or up to 4 for each row of a batch.
_SMALL, _SMALL_FOR_EACH_ROW = 1024, 4
_INDEXES_AT_ONCE = 1 << 16
_epoch_key = functools.lru_cache(64)(shuffling.mix)


class Shuffled(Order):
  """In a batch of B rows, row r takes examples r, r + B, r + 2B, ... of the shuffled epochs.

  Rows are packed independently, so each host reads only the examples of its own rows.

  In a small corpus, rows that are in different epochs can reach the same text in the same batch.
  So there every host tracks all rows, from the examples' lengths alone. Once two rows would be
  duplicates, one packer takes over all rows, and postpones any duplicate to the next batch.
  With NUM_EPOCHS one packer fills all rows from the start, so that they all end in the same batch.

  Packers work on the examples' indexes in the corpus, for which `fill` puts in the examples.
  """

  def __init__(self, corpus: base.IndexedCorpus, spec: OrderSpec, state: State) -> None:
    self._spec, self._size, self._seed = spec, len(corpus), spec.seed or 0
    is_small = self._size <= max(_SMALL, _SMALL_FOR_EACH_ROW * spec.batch_size)
    self._tracks_all_rows, packers = spec.avoids_duplicates and is_small, state['lanes']
    self._store = ExampleStore(corpus, spec.row_limit, self._tracks_all_rows or SHARED in packers)
    self._end = None if spec.num_epochs is None else self._find_end(spec.num_epochs)
    self._backlogs = list(map(Backlog, state.get('backlogs', ())))
    self._postponed = [row for saved in state.get('postponed', ()) for row in self._refitted(saved)]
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
      (packer.entry.example for packer in self._packers.values() if packer.entry),
    )
    for row in own:
      filled[row] = [Segment(examples[index], start, stop) for index, start, stop in filled[row]]
    return filled

  def count_rows(self) -> int:
    assert self._end
    epoch, place, offset = self._packers[SHARED].cursor()
    first, shift = self._count((epoch, place)), sum(backlog.done for backlog in self._backlogs)
    # Only examples in a backlog or at the end are partly packed. The others are counted in bulk.
    bulk_start = max(first + 1, sum(map(len, self._backlogs)))
    bulk_stop = max(self._count(self._end[0]) - shift, bulk_start)

    def one_by_one(start: int, stop: float) -> Iterator[tuple[int, bool]]:
      for entry in self._entries(divmod(start, self._size)):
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
    num_epochs, packers, stride = self._spec.num_epochs, self._packers, self._stride
    if num_epochs and not self._postponed and packers[SHARED].unfinished_entry() is None:
      return num_epochs
    each = [self._count(p.cursor()) // stride + p.fraction_packed for p in packers.values()]
    done = sum(backlog.done for backlog in self._backlogs) + stride * sum(each) / max(len(each), 1)
    return min(done / self._size, num_epochs or math.inf)

  def _count(self, cursor: Sequence[int]) -> int:
    return cursor[0] * self._size + cursor[1]

  def _open(self, cursors: dict[str, list[int]]) -> None:
    self._stride = 1 if SHARED in cursors else self._spec.batch_size
    seq_len = self._spec.row_limit.seq_len
    self._packers = {name: RowPacker(self._entries, at, seq_len) for name, at in cursors.items()}

  def _use_one_packer(self, packers: dict[str, list[int]]) -> None:
    self._put_in_backlog(packers)
    self._open({SHARED: [0, 0, 0]})

  def _put_in_backlog(self, packers: dict[str, list[int]]) -> None:
    if cursors := [(self._count(cursor), cursor[2]) for cursor in packers.values()]:
      self._backlogs.append(Backlog(cursors))

  def _entries(self, start: base.Position) -> Iterator[QueuedExample]:
    def to_read(slot: _Slot) -> int | None:
      return None if self._store.has_length(slot[1]) else slot[1]

    slots, seq_len = self._slots(self._count(start)), self._spec.row_limit.seq_len
    ahead = self._store.ahead.prefetching(slots, to_read, len(self._packers), seq_len)
    for count, index, packed, end in ahead:
      targets, is_running_text = self._store.length(index)
      stop = targets if end is None else end
      yield QueuedExample(divmod(count, self._size), index, packed, stop, is_running_text)

  def _slots(self, first: int) -> Iterator[_Slot]:
    for count in itertools.count(first, self._stride):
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
      yield count, shuffling.permute(place, self._size, _epoch_key(self._seed, epoch)), packed, end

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
