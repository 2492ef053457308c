"""The training run: resume or start, then step, evaluate and save until done or told to stop."""

import dataclasses
import logging
import time
from typing import Any, NamedTuple

from paxml_moe import processes
from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job
from paxml_moe.data.inputs import merge_cursors
from paxml_moe.errors import RunError
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Checkpoint, Record
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saver import Saver
from paxml_moe.model.forward import Weights
from paxml_moe.program import Program
from paxml_moe.training import feed
from paxml_moe.training.evaluation import Evaluator
from paxml_moe.training.monitor import Monitor
from paxml_moe.training.reporting import Reporter
from paxml_moe.training.state import TrainState
from paxml_moe.training.stopping import stop_requests

_log = logging.getLogger(__name__)


class Trained(NamedTuple):
  step: int
  loss: float | None
  eval_loss: float | None
  weights: Weights


def train(job: Job, program: Program, folder: JobFolder, tensorboard: bool = True) -> Trained:
  """Runs to the last step. A stop by a signal saves, and then raises a `RunError`."""
  with folder.locked():
    return _Run(job, program, folder).train(tensorboard)


class _Run:
  """Making one does all that can show a mistake of the user's, and compiles nothing before that."""

  def __init__(self, job: Job, program: Program, folder: JobFolder) -> None:
    self._program, self._folder, self._data = program, folder, job.train_input
    self._train = program.task.train
    fields = self._data.batch_fields(program.blueprint.limits)
    self._evaluate = job.eval_input and Evaluator(program, job.eval_input)
    data = {**self._data.fingerprint(), 'global batch size': str(program.batch_size)}
    self._record = Record(0, 0, None, model_identity(job.config.task.model), data, job.settings())
    self._lowered = program.train_step.lower(program.abstract_state, program.abstract_batch(fields))

  def train(self, tensorboard: bool) -> Trained:
    state = self._resume() or self._program.new_state(self._program.initial_weights())
    start, last = self._record.step, self._train.num_train_steps
    if start and start >= last:
      _log.info('Nothing is left to train: NUM_TRAIN_STEPS is %d.', last)
      logged = next((row for row in self._folder.metrics.read() if row['step'] == start), {})
      return Trained(start, logged.get('loss'), logged.get('eval_loss'), state.weights)
    self._folder.write_settings(self._record.settings)
    saver = Saver(self._folder.checkpoints, self._train)
    with stop_requests() as should_stop:
      step_function = self._compile() if last else None
      with Reporter(self._folder, start, last, tensorboard) as reporter:
        try:
          state, figures = self._run_steps(state, step_function, saver, reporter, should_stop)
        finally:
          saver.finish()
    if self._record.step < last:
      raise RunError(
        f'Stopped on request, and saved step {self._record.step} of {last}. '
        f'The same command with --job_log_dir={self._folder.path} resumes.'
      )
    return Trained(last, figures.get('loss'), figures.get('eval_loss'), state.weights)

  def _resume(self) -> TrainState | None:
    wanted = self._record

    def load(checkpoint: Checkpoint) -> tuple[Record, TrainState]:
      record = restore.check_same_run(checkpoint, wanted.model, wanted.data, wanted.settings)
      return record, restore.read_state(checkpoint, self._program)

    if (found := restore.from_newest(self._folder.checkpoints, load, set_aside=True)) is None:
      return None
    saved, state = found
    _log.info('Resuming after step %d.', saved.step)
    if saved.step < self._train.num_train_steps:
      self._folder.record_changes(saved.step, saved.settings, wanted.settings)
    self._record = dataclasses.replace(saved, model=wanted.model, settings=wanted.settings)
    return state

  def _compile(self) -> Any:
    started = time.perf_counter()
    compiled = self._lowered.compile()
    _log.info('Compiled the training step in %.1f s.', time.perf_counter() - started)
    return compiled

  def _run_steps(
    self, state: TrainState, step_function: Any, saver: Saver, reporter: Reporter, should_stop: Any
  ) -> tuple[TrainState, dict[str, Any]]:
    program, train = self._program, self._train
    rows = program.local_rows(program.batch_size)
    reader = self._data.open(program.blueprint.limits, rows, self._record.input_position)
    batches = feed.prefetch(program, reader, program.batch_size)
    monitor = Monitor(program, reporter, self._record.skipped_steps)
    for step in range(self._record.step + 1, train.num_train_steps + 1):
      fed = next(batches)
      state, report = step_function(state, fed.batch)
      skipped = {'skipped_records': fed.skipped_records} if self._data.skip_broken_records else {}
      monitor.add(report, {'step': step, **skipped})
      saver.check()

      is_last, stopping = step == train.num_train_steps, should_stop(step)
      if self._evaluate and (is_last or step % train.eval_interval_steps == 0):
        monitor.catch_up(eval_loss=self._evaluate(state.weights))
        monitor.restart_clock()
      if is_last or stopping or step % train.save_interval_steps == 0:
        monitor.catch_up()
        reporter.make_durable()
        position = merge_cursors(processes.gather(fed.cursor))
        self._record = dataclasses.replace(
          self._record, step=step, skipped_steps=monitor.skipped_steps, input_position=position
        )
        saver.save(state, self._record)
        monitor.restart_clock()
      if stopping:
        break
    return state, monitor.latest
