"""Packs examples into rows, and rows into a Batch.

An example of n tokens takes n - 1 positions in a row, one for each target. When it is split between
rows, the next segment's first input is the last target of the one before, so that every target is
trained on exactly once.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, records
from paxml_moe.data.sources import base

_MAX_EXAMPLES_WITHOUT_TARGETS = 100_000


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

  Its cursor is [epoch, index in that epoch, tokens of that example that are already packed].
  """

  def __init__(
    self,
    open_entries: Callable[[base.Position], Iterator[QueuedExample]],
    cursor: Sequence[int],
    seq_len: int,
    fill_rows: bool = True,
  ) -> None:
    """`fill_rows` splits running text to leave no padding. Without it, as in evaluation, only
    an example longer than a row is split, so its loss does not depend on its neighbours.
    """
    epoch, place, self._offset = cursor
    self._position = (epoch, place)
    self._entries = open_entries(self._position)
    self.entry: QueuedExample | None = None
    self._seq_len, self._fill_rows = seq_len, fill_rows

  def cursor(self) -> list[int]:
    return [*self._position, self._offset]

  @property
  def fraction_packed(self) -> float:
    """The fraction of the current example that is already in rows."""
    if self.entry is None and self._offset:
      self._advance()
    return min(self._offset / self.entry.stop, 1) if self.entry and self.entry.stop > 0 else 0

  def next_row(self) -> list[Segment]:
    """The segments of the next row; none once the examples have ended."""
    segments: list[Segment] = []
    free = self._seq_len
    while free and (entry := self.unfinished_entry()):
      left = entry.stop - self._offset
      may_split = self._fill_rows and (entry.is_running_text or left > self._seq_len)
      if left > free and segments and not may_split:
        break
      taken = min(left, free)
      segments.append(Segment(entry.example, self._offset, self._offset + taken))
      self._offset += taken
      free -= taken
    return segments

  def unfinished_entry(self) -> QueuedExample | None:
    for _ in range(_MAX_EXAMPLES_WITHOUT_TARGETS):
      if self.entry and self._offset < self.entry.stop:
        return self.entry
      if not self._advance():
        return None
    raise errors.UserError(
      'The corpus is empty once tokenized: no document has two tokens, or LONG_EXAMPLES drops all.'
    )

  def _advance(self) -> bool:
    if (entry := next(self._entries, None)) is None:
      return False
    resumes_here = self.entry is None and entry.position == self._position
    self._offset = max(self._offset if resumes_here else 0, entry.start)
    self._position, self.entry = entry.position, entry
    return True


def count_rows(examples: Iterable[tuple[int, bool]], seq_len: int) -> int:
  """The number of rows that training packs these (number of targets, is_running_text) into."""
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
