"""The training run: resume or start, then step, evaluate and save until done or told to stop."""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from paxml_moe.config import tree
from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job
from paxml_moe.data.inputs import Reader, merge_cursors
from paxml_moe.errors import RunError, UserError
from paxml_moe.execution.figures import Figures
from paxml_moe.execution.program import Program
from paxml_moe.execution.state import TrainState
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Checkpoint, Record
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saver import Saver
from paxml_moe.model.forward import Weights
from paxml_moe.system import processes
from paxml_moe.trainer import feed, phases, preflight
from paxml_moe.trainer.evaluation import Evaluator
from paxml_moe.trainer.monitor import Monitor
from paxml_moe.trainer.profiling import Profiler
from paxml_moe.trainer.reporting import Reporter
from paxml_moe.trainer.stopping import stop_requests

_log = logging.getLogger(__name__)


class Trained(NamedTuple):
  step: int
  loss: float | None
  eval_loss: float | None
  weights: Weights
  differences: Sequence[str] = ()  # From the settings of a run that had finished before.


class _Saved(NamedTuple):
  record: Record
  state: TrainState


def train(
  job: Job,
  program: Program,
  folder: JobFolder,
  tensorboard: bool = True,
  profile_steps: range | None = None,
  new_phase: bool = False,
) -> Trained:
  """Runs to the last step. A stop by a signal saves, and then raises a `RunError`."""
  with folder.locked():
    return _Run(job, program, folder, new_phase).train(tensorboard, profile_steps)


class _Run:
  """All that can show a mistake of the user's comes before the step is compiled."""

  def __init__(self, job: Job, program: Program, folder: JobFolder, new_phase: bool) -> None:
    self._job, self._program, self._folder, self._train = job, program, folder, program.task.train
    preflight.check_program(program)
    self._start_after = functools.partial(
      phases.start, job.train_input, program.limits, folder, new_phase=new_phase
    )
    self._newest = restore.newest_record(folder.checkpoints)
    self._start = start = self._start_after(self._newest)
    if new_phase and not start.is_new_phase:
      why = 'has this data and batch size already' if self._newest else 'has no checkpoint'
      _log.info('--new_phase begins no phase: the job folder %s.', why)
    held_out = job.eval_input and job.eval_input.continuing(start.data.conventions)
    self._evaluate = held_out and Evaluator(program, held_out)
    self._record = Record(model_identity(job.config.task.model), start.identity, job.settings())
    preflight.check_processes_agree(self._record)

  def train(self, tensorboard: bool, profile_steps: range | None) -> Trained:
    program, folder, last = self._program, self._folder, self._train.num_train_steps
    saved = restore.from_newest(folder.checkpoints, self._load, set_aside=True)
    to_run = range(saved.record.step + 1 if saved else 1, last + 1)
    profiler = Profiler(profile_steps, to_run, folder.summaries / 'train')
    if saved and saved.record.step >= last:
      return self._already_trained(saved)

    data = self._start.data
    reader = data.open(program.limits, program.local_rows(program.batch_size), self._start.cursor)
    batch = program.abstract_batch(data.batch_fields(program.limits))
    lowered = program.train_step.lower(program.abstract_state, batch)
    state = saved.state if saved else program.new_state(program.initial_weights())
    with Saver(folder, self._train) as saver:  # First, since it makes room on a full disk.
      if saved:
        self._go_on_from(saved.record)
      simulated = len(program.mesh.local_devices) if program.mesh_device.platform == 'cpu' else 1
      folder.write_config(self._job, simulated if simulated > 1 else None)
      step_function = _compile(lowered) if last else None
      with (
        Reporter(folder, self._record.step, last, tensorboard) as reporter,
        stop_requests() as should_stop,
        profiler,
      ):
        parts = (saver, reporter, profiler, should_stop)
        state, figures = self._run_steps(state, step_function, reader, *parts)
        saver.close()  # While a signal still cannot cut the last write short.
    if self._record.step < last:
      raise RunError(
        f'Stopped on request, and saved step {self._record.step} of {last}. '
        f'The same command with --job_log_dir={folder.path} resumes.'
      )
    return Trained(last, figures.get('loss'), figures.get('eval_loss'), state.weights)

  def _load(self, checkpoint: Checkpoint) -> _Saved:
    if (record := checkpoint.read_record()) != self._newest:
      self._start = self._start_after(record)
    data = None if self._start.is_new_phase else self._start.identity
    restore.check_same_run(checkpoint, self._job, self._program, data)
    return _Saved(record, restore.read_state(checkpoint, self._program))

  def _go_on_from(self, saved: Record) -> None:
    _log.info('Resuming after step %d.', saved.step)
    model, settings = self._record.model, self._record.settings
    phases.record(self._folder, saved, self._start, settings)
    self._folder.record_changes(saved.step, saved.settings, settings)
    self._record = dataclasses.replace(
      saved, model=model, data=self._start.identity, settings=settings
    )

  def _already_trained(self, saved: _Saved) -> Trained:
    step, last = saved.record.step, self._train.num_train_steps
    if self._start.is_new_phase:
      raise UserError(
        f'The new phase would have no steps: step {step} is saved, and the run ends at {last}. '
        'Raise NUM_TRAIN_STEPS, or NUM_EPOCHS.'
      )
    _log.info('Nothing is left to train: step %d is saved, and NUM_TRAIN_STEPS is %d.', step, last)
    Saver(self._folder, self._train).close()  # A kill may have come before the last pruning.
    if changes := preflight.changes_to_results(saved.record.settings, self._record.settings):
      _log.warning(
        'This run was trained with other settings, so it has no losses for these:\n%s\n'
        'To train with them, give a new --job_log_dir.',
        tree.abridged(changes),
      )
      return Trained(step, None, None, saved.state.weights, changes)
    logged = next((row for row in self._folder.metrics.read() if row['step'] == step), {})
    return Trained(step, logged.get('loss'), logged.get('eval_loss'), saved.state.weights)

  def _run_steps(
    self,
    state: TrainState,
    step_function: Any,
    reader: Reader,
    saver: Saver,
    reporter: Reporter,
    profiler: Profiler,
    should_stop: Callable[[], bool],
  ) -> tuple[TrainState, Figures]:
    program, train = self._program, self._train
    batches = feed.prefetch(program, reader, program.batch_size)
    monitor = Monitor(program, reporter, self._record)
    for step in range(self._record.step + 1, train.num_train_steps + 1):
      with profiler.around(step, monitor):
        fed = next(batches)
        state, report = step_function(state, fed.batch)
        known = {'step': step, 'epoch': fed.epoch}
        if self._start.data.skip_broken_records:
          known['skipped_records'] = fed.skipped_records
        monitor.add(report, known)
      saver.check()

      is_last = step == train.num_train_steps
      if self._evaluate and (is_last or step % train.eval_interval_steps == 0):
        with monitor.paused():
          monitor.catch_up(**self._evaluate(state.weights))
      if stopping := should_stop():
        _log.info('Saving step %d, and stopping.', step)
      if is_last or stopping or step % train.save_interval_steps == 0 or train.is_milestone(step):
        with monitor.paused():
          monitor.catch_up()
          reporter.make_durable()
          self._record = dataclasses.replace(
            self._record,
            step=step,
            skipped_steps=monitor.skipped_steps,
            skipped_in_a_row=monitor.skipped_in_a_row,
            input_position=merge_cursors(processes.gather(fed.cursor)),
          )
          saver.save(state, self._record)
      if stopping:
        break
    return state, monitor.latest


def _compile(lowered: Any) -> Any:
  started = time.perf_counter()
  compiled = lowered.compile()
  _log.info('Compiled the training step in %.1f s.', time.perf_counter() - started)
  return compiled
