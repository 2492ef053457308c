"""Where a step's figures go: the job folder's logs, TensorBoard and the console."""

import contextlib
import functools
import logging
import os
import sys
from typing import Any

from etils import epath
from tqdm import tqdm

from paxml_moe.execution.figures import Figures
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.write_errors import explaining_write_errors
from paxml_moe.system import processes
from paxml_moe.system.tables import finite_or_none

_log = logging.getLogger(__name__)


class Reporter(contextlib.ExitStack):
  """Reports the steps after `step`. In every process but the leader it does nothing."""

  def __init__(self, folder: JobFolder, step: int, num_steps: int, tensorboard: bool) -> None:
    super().__init__()
    self._logs = [folder.metrics, folder.layer_metrics] if processes.is_leader() else []
    self._board: _Board | None = None
    self._bar = None
    for log in self._logs:
      log.rewind(step)
    if self._logs and tensorboard:
      try:
        self._board = _Board(folder.summaries / 'train')
        self.callback(self._board.close)
      except ModuleNotFoundError as error:
        _log.info(
          'No TensorBoard files are written, because %s is not installed. metrics.jsonl has the '
          'same figures.',
          str(error.name).partition('.')[0],
        )
    if self._logs and sys.stdout.isatty():
      self._bar = self.enter_context(_progress_bar(step, num_steps))
    self.callback(self.make_durable)

  def report(self, figures: Figures, by_layer: dict[str, Figures] | None) -> None:
    if not self._logs:
      return
    step = figures['step']
    metrics, layer_metrics = self._logs
    metrics.append(finite_or_none(figures))
    if by_layer:
      layer_metrics.append(finite_or_none({'step': step, **by_layer}))
    if self._board is not None:
      scalars = {name: value for name, value in figures.items() if name != 'step'}
      for name, layers in (by_layer or {}).items():
        scalars |= {f'{name}/layer_{int(layer):02d}': value for layer, value in layers.items()}
      numbers = {name: value for name, value in scalars.items() if not isinstance(value, list)}
      self._board.write(step, numbers)
    self._show(figures)

  def make_durable(self) -> None:
    """Call before a checkpoint, which must never be ahead of the logs."""
    for log in self._logs:
      log.make_durable()
    if self._board is not None:
      self._board.flush()

  def _show(self, figures: Figures) -> None:
    speed = figures['tokens_per_second_per_device']
    if self._bar is not None:
      self._bar.set_postfix_str(f'loss {figures["loss"]:.4f}, {speed:,.0f} tokens/s/device', False)
      self._bar.update()
    else:
      _log.info(
        'step %(step)d: %(step_seconds).3f s, %(tflops_per_second_per_device).3f TFLOP/s/device, '
        '%(tokens_per_second_per_device).0f tokens/s/device, total_weights %(total_weights).0f, '
        'loss %(loss).4f',
        figures,
      )
    for name in (name for name in figures if name.startswith('eval_loss')):
      _log.info('step %d: %s %.4f', figures['step'], name, figures[name])


def _progress_bar(step: int, num_steps: int) -> tqdm:
  # On a terminal that gives its size as 0, as a container's may, tqdm would draw nothing.
  has_size = all(os.get_terminal_size(sys.stdout.fileno()))
  size: dict[str, Any] = {'dynamic_ncols': True} if has_size else {'ncols': 100, 'nrows': 24}
  return tqdm(initial=step, total=num_steps, unit='step', file=sys.stdout, **size)


class _Board:
  """TensorBoard's files, written in the background."""

  def __init__(self, folder: epath.Path) -> None:
    import tensorflow as tf
    from clu import asynclib, metric_writers

    with contextlib.suppress(RuntimeError):  # Too late if TensorFlow has already used them.
      tf.config.set_visible_devices([], 'GPU')
    self._explaining_errors = functools.partial(
      explaining_write_errors, folder, tf.errors.OpError, asynclib.AsyncError
    )
    with self._explaining_errors():
      self._writer = metric_writers.AsyncWriter(metric_writers.SummaryWriter(str(folder)))

  def write(self, step: int, scalars: Figures) -> None:
    with self._explaining_errors():
      self._writer.write_scalars(step, scalars)

  def flush(self) -> None:
    with self._explaining_errors():
      self._writer.flush()

  def close(self) -> None:
    with self._explaining_errors():
      self._writer.close()
