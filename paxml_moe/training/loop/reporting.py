"""Where a step's metrics go: the job folder's logs, the metric writers and the console."""

import collections
import contextlib
import logging
import statistics

import numpy as np

from paxml_moe.config import knobs
from paxml_moe.distributed import processes
from paxml_moe.jobs.goodput import GoodputLog
from paxml_moe.metric_writers import MetricWriter, Run, TensorBoard
from paxml_moe.training.loop.resumption import Resumption
from paxml_moe.training.step.step_metrics import Metrics
from paxml_moe.utils.formatting import finite_or_none, format_duration

_log = logging.getLogger(__name__)
_TIMED_STEPS = 100  # The time left is estimated from this many recent steps.


class Reporter(contextlib.ExitStack):
  """Reports the steps after the resumed one. It does nothing outside process 0."""

  def __init__(self, resumed: Resumption, goodput: GoodputLog) -> None:
    super().__init__()
    job, folder = resumed.job, resumed.folder
    self._folder, self._goodput, self._last = folder, goodput, job.task.train.num_train_steps
    self._logs = [folder.metrics, folder.layer_metrics] if processes.is_leader() else []
    self._writers: list[MetricWriter] = []
    self._callbacks, self._uncalled = resumed.options.callbacks, collections.deque[Metrics]()
    self._seconds: collections.deque[float] = collections.deque(maxlen=_TIMED_STEPS)
    if self._logs:
      self._open_writers(resumed)
      self._logs += [folder.completions] if job.task.rollouts else []
      for log in self._logs:
        log.rewind(resumed.step, folder.local)
      self.callback(self.make_durable)

  def report(self, metrics: Metrics, by_layer: dict[str, Metrics] | None) -> None:
    if not self._logs:
      return
    step = metrics['step']
    log, layer_log, *_ = self._logs
    log.append(row := finite_or_none(metrics))
    self._uncalled += [row] if self._callbacks else []
    if by_layer:
      layer_log.append(finite_or_none({'step': step, **by_layer}))
    scalars = {name: value for name, value in metrics.items() if name != 'step'}
    for name, layers in (by_layer or {}).items():
      scalars |= {f'{name}/layer_{int(layer):02d}': value for layer, value in layers.items()}
    self._write_scalars(step, scalars)
    self._goodput.add_step(step, metrics['step_seconds'], metrics['input_wait_seconds'])
    self._show(metrics)

  def call_back(self) -> None:
    """Gives the callbacks each step that was reported since the last call."""
    while self._uncalled:
      row = self._uncalled.popleft()
      for callback in self._callbacks:
        callback(dict(row))

  def add_completions(self, row: Metrics) -> None:
    if self._logs:
      self._folder.completions.append(finite_or_none(row))

  def add_evaluation(self, step: int, metrics: Metrics) -> None:
    """Adds evaluation metrics to the last logged step, whose own evaluation had failed."""
    if self._logs:
      self._folder.metrics.extend_last(finite_or_none(metrics))
      self._write_scalars(step, metrics)
      log_evaluation(step, _evaluation_in(metrics))

  def make_durable(self) -> None:
    """Flushes all logs. Call it before a save, so that every saved step is also in the logs."""
    for log in self._logs:
      log.flush_to_disk()
    for writer in self._writers:
      writer.flush()
    self._goodput.write()
    self._folder.upload()

  def _open_writers(self, resumed: Resumption) -> None:
    folder, makers = self._folder, resumed.job.task.train.metric_writers
    run = Run(folder.run_id() if makers else '', str(folder.path), folder.local)
    self._writers = [make(run) for make in makers]
    try:
      if resumed.options.enable_summary_writer:
        self._writers.append(TensorBoard(run, resumed.step))
    except ModuleNotFoundError as error:
      _log.info(
        'No TensorBoard files are written, because %s is not installed. metrics.jsonl has the '
        'same metrics.',
        str(error.name).partition('.')[0],
      )
    hparams = {
      name: value if isinstance(value, int | float | str) else repr(value)
      for name, value in knobs.values_of(resumed.job.experiment).items()
    }
    if trunk := resumed.trunk:
      hparams |= {'trunk': trunk.job, 'trunk_run_id': trunk.run_id, 'trunk_step': trunk.step}
    for writer in self._writers:
      self.callback(writer.close)
      writer.write_hparams(hparams)

  def _write_scalars(self, step: int, metrics: Metrics) -> None:
    numbers = {name: value for name, value in metrics.items() if not isinstance(value, list)}
    for writer in self._writers:
      writer.write_scalars(step, numbers)

  def _show(self, metrics: Metrics) -> None:
    step, evaluation = metrics['step'], _evaluation_in(metrics)
    self._seconds.append(metrics['step_seconds'])
    left = statistics.median(self._seconds) * (self._last - step)
    line = 'loss {loss:.4f}, lr {learning_rate:.2e}, grad norm {grad_norm:.3g}'
    line += ', reward {reward:.3f}' if isinstance(metrics.get('reward'), float) else ''
    line += f' | {format_duration(left)} left'
    line += ', {step_seconds:.3f} s/step, {tokens_per_second_per_device:,.0f} tokens/s/device'
    if metrics['tflops_per_second_per_device'] >= 1:
      line += ', {tflops_per_second_per_device:.1f} TFLOP/s/device'
    line += ', MFU {mfu:.1%}' if 'mfu' in metrics else ''
    # On a terminal, each step's line replaces the one before, except for the first step, the
    # last, and those with an evaluation.
    stays = evaluation or step in (1, self._last)
    extra = {'progress': None if stays else step / self._last}
    _log.info('step %d/%d: %s', step, self._last, line.format_map(metrics), extra=extra)
    log_evaluation(step, evaluation)


def _evaluation_in(metrics: Metrics) -> Metrics:
  evaluated = (name for name in metrics if name.startswith('eval_'))
  return {name: metrics[name] for name in evaluated if np.isscalar(metrics[name])}


def log_evaluation(step: int, metrics: Metrics) -> None:
  for name, value in metrics.items():
    _log.info('step %d: %s %s', step, name, f'{value:.4f}' if isinstance(value, float) else value)
