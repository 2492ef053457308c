"""The order of a stream, and of evaluation: every host packs all rows, and keeps its own."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from paxml_moe import errors
from paxml_moe.data import records
from paxml_moe.data.orders.base import SHARED, End, Order, OrderSpec, State, end_of
from paxml_moe.data.packing import QueuedExample, RowPacker, Segment, offsets_by_position
from paxml_moe.data.sources import base


class Streamed(Order):
  def __init__(self, corpus: base.Corpus, spec: OrderSpec, state: State) -> None:
    if (cursor := (state['lanes'] or {SHARED: [0, 0, 0]}).get(SHARED)) is None:
      raise errors.UserError('The saved input position is for other data.')
    self._corpus, self._spec = corpus, spec
    self._end: End | None = None
    self._size = 0  # Examples in an epoch, counted only for NUM_EPOCHS.
    if spec.num_epochs is not None:
      self._find_end(spec.num_epochs)
    seq_len, is_training = spec.row_limit.seq_len, spec.seed is not None
    entries = functools.partial(self._resumed_entries, max(offsets_by_position(cursor)))
    self._packer = RowPacker(
      entries, cursor, seq_len, is_training, is_training and spec.looks_ahead
    )

  def fill(self, rows: Sequence[int]) -> dict[int, list[Segment]]:
    return {row: self._packer.next_row() for row in rows}

  def count_rows(self) -> int:
    return sum(1 for _ in iter(self._packer.next_row, []))

  def state(self) -> State:
    return {'lanes': {SHARED: self._packer.cursor()}}

  @property
  def epochs_done(self) -> float:
    if self._spec.num_epochs is None:
      return self._packer.cursor()[0]
    if self._packer.has_ended():
      return self._spec.num_epochs
    progress, (epoch, place) = self._packer.progress, self._packer.newest
    return min(epoch + (place + progress) / self._size, self._spec.num_epochs)

  def _resumed_entries(
    self, newest: base.Position, start: base.Position
  ) -> Iterator[QueuedExample]:
    """The broken records between `start` and `newest` were counted before the cursor was saved."""
    skipped = self._corpus.skipped_records
    for entry in self._entries(start):
      if start < entry.position <= newest:
        self._corpus.skipped_records = skipped
      yield entry

  def _entries(self, start: base.Position) -> Iterator[QueuedExample]:
    for position, example in self._corpus.feed(start, self._spec.seed):
      if self._end and position > self._end[0]:
        return
      example = self._spec.row_limit.fit(example)
      stop = self._end[1] if self._end and position == self._end[0] else len(example.input_ids) - 1
      yield QueuedExample(position, example, 0, max(stop, 0), example.is_running_text)

  def _find_end(self, num_epochs: float) -> None:
    records.notify('Reading the stream through, to count its steps for NUM_EPOCHS.', logging.INFO)
    skipped, last = self._corpus.skipped_records, int(num_epochs)
    entries = itertools.takewhile(lambda entry: entry.position[0] == last, self._entries((last, 0)))
    lengths = np.fromiter(((entry.stop, entry.is_running_text) for entry in entries), 'i4,?')
    self._corpus.skipped_records = skipped  # Training will count the skipped records again.
    self._size, tokens = len(lengths), int(lengths['f0'].sum())
    self._end = end_of(num_epochs, (length.item() for length in lengths), tokens)
