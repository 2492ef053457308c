"""Batches for one host, and the cursor that lets any set of hosts continue them."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from paxml_moe import errors
from paxml_moe.data import batch, packing, records, shuffling
from paxml_moe.data.sources import base

Cursor = dict[str, Any]
_SHARED = 'all'


class Part(NamedTuple):
  """A corpus, and its weight in the mixture."""

  corpus: base.Corpus
  weight: float


class Layout(NamedTuple):
  """The global batch, and the rows of it that this host reads."""

  batch_size: int
  seq_len: int
  rows: Sequence[int]
  routes: batch.RouteShape | None
  extra_fields: Sequence[str] = ()


def common_fields(parts: Sequence[Part]) -> frozenset[str]:
  """The optional fields of a mixture's batches."""
  each = [part.corpus.batch_fields for part in parts]
  in_any = frozenset().union(*each)
  common = in_any.intersection(*each) | (in_any & {records.ROUTES_FIELD})
  for field in sorted(in_any - common):
    name = records.BATCH_FIELDS[field]
    records.notify(f'Only some parts of the mixture have {name}, so it is left out of every batch.')
  return common


class Reader(Iterator[batch.Batch]):
  """This host's rows of each global batch.

  In training, row r of B is a lane that takes entries r, r + B, r + 2B, ... of the shuffled epochs
  of an indexed corpus. Rows do not depend on each other, so a host reads only its own. A stream,
  and any corpus in evaluation, has one lane that every host follows to fill all rows in turn.
  In a mixture each part has its own lanes, and each row of each batch draws on one part.
  """

  def __init__(
    self, parts: Sequence[Part], layout: Layout, seed: int | None, cursor: Cursor | None
  ) -> None:
    """Without a seed it evaluates: one pass over each part in turn."""
    self._parts, self._layout, self._seed = parts, layout, seed
    self._fields = common_fields(parts)
    total = sum(part.weight for part in parts)
    self._bounds = list(itertools.accumulate(part.weight / total for part in parts[:-1]))
    if cursor and cursor['batch_size'] != layout.batch_size:
      raise errors.UserError(
        f'The saved input position is for a global batch of {cursor["batch_size"]} rows, not '
        f'{layout.batch_size}.'
      )
    self._batches = cursor['batches'] if cursor else 0
    self._lanes: dict[tuple[int, int | str], packing.Lane] = {}
    for number, part in enumerate(parts):
      by_row = seed is not None and isinstance(part.corpus, base.IndexedCorpus)
      owners: Sequence[int | str] = layout.rows if by_row else [_SHARED]
      self._lanes |= {(number, owner): self._lane(number, owner, cursor) for owner in owners}
    self._skipped_before = 0
    if cursor:
      self._skipped_before = max(0, cursor['skipped_records'] - self.skipped_records)

  @property
  def skipped_records(self) -> int:
    """The broken records in all the files, and those that streams have met so far."""
    return self._skipped_before + sum(part.corpus.skipped_records for part in self._parts)

  def cursor(self) -> Cursor:
    """The position after the last batch returned, for this host's rows."""
    return {
      'batches': self._batches,
      'batch_size': self._layout.batch_size,
      'skipped_records': self.skipped_records,
      'lanes': {_lane_name(*key): lane.cursor() for key, lane in self._lanes.items()},
    }

  def __next__(self) -> batch.Batch:
    next_row = self._next_evaluation_row if self._seed is None else self._next_training_row
    rows = [next_row(row) for row in range(self._layout.batch_size)]
    if self._seed is None and not any(rows):
      raise StopIteration
    self._batches += 1
    own, layout = [rows[row] for row in self._layout.rows], self._layout
    return packing.assemble(own, layout.seq_len, self._fields, layout.routes, layout.extra_fields)

  def _next_training_row(self, row: int) -> list[packing.Piece]:
    point = shuffling.spread(self._batches * self._layout.batch_size + row, self._seed or 0)
    number = bisect.bisect(self._bounds, point)
    lane = self._lanes.get((number, row)) or self._lanes.get((number, _SHARED))
    return lane.next_row() if lane else []

  def _next_evaluation_row(self, _: int) -> list[packing.Piece]:
    return next(filter(None, (lane.next_row() for lane in self._lanes.values())), [])

  def _lane(self, number: int, owner: int | str, cursor: Cursor | None) -> packing.Lane:
    seed = None if self._seed is None else shuffling.mix(self._seed, number)
    feed: Any = functools.partial(self._parts[number].corpus.feed, seed=seed)
    start = [0, 0, 0]
    if isinstance(owner, int):
      feed, start = functools.partial(feed, stride=self._layout.batch_size), [0, owner, 0]
    if cursor and (start := cursor['lanes'].get(_lane_name(number, owner))) is None:
      raise errors.UserError(
        f'The saved input position lacks row {owner}: it is for other data, or for one host only.'
      )
    return packing.Lane(feed, start, self._layout.seq_len, fill_rows=seed is not None)


def merge_cursors(cursors: Sequence[Cursor]) -> Cursor:
  """Joins every host's cursor after the same batch into one that suits any split into hosts."""
  if len(batches := {cursor['batches'] for cursor in cursors}) != 1:
    raise ValueError(f'Cursors must be from the same batch, not from {sorted(batches)}.')
  lanes = {name: lane for cursor in cursors for name, lane in cursor['lanes'].items()}
  return cursors[0] | {'lanes': dict(sorted(lanes.items()))}


def _lane_name(part: int, owner: int | str) -> str:
  return f'{part}/{owner}'
