"""Where a launch takes up its job: the checkpoint, the data position and the logged steps.

Every process must make each call, since process 0 reads the job folder for all.
"""

import ast
import collections
import contextlib
import dataclasses
import functools
import logging
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paxml_moe.base_layer.remat import AUTO, Choice
from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job
from paxml_moe.distributed import processes
from paxml_moe.jobs import restore, retention
from paxml_moe.jobs.checkpoint import Checkpoint, Record, from_newest
from paxml_moe.jobs.folder import TRUNK, Facts, JobFolder, Trunk
from paxml_moe.jobs.ranking import Ranking
from paxml_moe.jobs.saver import Saver
from paxml_moe.program import Program
from paxml_moe.training.loop import changes, phases, preflight, rollback, rollouts
from paxml_moe.training.loop.watchdog import Watchdog
from paxml_moe.training.step.state import TrainState
from paxml_moe.training.step.step_metrics import Metrics
from paxml_moe.utils import activity

_log = logging.getLogger(__name__)
_SPIKE_WINDOW = 'task.train.learner.spike_guard.window'
_POLICY, _AUTO = 'CHECKPOINT_POLICY', repr(AUTO)


class TrainOptions(NamedTuple):
  """The flags, by their names, that change one launch and are no part of the config."""

  enable_summary_writer: bool = True
  profile_steps: range | None = None
  new_phase: bool = False
  rollback: int | None = None
  skip_batches: range | None = None
  callbacks: Sequence[Callable[[Metrics], object]] = ()  # Only Python can give these.


class Resumption:
  """Loads a job's newest good checkpoint, if it has one. Only `prepare_folder` changes any file.

  Attributes:
    saved: The checkpoint's record. None for a new run, and so is `state`.
    step: The checkpoint's step, or 0.
    start: The training data, and the position in it after that step.
    rollouts: In reinforcement learning, turns a batch of prompts into a batch of scored samples.
    trunk: Where the job began, if it is a branch.
    ranking: The evaluations so far that later ones are compared with. A branch, a new phase and
      other held-out data each start a new ranking.
  """

  saved: Record | None
  state: TrainState | None

  def __init__(self, job: Job, program: Program, folder: JobFolder, options: TrainOptions) -> None:
    self.job, self.program, self.folder, self.options = job, program, folder, options
    self.rollbacks = rollback.Rollbacks(job, folder, options.rollback, options.skip_batches)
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
      _keep_remat_policy(job, program, self._newest.settings)
    self._held_out = held_out.held_out_identity() if held_out else {}
    if self._newest and held_out and held_out.eval_split:
      changes.check_split_is_kept(self._held_out, self._newest)
    if start.is_new_phase:
      preflight.check_new_tokens_train(job, program, start.data)
    loaded = from_newest(folder.checkpoints, self._load, self.rollbacks.step)
    self.saved, self.state = loaded or (None, None)
    self.step = self.saved.step if self.saved else 0
    trunk = processes.from_leader(folder.trunk) if self.saved else None
    self.trunk = Trunk(*trunk) if trunk else None
    self._ranked_since = self._start_of_ranking()
    self.ranking = self._ranking_since(self._ranked_since)
    self.rollbacks.check(self.step, last := program.task.train.num_train_steps)
    self.profiled_steps = preflight.steps_to_profile(options.profile_steps, self.step, last)

  @property
  def is_new_branch(self) -> bool:
    """Whether the resumed checkpoint is the one that the job took from its trunk."""
    return self.trunk is not None and self.trunk.step == self.step

  @property
  def has_stalled(self) -> bool:
    """Whether EARLY_STOPPING ends the run."""
    return self.ranking.has_stalled(self.program.task.train.early_stopping)

  def settings(self) -> dict[str, str]:
    """Every knob and config field of this launch, as its checkpoints will hold them.

    A remat policy of `auto` is replaced by its choice, as if the user had made that.
    """
    saved, settings = self._newest.settings if self._newest else {}, self.job.settings()
    if auto := self.program.auto_policy:
      for stack in _auto_stacks(settings):
        settings[f'{stack}.checkpoint_policy'] = repr(auto.choice.policy_knob)
        settings[f'{stack}.scan'] = repr(auto.choice.scan)
      # If the remat policy is the same as before, keep the checkpoint's knobs for it. They tell
      # whether the user or CHECKPOINT_POLICY=auto chose it.
      if auto.choice == auto.earlier:
        knobs = {_POLICY, 'USE_REPEATED_LAYER'} & saved.keys() & settings.keys()
        settings |= {knob: saved[knob] for knob in knobs}
    settings |= changes.code_of_rewards(self.job)
    return settings | phases.kept_defaults(self.start.data, saved, settings)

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
    folder, program, saved, settings = self.folder, self.program, self.saved, self.settings()
    processes.from_leader(folder.confirm_lease)
    if saved and self._ranked_since != saved.ranked_since and not self.is_new_branch:
      self._close_ranking(saved)
    # Create the `Saver` before a rollback moves checkpoints away, since it reads their retention
    # settings. It also frees disk space by deleting unfinished checkpoints.
    watching = functools.partial(watchdog.watching, 'a save')
    saver = held.enter_context(Saver(folder, program.task.train, watching, self.step, self.ranking))
    processes.from_leader(self.rollbacks.carry_out)
    processes.from_leader(self._set_aside_damaged)
    if saved:
      _log.info('Resuming after step %d.', saved.step)
      phases.record(folder, saved, self.start, settings)
      folder.record_changes(saved.step, saved.settings, settings)
      if self.is_new_branch:
        changes.check_class_is_kept(self.job, saved)
        changes.check_schedule_continues(program, saved, self.logged_metrics().get('learning_rate'))
      else:
        changes.check_length_is_kept(program, saved)
    else:
      processes.from_leader((folder.path / TRUNK).remove)  # --rollback=0 leaves no trunk behind.
    simulated = len(program.mesh.local_devices) if program.mesh_device.platform == 'cpu' else 1
    folder.write_config(self.job, simulated if simulated > 1 else None)
    sizes = program.blueprint.parameters, program.blueprint.active_parameters
    data, held_out = self.start.identity, self._held_out.get('corpus')
    folder.write_facts(Facts(*sizes, data['tokenizer'], data['corpus'], held_out))
    record = saved or Record({}, {}, {})
    return saver, dataclasses.replace(
      record,
      model=model_identity(self.job.config.task.model),
      data=self.start.identity,
      settings=settings,
      held_out=self._held_out,
      ranked_since=self._ranked_since,
      # A record of release 0.1.0 or 0.2.0 has no counts, so its steps are taken to be like these.
      tokens_seen=record.tokens_seen or record.step * program.batch_size * program.seq_len,
      flops_seen=record.flops_seen or float(record.step * program.flops_per_step),
    )

  def _start_of_ranking(self) -> int:
    if (saved := self.saved) is None:
      return 0
    is_other_data = saved.held_out not in ({}, self._held_out)
    is_anew = is_other_data or self.start.is_new_phase or self.is_new_branch
    return saved.step if is_anew else saved.ranked_since

  def _ranking_since(self, since: int) -> Ranking:
    def read() -> list[tuple[int, float]]:
      rows = (row for row in self.folder.metrics.read() if row['step'] <= self.step)
      return Ranking(rows, since).scores if since < self.step else []

    ranking = Ranking()
    ranking.scores = [(step, score) for step, score in processes.from_leader(read)]
    return ranking

  def _close_ranking(self, saved: Record) -> None:
    """Keeps the best checkpoints so far for good, since later ones are not compared with them."""
    reason = f'It was among the best up to step {saved.step}, after which the data changed.'
    ranking, count = self._ranking_since(saved.ranked_since), retention.best_kept_by(saved)
    checkpoints = self.folder.checkpoints
    processes.from_leader(lambda: retention.keep_best(checkpoints, ranking, count, reason))

  def _start_after(self, saved: Record | None) -> phases.Start:
    data, limits = self.job.train_input, self.program.limits
    return phases.start(data, limits, self.folder, saved, self.options.new_phase)

  @activity.doing('loading the checkpoint')
  def _load(self, checkpoint: Checkpoint) -> tuple[Record, TrainState]:
    if (record := checkpoint.record) != self._newest:
      self.start = self._start_after(record)
    data = None if self.start.is_new_phase else self.start.identity
    restore.check_same_run(checkpoint, self.job, self.program, data, resumes=True)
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


def _keep_remat_policy(job: Job, program: Program, saved: dict[str, str]) -> None:
  """Tells CHECKPOINT_POLICY=auto the checkpoint's policy, unless a flag newly asks for `auto`."""
  was_auto = saved.get(_POLICY, _AUTO) == _AUTO
  if not program.auto_policy or (not was_auto and _POLICY in job.overrides.given):
    return
  for stack in _auto_stacks(job.settings()):
    policy, scan = (saved.get(f'{stack}.{field}') for field in ('checkpoint_policy', 'scan'))
    if policy and scan and policy != _AUTO:
      program.auto_policy.earlier = Choice.of(ast.literal_eval(policy), scan != repr(False))
      if not was_auto:
        _log.info('To choose the remat policy of this run anew, give --fdl.CHECKPOINT_POLICY=auto.')
      return


def _auto_stacks(settings: dict[str, str]) -> list[str]:
  """The paths of the trained model's stacks whose remat policy is `auto`."""
  auto = (path for path, text in settings.items() if text == _AUTO)
  stacks = (re.fullmatch(r'(task\.model\..+)\.checkpoint_policy', path) for path in auto)
  return [stack[1] for stack in stacks if stack]


def _spike_window(folder: JobFolder, step: int, size: int) -> list[list[float]]:
  """The last `size` losses and gradient norms up to `step` that count for the spike guard."""
  window = collections.deque[list[float]](maxlen=size)
  for row in folder.metrics.read():
    loss, norm = row.get('loss'), row.get('grad_norm')
    # Skip steps that had no gradient. In RL the loss can be 0 while its gradient is not, so the
    # test there is whether any prompt's samples had different rewards.
    has_signal = row['uniform_groups'] < 1 if 'uniform_groups' in row else loss != 0
    if row['step'] <= step and loss is not None and norm is not None and has_signal:
      window.append([loss, norm])
  return list(window)
