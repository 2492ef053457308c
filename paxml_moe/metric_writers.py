"""The interface for sending metrics elsewhere, and writers for TensorBoard and Weights & Biases."""

import dataclasses
import importlib.util
import logging
import os
import pathlib
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from paxml_moe.errors import UserError, explaining_write_errors

_log = logging.getLogger(__name__)
_WANDB_FINISH_SECONDS = 60  # By default, wandb waits for its last upload with no time limit.


class MetricWriter(Protocol):
  """The part of `clu.metric_writers.MetricWriter` that a run calls, on process 0 alone.

  After a kill, the steps since the last checkpoint are written again.
  """

  def write_hparams(self, hparams: Mapping[str, Any]) -> None: ...

  def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None: ...

  def flush(self) -> None: ...

  def close(self) -> None: ...


class Run(NamedTuple):
  """The run that a metric writer is made for.

  Attributes:
    id: A name that is the same in every launch of this job folder.
    job_log_dir: The job folder's path or URL.
    local_dir: The job folder, or a local folder whose files are uploaded to it.
  """

  id: str
  job_log_dir: str
  local_dir: pathlib.Path


MakeWriter = Callable[[Run], MetricWriter]


class TensorBoard:
  """A `MetricWriter` for a run that resumes after `step`. A failed write is a `RunError`."""

  def __init__(self, run: Run, step: int) -> None:
    # TensorBoard's higher-level writers import TensorFlow if it is installed, which takes seconds.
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


@dataclasses.dataclass(frozen=True)
class WeightsAndBiases:
  """Makes a writer for Weights & Biases. Other options come from variables like WANDB_MODE."""

  project: str

  def __post_init__(self) -> None:
    if not importlib.util.find_spec('wandb'):
      raise UserError("WANDB_PROJECT needs the wandb extra: pip install '.[wandb]'.")

  def __call__(self, run: Run) -> MetricWriter:
    import wandb

    options: dict[str, Any] = {
      'project': self.project,
      'id': run.id,
      'name': run.job_log_dir.rpartition('/')[2],
    }
    if 'WANDB_FINISH_TIMEOUT' not in os.environ:
      options['settings'] = {'finish_timeout': _WANDB_FINISH_SECONDS}
    try:
      return _WandbWriter(wandb.init(**options, resume='allow'))
    except wandb.errors.UsageError as error:
      raise UserError(
        f'Weights & Biases did not start: {error} WANDB_MODE=offline needs no login.'
      ) from None
    except Exception as error:  # The wandb service may be down, or the run deleted there.
      _log.warning(
        'Weights & Biases did not start, so this launch logs offline, for `wandb sync`: %s', error
      )
      wandb.teardown()  # Frees the run's id, which the failed start left in use.
      return _WandbWriter(wandb.init(**options, mode='offline'))


class _WandbWriter:
  """Logs to a wandb run. After a failure it warns once and stops, and training goes on."""

  def __init__(self, run: Any) -> None:
    self._run, self._has_failed = run, False
    # Plots use our `step` metric, since wandb's own step cannot go back on a resume or a rollback.
    self._call(run.define_metric, '*', step_metric='step')

  def write_hparams(self, hparams: Mapping[str, Any]) -> None:
    self._call(self._run.config.update, hparams, allow_val_change=True)

  def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
    self._call(self._run.log, {**scalars, 'step': step})

  def flush(self) -> None:
    """Does nothing, since wandb sends from a process of its own."""

  def close(self) -> None:
    self._call(self._run.finish)

  def _call(self, method: Callable[..., object], *args: Any, **options: Any) -> None:
    if self._has_failed:
      return
    try:
      method(*args, **options)
    except Exception as error:  # wandb's errors have no common base class.
      self._has_failed = True
      _log.warning('Weights & Biases failed (%r), and gets no more of metrics.jsonl.', error)
