"""Begins a job, a branch, from a checkpoint of another, its trunk.

The branch gets the checkpoint and the logs up to it, and then resumes like any job. So it needs
nothing more from the trunk's checkpoints, and the trunk is only read.
"""

import json
import logging

from paxml_moe.errors import UserError, explaining_write_errors
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.folder import TRUNK, JobFolder, Trunk
from paxml_moe.training.loop import phases, rollback

_log = logging.getLogger(__name__)


def begin(folder: JobFolder, source: JobFolder) -> None:
  """Fills `folder` from `source`, a checkpoint or a job's newest, unless it is that branch already.

  Call it in process 0, with `folder` locked.
  """
  trunk, earlier = source.owner, folder.trunk()
  if earlier and folder.has_job:
    return _check_is_same(folder, earlier, source)
  if folder.has_job or (Checkpoint.list_at(folder.path) and not earlier):
    raise UserError(f'{folder.path} holds a job already. A branch needs a new --job_log_dir.')
  checkpoint, step = newest_in(source)
  run_id = trunk.read_run_id()
  folder.write(TRUNK, json.dumps(Trunk(str(trunk.path), run_id, step)._asdict(), indent=1) + '\n')
  with explaining_write_errors(folder.path):
    # A branch whose launch was refused or killed has trained nothing, and is begun again.
    for copy in Checkpoint.all_in(folder.checkpoints):
      copy.remove()
    for log, own in zip(trunk.step_logs, folder.step_logs, strict=True):
      log.copy_until(step, own.path)
    phases.inherit(folder, trunk, step)
    rollback.inherit(folder, trunk)
    checkpoint.copy_to(Checkpoint.at(folder.checkpoints, step).path)
  _log.info('This job branches from %s.', checkpoint.path)
  return None


def newest_in(source: JobFolder) -> tuple[Checkpoint, int]:
  """The checkpoint to branch from, and its step."""
  for checkpoint in Checkpoint.list_at(source.path):
    if record := checkpoint.read_record():
      return checkpoint, record.step
    _log.warning('%s IS DAMAGED, and is passed over.', checkpoint.path)
  steps = sorted(found.step for found in Checkpoint.all_in(source.owner.checkpoints))
  hint = f' Its job has those of steps {", ".join(map(str, steps))}.' if steps else ''
  raise UserError(
    f'There is no checkpoint at {source.path} to branch from.{hint or source.nearest_job()}'
  )


def _check_is_same(folder: JobFolder, earlier: Trunk, source: JobFolder) -> None:
  """The trunk may have trained on since, and pruned the checkpoint, so only names are compared."""
  trunk = JobFolder(earlier.job)
  checkpoint = Checkpoint.at(trunk.checkpoints, earlier.step).path
  if source.path not in (trunk.path, trunk.checkpoints, checkpoint):
    raise UserError(
      f'{folder.path} is a branch of {checkpoint}. To resume it, leave out --branch_from. Another '
      'branch needs a new --job_log_dir.'
    )
