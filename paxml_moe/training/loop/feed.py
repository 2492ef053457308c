"""Puts batches on the devices, and prefetches them in a thread."""

import collections
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from paxml_moe.data import packing
from paxml_moe.data.batch import Batch
from paxml_moe.data.inputs import Cursor, Reader
from paxml_moe.data.records import Example
from paxml_moe.errors import RunError, UserError
from paxml_moe.program import Program
from paxml_moe.utils.daemon_pool import DaemonPool

_AHEAD = 2


class InputBatch(NamedTuple):
  batch: Any  # A `Batch` on the devices. In RL, the prompts to sample completions for.
  cursor: Cursor  # This host's data position just after this batch. The reader is further ahead.
  skipped_records: int
  epoch: float
  ready: float  # When the batch was ready, by `time.perf_counter`.
  fault: Exception | None = None  # Set if reading failed. The batch is then a placeholder.
  metrics: Mapping[str, float] = {}
  completions: Mapping[str, Any] = {}  # A few of the samples in the batch, with their rewards.


def prefetch(
  program: Program,
  reader: Reader,
  batch_size: int,
  skipped: Collection[int] = (),
  on_skip: Callable[[], None] = lambda: None,
) -> Iterator[InputBatch]:
  """Reads batches ahead in a thread, and leaves out those whose numbers are in `skipped`.

  A read error is raised only when the caller asks for the batch that failed.
  """

  def read() -> InputBatch | None:
    while (batch := next(reader, None)) is not None and reader.batches in skipped:
      on_skip()
    if batch is None:
      return None
    epoch = reader.epoch  # Read the epoch first: `cursor()` may advance the data position.
    batch = program.put_batch(batch, batch_size) if isinstance(batch, Batch) else batch
    return InputBatch(batch, reader.cursor(), reader.skipped_records, epoch, time.perf_counter())

  thread = DaemonPool(1, 'input')
  try:
    ahead = collections.deque(thread.submit(read) for _ in range(_AHEAD))
    while (inputs := ahead.popleft().result()) is not None:
      ahead.append(thread.submit(read))
      yield inputs
  finally:
    thread.close()


def put_examples(
  program: Program, sequences: Sequence[Sequence[Example]], fields: frozenset[str]
) -> Batch:
  """Builds a batch on the devices from examples that every host has, such as scored rollouts.

  `sequences` holds the examples to pack into each sequence. `fields` names the optional fields.
  """
  own_rows, limits = program.local_rows(len(sequences)), program.limits
  local = [list(map(packing.Segment.of, sequences[row])) for row in own_rows]
  batch = packing.assemble(local, program.seq_len, fields, limits.routes, limits.extra_fields)
  return program.put_batch(batch, len(sequences))


def with_placeholders(
  batches: Iterator[InputBatch], program: Program, like: Batch
) -> Iterator[InputBatch]:
  """After an input error, yields placeholder batches whose NaN loss makes a step be skipped.

  The other hosts are already waiting for this one in the step's collectives. The skipped step tells
  them of the error, so that all can save a checkpoint and stop.
  """
  try:
    yield from batches
  except (UserError, RunError) as fault:
    rows = len(program.local_rows(program.batch_size))
    empty = jax.tree.map(lambda field: np.zeros((rows, *field.shape[1:]), field.dtype), like)
    batch = program.put_batch(empty._replace(weights=empty.weights + np.nan), program.batch_size)
    yield from itertools.repeat(InputBatch(batch, {}, 0, 0, time.perf_counter(), fault))
