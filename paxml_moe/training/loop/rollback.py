"""Takes a job back to an earlier checkpoint, and records the batches that it must skip.

Batches are numbered from 1, as the data gives them. Until some are skipped, batch n is step n's.
"""

import functools
import logging
import os
import re
from typing import Any

from paxml_moe.config.job import Job
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError, explaining_write_errors
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.folder import ROLLBACKS, JobFolder
from paxml_moe.storage import Path, paths

_log = logging.getLogger(__name__)
# Repeating a --rollback command resumes the run without a second rollback, if only knobs that match
# this pattern have changed.
_MAY_CHANGE = re.compile(
  'NUM_TRAIN_STEPS|NUM_EPOCHS|NUM_TOKENS|SAVE_|EVAL_|KEEP_BEST|EARLY_|ICI_|DCN_|TOPOLOGY|HANG_'
  '|WANDB_|XLA_|CHECKPOINT_|OFFLOAD'
)
_Entry = dict[str, Any]  # One rollback, as rollbacks.json has it.
_Spans = list[list[int]]  # Ranges of batch numbers, each as [first, last].


class Rollbacks:
  """A job's rollbacks: the earlier ones, and a new one if this request has not been made before.

  `step` and `batches` are the request: --rollback and --skip_batches. With no `step`, the job goes
  back to the newest checkpoint before the batches. An empty range cancels every earlier skip.

  Only `carry_out` changes any file, so a launch can first check itself against the job as it will
  be. An entry is pending if it is new, or was interrupted.
  """

  def __init__(self, job: Job, folder: JobFolder, step: int | None, batches: range | None) -> None:
    self._folder, self._is_asked = folder, step is not None or batches is not None
    span = None if batches is None else [*batches[:1], *batches[-1:]]
    self._asked_step, self._span, self._asked = step, span, {'rollback': step, 'skip_batches': span}
    # Without --skip_batches, repeating a --rollback with different knobs rolls the job back again.
    given = sorted(job.overrides.given)
    tried = {name: job.overrides.knobs[name] for name in given if not _MAY_CHANGE.match(name)}
    self._knobs = repr(tried) if batches is None else ''
    self._entries = processes.from_leader(self._read_entries)

  @property
  def step(self) -> int | None:
    """The step that the job goes back to. None if no rollback is pending."""
    return min((entry['to_step'] for entry in self._entries if not entry['is_done']), default=None)

  @functools.cached_property
  def skipped(self) -> frozenset[int]:
    spans = _skipped_after(self._entries)
    return frozenset(batch for first, last in spans for batch in range(first, last + 1))

  def log(self) -> None:
    if self._is_asked and self.step is None:
      why = 'This rollback has been made already' if self._entries else 'No batches are skipped'
      _log.info('%s, so the run only resumes.', why)
    spans = _skipped_after(self._entries)
    before = _skipped_after([entry for entry in self._entries if entry['is_done']])
    if dropped := [span for span in before if span not in spans]:
      _log.info('The earlier --skip_batches=%s no longer applies.', _listed(dropped))
    if spans:
      _log.info('This job skips batches %s. --skip_batches=none takes that back.', _listed(spans))

  def check(self, resumed: int, last: int) -> None:
    """Refuses a pending rollback if its checkpoint did not load, or no step would follow it."""
    if self.step is None:
      return
    if self._is_asked and resumed != self.step:
      raise UserError(f'The checkpoint of step {self.step} is damaged. Try --rollback={resumed}.')
    if resumed >= last:
      raise UserError(
        f'After a rollback to step {resumed} there would be nothing to train: the run ends at '
        f'{last}. Raise NUM_TRAIN_STEPS. To evaluate or export a checkpoint, give it as '
        '--job_log_dir.'
      )

  def carry_out(self) -> None:
    """Does the pending rollbacks, in process 0. After a kill, the next launch finishes them."""
    for number, entry in enumerate(self._entries):
      if not entry['is_done']:
        self._folder.write_list(ROLLBACKS, self._entries[: number + 1])
        _move_aside(self._folder, entry, earlier=self._entries[:number])
        entry['is_done'] = True
        self._folder.write_list(ROLLBACKS, self._entries[: number + 1])

  def _read_entries(self) -> list[_Entry]:
    self._entries = listed = _read(self._folder)
    return [*listed, self._new_entry()] if self._is_asked and not self._was_done() else listed

  def _was_done(self) -> bool:
    """Whether the request was made before, and no later one has changed its skipped batches."""
    spans = _skipped_after(self._entries)
    was_asked = any(
      entry['asked'] == self._asked and entry.get('knobs', self._knobs) == self._knobs
      for entry in self._entries
    )
    if self._span == []:
      return not spans and (was_asked or self._asked_step is None)
    return was_asked and (self._span is None or self._span in spans)

  def _new_entry(self) -> _Entry:
    folder, spans = self._folder, _skipped_after(self._entries)
    if not folder.has_job:
      raise UserError(f'There is no job in {folder.path} to roll back.{folder.nearest_job()}')
    step = self._target(spans)
    if self._span == [] or self._asked_step == 0:
      spans = []
    if new := self._span:  # A new range replaces any old one that it contains or lies within.
      spans = sorted([new, *(old for old in spans if not (_within(old, new) or _within(new, old)))])
    return {
      'asked': self._asked,
      'knobs': self._knobs,
      'from_step': max((row['step'] for row in folder.metrics.read()), default=0),
      'to_step': step,
      'skipped': spans,
      'kept_in': f'{folder.rolled_back.name}/{len(self._entries) + 1}',
      'is_done': False,
    }

  def _target(self, spans: _Spans) -> int:
    """The step to go back to. A request that names none goes to just before its batches."""
    saved = Checkpoint.all_in(self._folder.checkpoints, self.step)
    first = (self._span or min(spans))[0] if self._span or self._asked_step is None else None
    steps = [old.step for old in saved if first is None or old.batches_read() < first] + [0]
    step = steps[0] if self._asked_step is None else self._asked_step
    if step not in steps or (saved and not step and self._asked_step is None):
      choices = steps if self._span else [*(old.step for old in saved), 0]
      before = f' from before batch {first}' if first else ''
      raise UserError(
        f'{self._folder.path} has no checkpoint{f" of step {step}" * bool(step)}{before}. '
        f'--rollback can be {", ".join(map(str, sorted(choices)))}, where 0 starts again.'
      )
    return step


def inherit(branch: JobFolder, trunk: JobFolder) -> None:
  """Makes a branch skip the batches that its trunk skips. Call it in process 0."""
  if spans := _skipped_after(_read(trunk)):
    entry = {'asked': {}, 'to_step': 0, 'skipped': spans, 'kept_in': '', 'is_done': True}
    branch.write_list(ROLLBACKS, [entry])


def _read(folder: JobFolder) -> list[_Entry]:
  return folder.read_list(ROLLBACKS, asked=dict, to_step=int, kept_in=str, is_done=bool)


def _skipped_after(entries: list[_Entry]) -> _Spans:
  spans: _Spans = []
  for entry in entries:
    # Release 0.2.0 wrote no `skipped`: each entry added its --skip_batches to the earlier ranges.
    spans = entry.get('skipped', [*spans, *filter(None, [entry['asked'].get('skip_batches')])])
  return spans


def _within(inner: list[int], outer: list[int]) -> bool:
  return outer[0] <= inner[0] and inner[1] <= outer[1]


def _listed(spans: _Spans) -> str:
  return ', '.join(f'{first}-{last}' for first, last in spans)


def _move_aside(folder: JobFolder, entry: _Entry, earlier: list[_Entry]) -> None:
  """Moves the later checkpoints, with copies of the logs, into a job folder of their own."""
  kept = JobFolder(folder.path / entry['kept_in'])
  with explaining_write_errors(kept.path):
    for file in folder.path.children():
      if file.is_file() and not file.name.startswith('.') and file.name != ROLLBACKS:
        file.copy_to(kept.path / file.name)
    if _skipped_after(earlier):
      kept.write_list(ROLLBACKS, earlier)
    for checkpoint in Checkpoint.all_in(folder.checkpoints):
      if checkpoint.step > entry['to_step']:
        checkpoint.move_to(_on_the_same_disk(folder, kept) / checkpoint.path.name)
  _log.info(
    'Went back to step %d. The later checkpoints and logs are in %s.', entry['to_step'], kept.path
  )


def _on_the_same_disk(folder: JobFolder, kept: JobFolder) -> Path:
  """Returns `kept.checkpoints`, once checkpoints can be moved there by a rename.

  If the job's checkpoints are on another disk, it becomes a link to a folder on that disk.
  """
  link = kept.checkpoints
  if folder.path.is_in_bucket or link.children():
    return link
  if not paths.renames_folders(folder.checkpoints, kept.path):
    (target := folder.checkpoints / f'rolled_back_{kept.path.name}').make_dir()
    link.remove()  # An interrupted rollback may have left an empty folder or link here.
    os.symlink(os.path.relpath(target.key, kept.path.key), link.key)
  return link
