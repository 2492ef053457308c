"""Measures the steps. It fetches metrics two steps late, so the devices never wait for the host."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import jax

from paxml_moe.distributed import processes
from paxml_moe.errors import RunError, UserError
from paxml_moe.jobs.checkpoint import Record
from paxml_moe.storage import Path
from paxml_moe.training.loop.feed import InputBatch
from paxml_moe.training.loop.reporting import Reporter
from paxml_moe.training.loop.resumption import Resumption
from paxml_moe.training.step import step_metrics
from paxml_moe.training.step.optimizer_step import StepReport
from paxml_moe.training.step.step_metrics import Metrics

_log = logging.getLogger(__name__)
_LAG = 2


class DataError(Exception):
  """Raised in every process when one has a data error. The run saves its last good step."""


class Monitor:
  """Times, profiles and reports steps, and stops a run whose steps are no longer finite.

  Attributes:
    record: The checkpoint record as of the last reported step, with this host's own data position.
    latest: The metrics of that step.
    profile: Closing it ends a profile that is under way.
  """

  def __init__(self, run: Resumption, reporter: Reporter, start: Record) -> None:
    self.record, self.profile = start, contextlib.ExitStack()
    self.latest: Metrics = {}
    self._run, self._program, self._reporter = run, run.program, reporter
    self._pending: collections.deque[tuple[InputBatch, Any]] = collections.deque()
    self._waiter = concurrent.futures.ThreadPoolExecutor(1, 'monitor')
    self._clock = self._resumed = time.perf_counter()

  def add(self, report: StepReport, inputs: InputBatch) -> None:
    """Queues the next step, which has been dispatched."""

    def wait() -> tuple[StepReport, float]:
      jax.block_until_ready(report)
      finished = time.perf_counter()
      return jax.device_get(report), finished

    self._pending.append((inputs, self._waiter.submit(wait)))
    while len(self._pending) > _LAG:
      self._report_oldest()

  def catch_up(self, **last_metrics: float) -> None:
    """Reports all queued steps, and adds `last_metrics` to those of the last one."""
    while self._pending:
      self._report_oldest(**last_metrics if len(self._pending) == 1 else {})

  def wait_for_devices(self) -> None:
    concurrent.futures.wait([waiting for _, waiting in self._pending])

  @contextlib.contextmanager
  def paused(self) -> Iterator[None]:
    """Waits for the devices, and then leaves the block's duration out of `step_seconds`."""
    self.wait_for_devices()
    yield
    self._resumed = time.perf_counter()

  @contextlib.contextmanager
  def profiling(self, step: int) -> Iterator[None]:
    """Surrounds each step, and captures a JAX profile of those in --profile_steps."""
    if step in self._run.profiled_steps[:1]:
      with self.paused():
        self._start_profile()
    with jax.profiler.StepTraceAnnotation('train', step_num=step):
      yield
    if step in self._run.profiled_steps[-1:]:
      with self.paused():
        self.profile.close()

  def _start_profile(self) -> None:
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0  # Python traces slow the host, and clutter the profile.
    local = place = self._run.folder.path / 'summaries/train'
    self.profile.callback(_log.info, 'The profile is in %s.', place / 'plugins' / 'profile')
    if not place.is_local:  # The profiler may not reach a bucket, so its files are copied.
      local = Path.of(self.profile.enter_context(tempfile.TemporaryDirectory()))
      self.profile.callback(local.copy_to, place)
    self.profile.enter_context(jax.profiler.trace(local.key, profiler_options=options))

  def _report_oldest(self, **evaluation: float) -> None:
    inputs, waiting = self._pending.popleft()
    report, finished = waiting.result()
    is_finite = bool(report.applied or report.is_spike)
    if not is_finite:
      try:
        processes.raise_any(inputs.fault)
      except (UserError, RunError) as fault:
        raise DataError from fault
    started = max(self._clock, self._resumed) if self._resumed < finished else self._clock
    self._clock = finished
    program, train, step = self._program, self._program.task.train, self.record.step + 1
    metrics, by_layer = step_metrics.of_step(report, program.blueprint)
    self.record = record = dataclasses.replace(
      self.record,
      step=step,
      skipped_steps=self.record.skipped_steps + (not is_finite),
      skipped_in_a_row=0 if is_finite else self.record.skipped_in_a_row + 1,
      skipped_spikes=self.record.skipped_spikes + bool(report.is_spike),
      input_position=inputs.cursor,
      tokens_seen=self.record.tokens_seen + program.batch_size * program.seq_len,
      flops_seen=self.record.flops_seen + program.flops_per_step,
    )
    data = self._run.start.data
    own = {
      **self._speed(finished - started),
      'input_wait_seconds': max(inputs.ready - started, 0.0),
      'skipped_steps': record.skipped_steps,
      **({'skipped_spikes': record.skipped_spikes} if train.learner.spike_guard else {}),
      'epoch': inputs.epoch,
      'tokens_seen': record.tokens_seen,
      'flops_seen': record.flops_seen,
      **({'skipped_records': inputs.skipped_records} if data.skip_broken_records else {}),
      **({'batch': inputs.cursor.get('batches')} if self._run.rollbacks.skipped else {}),
      **inputs.metrics,
      **evaluation,
    }
    if not self.latest and (taken := ', '.join(own.keys() & metrics.keys())):
      _log.warning("The model's or the task's %s is logged in place of the trainer's.", taken)
    self.latest = {'step': step, **metrics, **own} | metrics
    summarize = step % train.summary_interval_steps == 0 or step in (1, train.num_train_steps)
    self._reporter.report(self.latest, by_layer if summarize else None)
    if summarize and inputs.completions:
      self._reporter.add_completions({'step': step, **inputs.completions})
    if not metrics['total_weights']:
      _log.warning('Step %d has no target: all are masked, so its loss is 0.', step)
    if report.is_spike:
      _log.warning(
        'Step %d was skipped as a spike: its loss is %.4g, and its gradient norm %.4g.',
        *(step, metrics['loss'], metrics['grad_norm']),
      )
    if not is_finite:
      _log.warning('Step %d was skipped: its loss or gradient is not finite.', step)
    if record.skipped_in_a_row >= train.max_skipped_steps:
      raise RunError(
        f'Stopped at step {step}: the loss or gradient was not finite {record.skipped_in_a_row} '
        'times in a row. No such step reached the weights or a checkpoint. Look at the data and '
        'the learning rate, or go past these batches with --skip_batches or a higher '
        'task.train.max_skipped_steps.'
      )

  def _speed(self, seconds: float) -> Metrics:
    program = self._program
    rate = 1 / (seconds * program.mesh.size)
    flops = program.flops_per_step * rate
    return {
      'step_seconds': seconds,
      'tokens_per_second_per_device': program.batch_size * program.seq_len * rate,
      'tflops_per_second_per_device': flops / 1e12,
      **({'mfu': flops / program.chip.flops_per_second} if program.chip else {}),
    }
