"""TensorBoard's files, written in the background by CLU, which imports TensorFlow."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from paxml_moe.jobs.write_errors import explaining_write_errors
from paxml_moe.metric_writers import Run


class TensorBoard:
  """A `MetricWriter` whose failed writes are one line."""

  def __init__(self, run: Run) -> None:
    import tensorflow as tf
    from clu import asynclib, metric_writers

    with contextlib.suppress(RuntimeError):  # Too late if TensorFlow has already used them.
      tf.config.set_visible_devices([], 'GPU')
    folder = run.local_dir / 'summaries' / 'train'
    self._explaining_errors = functools.partial(
      explaining_write_errors, folder, tf.errors.OpError, asynclib.AsyncError
    )
    with self._explaining_errors():
      self._writer = metric_writers.AsyncWriter(metric_writers.SummaryWriter(str(folder)))

  def write_hparams(self, hparams: Mapping[str, Any]) -> None:
    """Does nothing, since the job folder has the config."""

  def write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
    with self._explaining_errors():
      self._writer.write_scalars(step, scalars)

  def flush(self) -> None:
    with self._explaining_errors():
      self._writer.flush()

  def close(self) -> None:
    with self._explaining_errors():
      self._writer.close()
