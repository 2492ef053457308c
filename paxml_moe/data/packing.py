"""Packs examples into rows, and rows into a Batch.

An example of n tokens takes n - 1 places, one for each target. When it is split, the next piece
starts with the last target of the piece before, so no target is lost or seen twice.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, records
from paxml_moe.data.sources import base

_MAX_EXAMPLES_WITHOUT_TARGETS = 100_000


class Piece(NamedTuple):
  """The inputs [start, stop) of an example, and the targets one place later."""

  example: records.Example
  start: int
  stop: int


class Lane:
  """Cuts one feed of examples into rows. Three integers say where it stands."""

  def __init__(
    self,
    open_feed: Callable[[base.Position], base.Feed],
    cursor: Sequence[int],
    seq_len: int,
    fill_rows: bool,
  ) -> None:
    """With `fill_rows` false, where an example is split does not depend on its neighbours."""
    epoch, place, self._offset = cursor
    self._position = (epoch, place)
    self._feed = open_feed(self._position)
    self._example: records.Example | None = None
    self._seq_len, self._fill_rows = seq_len, fill_rows

  def cursor(self) -> list[int]:
    return [*self._position, self._offset]

  def next_row(self) -> list[Piece]:
    """The pieces of the next row; none once the feed has ended."""
    pieces: list[Piece] = []
    free = self._seq_len
    while free and (example := self._unfinished_example()):
      left = len(example.input_ids) - 1 - self._offset
      may_split = self._fill_rows and (example.is_running_text or left > self._seq_len)
      if left > free and pieces and not may_split:
        break
      taken = min(left, free)
      pieces.append(Piece(example, self._offset, self._offset + taken))
      self._offset += taken
      free -= taken
    return pieces

  def _unfinished_example(self) -> records.Example | None:
    for _ in range(_MAX_EXAMPLES_WITHOUT_TARGETS):
      if self._example and self._offset < len(self._example.input_ids) - 1:
        return self._example
      if (entry := next(self._feed, None)) is None:
        return None
      if self._example:  # Otherwise this is the example that the cursor points into.
        self._offset = 0
      self._position, self._example = entry
    raise errors.UserError('The corpus is empty once tokenized: no document has two tokens.')


def assemble(
  rows: Sequence[Sequence[Piece]],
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
  for row, pieces in enumerate(rows):
    end = 0
    for segment, (example, start, stop) in enumerate(pieces, 1):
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


def _uneven_stream(field: str) -> errors.UserError:
  return errors.UserError(
    f'Only some records of a stream have {field}. Its first records decide what a batch holds, so '
    'give the field to all of them, or read the data from files.'
  )
