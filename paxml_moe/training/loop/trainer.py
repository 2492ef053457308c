"""The training run: resume or start, then step, evaluate and save until done or told to stop."""

import contextlib
import dataclasses
import itertools
import logging
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from paxml_moe.config import recipe, tree
from paxml_moe.config.job import Job
from paxml_moe.data.inputs import merge_cursors
from paxml_moe.distributed import processes
from paxml_moe.errors import RunError, StoppedError, UserError
from paxml_moe.hardware import heap
from paxml_moe.jobs import lora_base
from paxml_moe.jobs.checkpoint import Checkpoint, Record
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.goodput import GoodputLog
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.program.host_memory import check_host_memory
from paxml_moe.training.loop import feed, preflight
from paxml_moe.training.loop.changes import changes_to_results
from paxml_moe.training.loop.monitor import DataError, Monitor
from paxml_moe.training.loop.reporting import Reporter
from paxml_moe.training.loop.resumption import Resumption, TrainOptions
from paxml_moe.training.loop.watchdog import Watchdog
from paxml_moe.training.step.step_metrics import Metrics
from paxml_moe.utils import activity

_log = logging.getLogger(__name__)
_STEP = 'a step or its batch'
_ACTIVITIES = {'evaluation': 'evaluating', 'saves': 'saving a checkpoint'}


class Trained(NamedTuple):
  step: int
  loss: float | None
  eval_loss: float | None
  weights: Weights
  best_step: int | None = None  # The checkpoint with the best evaluation.
  # If the job had already finished: how this launch's settings differ from those it trained with.
  differences: Sequence[str] = ()


def train(
  job: Job, program: Program, folder: JobFolder, options: TrainOptions, began: float | None = None
) -> Trained:
  """Runs to the last step or an early stop. A signal saves, and then raises a `StoppedError`.

  `began` is the Unix time at which the process started, for the goodput log.
  """
  began, last = began or time.time(), program.task.train.num_train_steps
  with (
    folder.locked(),
    activity.doing('reading the data and the job folder'),
    contextlib.ExitStack() as held,
  ):
    preflight.check_program(program)
    preflight.check_evaluation(job)
    run = Resumption(job, program, folder, options)
    if run.saved and run.state and (run.step >= last or run.has_stalled):
      return _already_trained(run, run.saved, run.state.weights, began)
    return _Loop(run, began, held).train()


class _Loop:
  """The steps of one launch, with the evaluations and saves between them.

  The job folder is changed only once there is a state, a compiled step and a first batch. So a
  launch that is refused leaves the folder as it was. `held` closes all that the loop opens.
  """

  _compiled: Any  # The compiled step. None if NUM_TRAIN_STEPS is 0.
  _callback_error: Exception | None = None

  def __init__(self, run: Resumption, began: float, held: contextlib.ExitStack) -> None:
    program, folder, data = run.program, run.folder, run.start.data
    self._run, self._train, self._saved_step = run, program.task.train, run.step
    if run.saved:
      origin = str(Checkpoint.at(folder.checkpoints, run.step).path)
      if run.saved.shapes('base'):
        origin += f', over a frozen base: {self._train.initial_weights or "random"}'
      _log.info('Weights: %s.', origin)
    rows, fields = program.local_rows(program.batch_size), data.batch_fields(program.limits)
    reader = processes.together(lambda: data.open(program.limits, rows, run.start.cursor))
    preflight.check_reader(reader)
    with activity.doing('tracing the training step'):
      batch, lowered = program.abstract_batch(fields), program.lower(fields)
    with activity.doing('preparing the weights'):
      self._state = run.state or program.new_state(program.initial_weights())
    self._watchdog = held.enter_context(Watchdog(self._train.hang_seconds, folder.path / 'hangs'))
    self._watch_evaluation = lambda: self._watchdog.watching('an evaluation')
    has_steps = self._train.num_train_steps > 0
    self._compiled, seconds = _compile(program, fields, lowered) if has_steps else (None, 0.0)
    is_on_host = has_steps and program.mesh_device.platform == 'cpu'
    working_bytes = self._compiled.memory_analysis().temp_size_in_bytes if is_on_host else 0
    check_host_memory(program, training=True, working_bytes=working_bytes)
    skipped, on_skip = run.rollbacks.skipped, self._watchdog.note_progress
    batches = feed.prefetch(program, reader, program.batch_size, skipped, on_skip)
    self._batches = feed.with_placeholders(batches, program, batch)
    if has_steps:
      processes.raise_any((first := next(self._batches)).fault)
      self._batches = itertools.chain([first], self._batches)

    self._base_paths: Collection[str] = ()
    if not (run.saved and run.saved.is_base_edited):
      self._base_paths = lora_base.secure(program, self._state.weights, folder, not run.saved)
    self._saver, record = run.prepare_folder(self._watchdog, held)
    self._goodput = GoodputLog(folder, began, run.step, seconds)
    self._reporter = held.enter_context(Reporter(run, self._goodput))
    self._monitor = Monitor(run, self._reporter, record)
    self._should_stop = held.enter_context(processes.stop_requests())
    held.enter_context(self._monitor.profile)
    self._saved_at, self._next_clock_check = time.monotonic(), 0
    self._working = heap.WorkingMemory(working_bytes, self._monitor.wait_for_devices)

  @activity.doing('training')
  def train(self) -> Trained:
    """Trains to the last step, or until a signal. Ends once the last checkpoint is written."""
    monitor, last, fault = self._monitor, self._train.num_train_steps, None
    self._evaluate_if_missed()
    try:
      with heap.keeping_large_blocks():
        for step in range(self._run.step + 1, 0 if self._run.has_stalled else last + 1):
          if self._step(step):
            break
    except DataError as error:
      fault = error.__cause__
      if monitor.record.step > self._saved_step:
        self._save()
    with self._goodput.spent_on('saves'), activity.doing(_ACTIVITIES['saves']):
      self._saver.close()  # Stop signals are still caught here, so none interrupts the last save.
    self._call_back()
    if self._callback_error:
      raise self._callback_error
    if fault:
      kind = UserError if isinstance(fault, UserError) else RunError
      raise kind(f'{fault} The run has stopped, and step {self._saved_step} is saved.') from None
    if (step := monitor.record.step) < last and not self._run.has_stalled:
      raise StoppedError(
        f'Stopped on request, and saved step {step} of {last}. '
        f'The same command with --job_log_dir={self._run.folder.path} resumes.'
      )
    return _result(
      self._run, step, monitor.latest or self._run.logged_metrics(), self._state.weights
    )

  def _step(self, step: int) -> bool:
    """Takes one step, with any evaluation and save. Returns whether the run is to stop."""
    run, train, monitor = self._run, self._train, self._monitor
    is_last, is_best = step == train.num_train_steps, False
    with monitor.profiling(step), self._watchdog.watching(_STEP):
      inputs = next(self._batches)
      if run.rollouts and not inputs.fault:
        with self._saving_on_error():
          inputs = run.rollouts(self._state.weights, step, inputs)
      self._working.prepare()
      scalars = run.program.step_scalars(self._state)
      self._state, report = self._compiled(self._state, inputs.batch, scalars)
      monitor.add(report, inputs)
      is_due = self._is_time_to_save(step)
    self._saver.check()
    run.folder.check()
    if run.evaluate and (is_last or step % train.eval_interval_steps == 0):
      with self._between_steps('evaluation'):
        with self._saving_on_error():
          losses = run.evaluate(self._state.weights, self._watch_evaluation)
        monitor.catch_up(**losses)
      run.ranking.add(step, losses)
      is_best = step in run.ranking.best(train.keep_best)
      is_last |= run.has_stalled
    self._call_back()
    with self._watchdog.watching('the other processes'):
      is_stopping = self._should_stop() or self._callback_error is not None
    is_due |= step % train.save_interval_steps == 0 or train.is_milestone(step)
    if is_stopping:
      _log.info('Saving step %d, and stopping.', step)
    is_due |= is_last or is_stopping
    if is_due or is_best:
      with self._between_steps('saves'):
        monitor.catch_up()
        self._save(is_extra=not is_due)
    return is_stopping or is_last

  def _call_back(self) -> None:
    """Calls the callbacks. The first error among them stops the run, which saves and raises it."""
    try:
      if self._callback_error is None:
        with activity.doing(None):
          self._reporter.call_back()
    except Exception as error:
      if jax.process_count() > 1:  # The others would not join in a save.
        raise
      self._callback_error = error

  def _is_time_to_save(self, step: int) -> bool:
    """Whether SAVE_INTERVAL_SECONDS have passed, by process 0's clock, so that all agree."""
    if (seconds := self._train.save_interval_seconds) is None or step < self._next_clock_check:
      return False
    elapsed = processes.from_leader(lambda: time.monotonic() - self._saved_at)
    if jax.process_count() > 1:
      # Broadcasting process 0's clock stalls the devices, so it is not done at every step. Check
      # again halfway to the next save, or when the time since the last save has doubled if sooner.
      share = min((seconds - elapsed) / (2 * elapsed), 1)
      self._next_clock_check = step + int((step - self._saved_step) * share)
    return elapsed >= seconds

  @contextlib.contextmanager
  def _saving_on_error(self) -> Iterator[None]:
    """Turns an error into a `DataError`, on which `train` saves the steps so far."""
    try:
      yield
    except (UserError, RunError) as fault:
      self._monitor.catch_up()
      raise DataError from fault

  def _evaluate_if_missed(self) -> None:
    """Evaluates the resumed checkpoint, if that was due and failed in the launch that saved it."""
    run = self._run
    was_due = run.step and run.step % self._train.eval_interval_steps == 0
    if run.evaluate and was_due and run.lacks_evaluation():
      with self._between_steps('evaluation'):
        losses = run.evaluate(self._state.weights, self._watch_evaluation)
        self._reporter.add_evaluation(run.step, losses)
      run.ranking.add(run.step, losses)

  def _save(self, is_extra: bool = False) -> None:
    record, rollouts = self._monitor.record, self._run.rollouts
    with self._watchdog.watching('a save to begin'):
      self._reporter.make_durable()
      position = merge_cursors(processes.gather(record.input_position))
      record = dataclasses.replace(record, input_position=position, is_extra=is_extra)
      sampler = rollouts.weights_after(record.step) if rollouts else None
      self._saver.save(self._state, record, self._base_paths, sampler)
    self._saved_step = record.step
    if not is_extra:  # An extra checkpoint may not stay, so it puts off no other.
      self._saved_at, self._next_clock_check = time.monotonic(), 0

  @contextlib.contextmanager
  def _between_steps(self, use: str) -> Iterator[None]:
    with self._watchdog.watching(_STEP):
      self._monitor.wait_for_devices()
    self._working.release()
    with self._monitor.paused(), self._goodput.spent_on(use), activity.doing(_ACTIVITIES[use]):
      yield


@activity.doing('compiling the training step')
def _compile(program: Program, fields: Collection[str], lowered: Any) -> tuple[Any, float]:
  """The compiled step, and the seconds that compiling took."""
  started = time.perf_counter()
  compiled = program.compile(fields, lowered)
  _log.info('Compiled the training step in %.1f s.', seconds := time.perf_counter() - started)
  return compiled, seconds


def _already_trained(run: Resumption, saved: Record, weights: Weights, began: float) -> Trained:
  """The result of a run with no steps left. At most, it adds a missing evaluation to the logs."""
  folder, step, last = run.folder, run.step, run.program.task.train.num_train_steps
  if run.start.is_new_phase or run.is_new_branch:
    raise UserError(
      f'The {"branch" if run.is_new_branch else "new phase"} would have no steps: step {step} is '
      f'saved, and the run ends at {last}. Raise NUM_TRAIN_STEPS, NUM_TOKENS or NUM_EPOCHS.'
    )
  if step >= last:
    _log.info('Nothing is left to train: step %d is saved, and NUM_TRAIN_STEPS is %d.', step, last)
  old = recipe.with_paths_as_now(folder.path, saved.settings, new := run.settings())
  if changes := processes.from_leader(lambda: changes_to_results(old, new)):
    _log.warning(
      'This run was trained with other settings, so it has no losses for these:\n%s\n'
      'To train with them, give a new --job_log_dir.',
      tree.abridged(changes),
    )
    return Trained(step, None, None, weights, differences=changes)
  if run.evaluate and step == last and run.lacks_evaluation():
    goodput = GoodputLog(folder, began, step)
    with goodput.spent_on('evaluation'), activity.doing('evaluating'):
      evaluation = run.evaluate(weights)
    with Reporter(run, goodput) as reporter:
      reporter.add_evaluation(step, evaluation)
    run.ranking.add(step, evaluation)
  return _result(run, step, run.logged_metrics(), weights)


def _result(run: Resumption, step: int, metrics: Metrics, weights: Weights) -> Trained:
  train = run.program.task.train
  if step < train.num_train_steps:
    _log.info(
      'EARLY_STOPPING ended the run at step %d of %d: %d evaluations brought no gain.',
      *(step, train.num_train_steps, train.early_stopping),
    )
  saved = (checkpoint.step for checkpoint in Checkpoint.all_at(run.folder.checkpoints))
  best = max(run.ranking.best(1, saved), default=None)
  return Trained(step, metrics.get('loss'), metrics.get('eval_loss'), weights, best)
