"""Where a launch takes up its job: the checkpoint, the data position and the logged steps.

Every process must make each call, since process 0 reads the job folder for all.
"""

import collections
import contextlib
import dataclasses
import logging
from typing import NamedTuple

from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job
from paxml_moe.distributed import processes
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Checkpoint, Record, from_newest
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.saver import Saver
from paxml_moe.program import Program
from paxml_moe.training.loop import kept_policy, phases, preflight, rollback, rollouts
from paxml_moe.training.loop.watchdog import Watchdog
from paxml_moe.training.step.state import TrainState
from paxml_moe.training.step.step_metrics import Metrics
from paxml_moe.utils import activity

_log = logging.getLogger(__name__)
_SPIKE_WINDOW = 'task.train.learner.spike_guard.window'


class TrainOptions(NamedTuple):
  """What the command line asks of one launch, beside the config."""

  tensorboard: bool = True
  profile_steps: range | None = None
  new_phase: bool = False
  request: rollback.Request = rollback.NONE  # From --rollback and --skip_batches.


class Resumption:
  """Loads a job's newest good checkpoint, if it has one. Only `prepare_folder` changes any file.

  Attributes:
    saved: The checkpoint's record. None for a new run, and so is `state`.
    step: The checkpoint's step, or 0.
    start: The training data, and the position in it after that step.
    settings: Every knob and config field of this launch, as its checkpoints will hold them.
    rollouts: In reinforcement learning, turns a batch of prompts into a batch of scored samples.
  """

  saved: Record | None
  state: TrainState | None

  def __init__(self, job: Job, program: Program, folder: JobFolder, options: TrainOptions) -> None:
    self.job, self.program, self.folder, self.options = job, program, folder, options
    self.rollbacks = rollback.Rollbacks(folder, options.request)
    self.rollbacks.log()
    self._newest = restore.newest_record(folder.checkpoints, self.rollbacks.step)
    self.start = start = self._start_after(self._newest)
    if options.new_phase and not start.is_new_phase:
      why = 'has this data and batch size already' if self._newest else 'has no checkpoint'
      _log.info('--new_phase begins no phase: the job folder %s.', why)
    held_out = job.eval_input and job.eval_input.continuing(start.data.conventions)
    self.rollouts = rollouts.maker_for(program, start.data)
    self.evaluate = rollouts.evaluator_for(program, held_out, self.rollouts) if held_out else None
    preflight.check_processes_agree(job.settings(), start.identity)
    if self._newest:
      kept_policy.resume(job, program, self._newest.settings)
    self.settings = self._current_settings()
    loaded = from_newest(folder.checkpoints, self._load, self.rollbacks.step)
    self.saved, self.state = loaded or (None, None)
    self.step = self.saved.step if self.saved else 0
    self.rollbacks.check(self.step, program.task.train.num_train_steps)

  def logged_metrics(self) -> Metrics:
    """The resumed step's line of metrics.jsonl. Empty if there is none."""
    rows = (row for row in self.folder.metrics.read() if row['step'] == self.step)
    return processes.from_leader(lambda: next(rows, {}))

  def lacks_evaluation(self) -> bool:
    """Whether the resumed step was logged with no evaluation, as it is when that fails."""
    logged = self.logged_metrics()
    return bool(logged) and not any(name.startswith('eval_') for name in logged)

  def prepare_folder(self, watchdog: Watchdog, held: contextlib.ExitStack) -> tuple[Saver, Record]:
    """Makes every change to the folder that training needs. A kill in here does no harm.

    Returns a saver that `held` closes, and the record that the next checkpoint builds on.
    """
    folder, program, saved = self.folder, self.program, self.saved
    # With CHECKPOINT_POLICY=auto, compiling may have picked another remat policy than the estimate.
    self.settings = self._current_settings()
    processes.from_leader(folder.confirm_lease)
    # The saver is made before the rollback. It frees disk space by deleting unfinished checkpoints,
    # and it reads the checkpoints that the rollback moves away.
    saver = Saver(folder, program.task.train, lambda: watchdog.watching('a save'), self.step)
    held.enter_context(saver)
    processes.from_leader(self.rollbacks.carry_out)
    processes.from_leader(self._set_aside_damaged)
    if saved:
      _log.info('Resuming after step %d.', saved.step)
      phases.record(folder, saved, self.start, self.settings)
      folder.record_changes(saved.step, saved.settings, self.settings)
    simulated = len(program.mesh.local_devices) if program.mesh_device.platform == 'cpu' else 1
    folder.write_config(self.job, simulated if simulated > 1 else None)
    model, data = model_identity(self.job.config.task.model), self.start.identity
    record = saved or Record({}, {}, {})
    return saver, dataclasses.replace(record, model=model, data=data, settings=self.settings)

  def _start_after(self, saved: Record | None) -> phases.Start:
    data, limits = self.job.train_input, self.program.limits
    return phases.start(data, limits, self.folder, saved, self.options.new_phase)

  def _current_settings(self) -> dict[str, str]:
    saved = self._newest.settings if self._newest else {}
    settings = kept_policy.settings_of(self.job, self.program, saved)
    return settings | phases.kept_defaults(self.start.data, saved, settings)

  @activity.doing('loading the checkpoint')
  def _load(self, checkpoint: Checkpoint) -> tuple[Record, TrainState]:
    if (record := checkpoint.record) != self._newest:
      self.start = self._start_after(record)
    data = None if self.start.is_new_phase else self.start.identity
    restore.check_same_run(checkpoint, self.job, self.program, data)
    state = restore.read_state(checkpoint, self.program)
    if self.rollouts:
      self.rollouts.resume(checkpoint)
    guard = self.program.task.train.learner.spike_guard
    if guard and record.settings.get(_SPIKE_WINDOW) != str(guard.window):
      logged = processes.from_leader(lambda: _spike_window(self.folder, record.step, guard.window))
      state = state._replace(recent=self.program.spike_window(max(record.recent, logged, key=len)))
    return record, state

  def _set_aside_damaged(self) -> None:
    """Moves away the checkpoints after the resumed one, which were passed over as damaged."""
    for checkpoint in Checkpoint.all_in(self.folder.checkpoints):
      if checkpoint.step > self.step:
        checkpoint.set_aside()


def _spike_window(folder: JobFolder, step: int, size: int) -> list[list[float]]:
  """The last `size` losses and gradient norms up to `step` that count for the spike guard."""
  window = collections.deque[list[float]](maxlen=size)
  for row in folder.metrics.read():
    loss, norm = row.get('loss'), row.get('grad_norm')
    # A policy-gradient loss can be exactly 0 while its gradient is not, so its rewards decide.
    has_signal = row['uniform_groups'] < 1 if 'uniform_groups' in row else loss != 0
    if row['step'] <= step and loss is not None and norm is not None and has_signal:
      window.append([loss, norm])
  return list(window)
