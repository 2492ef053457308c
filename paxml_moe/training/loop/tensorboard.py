"""Writes TensorBoard's event files without importing TensorFlow, which takes seconds."""

import time
from collections.abc import Mapping
from typing import Any

from paxml_moe.errors import explaining_write_errors
from paxml_moe.metric_writers import Run


class TensorBoard:
  """A `MetricWriter` for a run that resumes after `step`. A failed write is a `RunError`."""

  def __init__(self, run: Run, step: int) -> None:
    # TensorBoard's higher-level writers import TensorFlow if it is installed.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    self._event_class, self._folder = Event, run.local_dir / 'summaries' / 'train'
    with explaining_write_errors(self._folder):
      self._folder.mkdir(parents=True, exist_ok=True)
      # TensorBoard reads the files of a run's launches in the order of their names.
      file = self._folder / f'events.out.tfevents.{time.time():.6f}'
      self._records = RecordWriter(file.open('wb'))
    self._write(file_version='brain.Event:2')
    # On a START event, TensorBoard drops what earlier launches logged from that step on. It ignores
    # a run's first START, and releases up to 0.2.0 wrote none, so every launch writes two.
    for _ in range(2):
      self._write(step=step + 1, session_log={'status': 'START'})

  def write_hparams(self, hparams: Mapping[str, Any]) -> None:
    """Does nothing, since the job folder has the config."""

  def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
    values = [{'tag': name, 'simple_value': value} for name, value in scalars.items()]
    self._write(step=step, summary={'value': values})

  def flush(self) -> None:
    """Does nothing, since each event is flushed as it is written."""

  def close(self) -> None:
    with explaining_write_errors(self._folder):
      self._records.close()

  def _write(self, **fields: Any) -> None:
    with explaining_write_errors(self._folder):
      self._records.write(self._event_class(wall_time=time.time(), **fields).SerializeToString())
      self._records.flush()
