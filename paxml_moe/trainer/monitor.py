"""Reads each step's report a few steps late, so that the devices never wait for the host."""

import collections
import concurrent.futures
import contextlib
import logging
import time
from collections.abc import Iterator
from typing import Any

import jax

from paxml_moe.errors import RunError
from paxml_moe.execution import figures as figures_lib
from paxml_moe.execution.figures import Figures
from paxml_moe.execution.program import Program
from paxml_moe.execution.step import StepReport
from paxml_moe.jobs.checkpoint import Record
from paxml_moe.trainer.reporting import Reporter

_log = logging.getLogger(__name__)
_LAG = 2


class Monitor:
  """Times and reports steps, and stops a run whose steps are no longer finite.

  Attributes:
    skipped_steps: Over the whole run.
    skipped_in_a_row: Up to the last step that was reported.
    latest: The figures of the last step that was reported.
  """

  def __init__(self, program: Program, reporter: Reporter, start: Record) -> None:
    self.skipped_steps, self.skipped_in_a_row = start.skipped_steps, start.skipped_in_a_row
    self.latest: Figures = {}
    self._program, self._reporter = program, reporter
    self._pending: collections.deque[tuple[Figures, Any]] = collections.deque()
    self._waiter = concurrent.futures.ThreadPoolExecutor(1, 'monitor')
    self._clock = self._resumed = time.perf_counter()

  def add(self, report: StepReport, known: Figures) -> None:
    """Takes a step that has been launched. `known` holds its `step`."""

    def wait() -> tuple[StepReport, float]:
      jax.block_until_ready(report)
      finished = time.perf_counter()
      return jax.device_get(report), finished

    self._pending.append((known, self._waiter.submit(wait)))
    while len(self._pending) > _LAG:
      self._report_oldest()

  def catch_up(self, **last_figures: float) -> None:
    """Reports all steps so far, with further figures for the last one."""
    if last_figures:
      self._pending[-1][0].update(last_figures)
    while self._pending:
      self._report_oldest()

  @contextlib.contextmanager
  def paused(self) -> Iterator[None]:
    """Waits for the devices. The block's time, such as an evaluation's, counts for no step."""
    concurrent.futures.wait([waiting for _, waiting in self._pending])
    yield
    self._resumed = time.perf_counter()

  def _report_oldest(self) -> None:
    known, waiting = self._pending.popleft()
    report, finished = waiting.result()
    started = max(self._clock, self._resumed) if self._resumed < finished else self._clock
    seconds, self._clock = finished - started, finished
    program, train, step = self._program, self._program.task.train, known['step']
    figures, by_layer = figures_lib.of_step(report, program.blueprint)
    self.skipped_steps += not report.applied
    self.skipped_in_a_row = 0 if report.applied else self.skipped_in_a_row + 1
    rate = 1 / (seconds * program.mesh.size)
    self.latest = {
      'step': step,
      **figures,
      'step_seconds': seconds,
      'tokens_per_second_per_device': program.batch_size * program.seq_len * rate,
      'tflops_per_second_per_device': program.flops_per_step * rate / 1e12,
      'skipped_steps': self.skipped_steps,
      **known,
    }
    summarize = step % train.summary_interval_steps == 0 or step in (1, train.num_train_steps)
    self._reporter.report(self.latest, by_layer if summarize else None)
    if not figures['total_weights']:
      _log.warning('Step %d has no target: all are masked, so its loss is 0.', step)
    if not report.applied:
      _log.warning('Step %d was skipped: its loss or gradient is not finite.', step)
    if self.skipped_in_a_row >= train.max_skipped_steps:
      raise RunError(
        f'Stopped at step {step}: the loss or gradient was not finite {self.skipped_in_a_row} '
        'times in a row. No such step reached the weights or a checkpoint. Look at the data and '
        'the learning rate, or raise task.train.max_skipped_steps to go past these batches.'
      )
