"""Batches for one host, and the cursor that lets any set of hosts continue them."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from paxml_moe import errors
from paxml_moe.data import batch, orders, packing, records, shuffling
from paxml_moe.data.sources import base

Cursor = dict[str, Any]


def common_fields(corpora: Iterable[base.Corpus]) -> frozenset[str]:
  """The optional fields of a mixture's batches."""
  each = [corpus.batch_fields for corpus in corpora]
  in_any = frozenset().union(*each)
  common = in_any.intersection(*each) | (in_any & {records.ROUTES_FIELD})
  for field in sorted(in_any - common):
    name = records.BATCH_FIELDS[field]
    records.notify(f'Only some parts of the mixture have {name}, so it is left out of every batch.')
  return common


class Reader(Iterator[batch.Batch]):
  """This host's rows of each global batch.

  In a mixture each corpus has its own order, and each row of a batch comes from one corpus.
  """

  def __init__(
    self,
    parts: Sequence[base.Corpus],
    spec: orders.OrderSpec,
    limits: batch.ModelLimits,
    conventions: Mapping[str, Any],
    weights: Sequence[float] = (1,),
    cursor: Cursor | None = None,
  ) -> None:
    """`conventions` are those of `PackedInput`, which the cursor saves."""
    self._parts, self._spec, self._limits, self._conventions = parts, spec, limits, conventions
    self._fields = common_fields(parts)
    self._bounds = list(itertools.accumulate(weight / sum(weights) for weight in weights[:-1]))
    unread = [{'shuffle': number, 'lanes': {}} for number in range(len(parts))]
    cursor = cursor or new_cursor(unread, 0, spec.batch_size, [])
    self._skipped_before, states = 0, part_states(cursor)
    self._check(cursor, len(states))
    self._skipped_before = max(0, (cursor['skipped_records'] or 0) - self.skipped_records)
    self.batches = cursor['batches']  # Batches read since the job began.
    self._resting = cursor.get('resting', [])
    self._shuffles = [state['shuffle'] for state in states]
    self._orders = list(map(self._order, parts, states))

  @property
  def has_stream(self) -> bool:
    """Whether any part is a stream, of which every host has to read all records."""
    return not all(isinstance(part, base.IndexedCorpus) for part in self._parts)

  @property
  def skipped_records(self) -> int:
    """The broken records in all the files, and those that streams have met so far."""
    return self._skipped_before + sum(part.skipped_records for part in self._parts)

  @property
  def epoch(self) -> float:
    """The epochs completed so far. For a mixture, those of the corpus that has had the fewest."""
    return min(order.epochs_done for order in self._orders)

  @property
  def most_epochs(self) -> float:
    """The epochs completed by the corpus that has had the most."""
    return max(order.epochs_done for order in self._orders)

  def cursor(self) -> Cursor:
    """The position after the last batch returned, for this host's rows."""
    states = [
      order.state() | {'shuffle': shuffle}
      for order, shuffle in zip(self._orders, self._shuffles, strict=True)
    ]
    place = new_cursor(states, self.batches, self._spec.batch_size, self._resting)
    return place | {'skipped_records': self.skipped_records, **self._conventions}

  def __next__(self) -> batch.Batch:
    spec, limits, rows = self._spec, self._limits, self._next_rows()
    if (spec.seed is None or spec.num_epochs is not None) and not any(rows.values()):
      raise StopIteration
    self.batches += 1
    own = [rows.get(row, []) for row in spec.own_rows]
    seq_len = spec.row_limit.seq_len
    return packing.assemble(own, seq_len, self._fields, limits.routes, limits.extra_fields)

  def count_batches(self) -> int:
    """The number of batches until NUM_EPOCHS ends. The reader cannot be used afterwards."""
    return -(-self._orders[0].count_rows() // self._spec.batch_size)

  def _next_rows(self) -> dict[int, list[packing.Segment]]:
    size, seed, rows = self._spec.batch_size, self._spec.seed, dict[int, list[packing.Segment]]()
    if len(self._orders) == 1:
      return self._orders[0].fill(range(size))
    assert seed is not None, 'Evaluation reads the parts of a mixture one by one.'
    wanted = collections.defaultdict(list)
    for row in range(size):
      point = shuffling.low_discrepancy_point(self.batches * size + row, seed)
      wanted[bisect.bisect(self._bounds, point)].append(row)
    for number, its_rows in wanted.items():
      rows |= self._orders[number].fill(its_rows)
    return rows

  def _order(self, part: base.Corpus, state: orders.State) -> orders.Order:
    spec = self._spec
    if spec.seed is not None:
      spec = spec._replace(seed=shuffling.mix(spec.seed, state['shuffle']))
      if isinstance(part, base.IndexedCorpus):
        return orders.Shuffled(part, spec, state)
    return orders.Streamed(part, spec, state)

  def _check(self, cursor: Cursor, num_parts: int) -> None:
    if num_parts != len(self._parts):
      raise errors.UserError('The saved input position is for another number of parts.')
    if cursor['batch_size'] != self._spec.batch_size:
      raise errors.UserError(
        f'The saved input position is for a global batch of {cursor["batch_size"]} rows, not '
        f'{self._spec.batch_size}.'
      )
    if not self.has_stream and cursor['skipped_records'] not in (None, self.skipped_records):
      raise errors.UserError(
        f'The saved input position is for a corpus without {cursor["skipped_records"]} broken '
        f'records, and now {self.skipped_records} are skipped, so the order would change. Put '
        'MAX_RECORD_BYTES back as it was.'
      )


def part_states(cursor: Cursor) -> list[orders.State]:
  """Splits a cursor into the position of each corpus of the mixture."""
  packers: dict[int, dict[str, list[int]]] = collections.defaultdict(dict)
  for name, packer in cursor['lanes'].items():
    number, _, owner = name.partition('/')
    packers[int(number)][owner] = packer
  parts = cursor.get('parts') or [{'shuffle': number} for number in sorted(packers)]
  return [part | {'lanes': packers[number]} for number, part in enumerate(parts)]


def new_cursor(
  states: Sequence[orders.State], batches: int, batch_size: int, resting: list[orders.State]
) -> Cursor:
  """The inverse of `part_states`. `resting` holds the states of corpora of earlier phases."""
  return {
    'batches': batches,
    'batch_size': batch_size,
    'skipped_records': None,
    'resting': resting,
    'parts': [{key: value for key, value in state.items() if key != 'lanes'} for state in states],
    'lanes': {
      f'{number}/{owner}': packer
      for number, state in enumerate(states)
      for owner, packer in state['lanes'].items()
    },
  }


def merge_cursors(cursors: Sequence[Cursor]) -> Cursor:
  """Merges the hosts' cursors into one, from which any number of hosts can resume."""
  if len(batches := {cursor['batches'] for cursor in cursors}) != 1:
    raise ValueError(f'Cursors must be from the same batch, not from {sorted(batches)}.')
  packers = {name: packer for cursor in cursors for name, packer in cursor['lanes'].items()}
  return cursors[0] | {'lanes': dict(sorted(packers.items()))}
