"""Decides which of a job's checkpoints stay.

These do: the newest SAVE_MAX_TO_KEEP, the KEEP_BEST with the best evaluations, any whose step is a
multiple of SAVE_KEEP_INTERVAL_STEPS (a milestone), and any that `Checkpoint.keep` has marked.
"""

import logging
import math

from paxml_moe.base_task import Train
from paxml_moe.errors import explaining_write_errors
from paxml_moe.jobs.checkpoint import Checkpoint, Record
from paxml_moe.jobs.ranking import Ranking
from paxml_moe.storage import Path

_log = logging.getLogger(__name__)


class Retention:
  """The policy for one folder of checkpoints. Only process 0 reads or marks them.

  A checkpoint that was saved only for its evaluation takes none of the SAVE_MAX_TO_KEEP places, so
  that frequent evaluations leave as far a way back as before.
  """

  def __init__(self, checkpoints: Path, train: Train, ranking: Ranking) -> None:
    self._checkpoints, self._train, self._ranking = checkpoints, train, ranking
    self._is_extra: dict[int, bool] = {}

  def note(self, record: Record) -> None:
    """Call it for each checkpoint that is saved."""
    self._is_extra[record.step] = record.is_extra

  def outdated(self, newest: int) -> list[Checkpoint]:
    """The checkpoints to delete unless they are marked, once step `newest` is known to be whole."""
    found, train = Checkpoint.all_in(self._checkpoints, newest), self._train
    steps = [checkpoint.step for checkpoint in found]
    regular = [step for step in steps if not self._is_extra.get(step)][: train.save_max_to_keep]
    staying = {*steps[:1], *regular, *self._ranking.best(train.keep_best, steps)}
    return [old for old in found if not (old.step in staying or train.is_milestone(old.step))]

  def keep_earlier_choices(self) -> None:
    """Protects milestones, and checkpoints that an earlier launch kept under a higher limit.

    So lowering SAVE_MAX_TO_KEEP or KEEP_BEST, or changing SAVE_KEEP_INTERVAL_STEPS, deletes nothing
    that was kept before. The earlier settings are read from each checkpoint's record.
    """
    train, found = self._train, Checkpoint.all_in(self._checkpoints)
    limit, loosest, most_best = train.save_max_to_keep or math.inf, 0.0, 0
    intervals, spared = {train.save_keep_interval_steps}, 0
    for checkpoint in found:
      if (record := checkpoint.read_record()) is None:
        continue
      loosest = max(loosest, _saved_number(record, 'save_max_to_keep') or math.inf)
      most_best = max(most_best, best_kept_by(record))
      intervals.add(_saved_number(record, 'save_keep_interval_steps'))
      self.note(record)
      if checkpoint.is_kept:
        continue
      with explaining_write_errors(checkpoint.path):
        if loosest > limit:
          checkpoint.keep('An earlier launch kept it, under a higher SAVE_MAX_TO_KEEP.')
          spared += 1
        elif any(checkpoint.step % interval == 0 for interval in filter(None, intervals)):
          checkpoint.keep('It is a multiple of SAVE_KEEP_INTERVAL_STEPS.')
    if spared:
      _log.info(
        'SAVE_MAX_TO_KEEP=%d applies to new checkpoints. The %d that earlier launches kept stay in '
        '%s until you delete them.',
        *(limit, spared, self._checkpoints),
      )
    if most_best > train.keep_best:
      reason = 'An earlier launch kept it, under a higher KEEP_BEST.'
      keep_best(self._checkpoints, self._ranking, most_best, reason)


def keep_best(checkpoints: Path, ranking: Ranking, count: int, reason: str) -> None:
  """Marks the best of the existing checkpoints, so that they are never deleted."""
  found = {checkpoint.step: checkpoint for checkpoint in Checkpoint.all_in(checkpoints)}
  for step in ranking.best(count, found):
    with explaining_write_errors(found[step].path):
      found[step].keep(reason)


def best_kept_by(record: Record) -> int:
  """The KEEP_BEST of the launch that saved a checkpoint."""
  count = _saved_number(record, 'keep_best')
  return Train.keep_best if count is None else count


def _saved_number(record: Record, field: str) -> int | None:
  text = record.settings.get(f'task.train.{field}', '')
  return int(text) if text.isdecimal() else None
