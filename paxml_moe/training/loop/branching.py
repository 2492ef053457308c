"""Begins a job, a branch, from a checkpoint of another, its trunk.

The branch gets the checkpoint and the logs up to it, and then resumes like any job. So it needs
nothing more from the trunk's checkpoints, and the trunk is only read.
"""

import contextlib
import json
import logging
from collections.abc import Iterator

import jax

from paxml_moe.distributed import processes
from paxml_moe.errors import UserError, explaining_write_errors
from paxml_moe.jobs import given_data
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.folder import PHASES, ROLLBACKS, TRUNK, JobFolder, Trunk
from paxml_moe.training.loop import phases, rollback
from paxml_moe.utils import activity

_log = logging.getLogger(__name__)
_INHERITED = (PHASES, ROLLBACKS, TRUNK)


@contextlib.contextmanager
def begun(folder: JobFolder, source: str | None) -> Iterator[None]:
  """Makes `folder` a branch of `source`, a checkpoint or a job's newest, unless it is one already.

  If the block refuses the launch before it has trained, the folder is left with no branch.
  """
  if source is None:
    yield
    return
  with folder.locked(), activity.doing("copying the trunk's checkpoint"):
    processes.from_leader(lambda: _begin(folder, JobFolder(source)))
  try:
    yield
  except UserError as error:
    # With several processes, the others may not have the error, and could not take the lock too.
    if not folder.has_job and jax.process_count() == 1 and (trunk := folder.trunk()):
      with folder.locked():
        _clear(folder)
      theirs = JobFolder(trunk.job).checkpoints
      error.args = (str(error).replace(str(folder.checkpoints), str(theirs)),)
    raise


def _clear(folder: JobFolder) -> None:
  for copy in Checkpoint.all_in(folder.checkpoints):
    copy.remove()
  for file in *(log.path for log in folder.step_logs), *(folder.path / name for name in _INHERITED):
    file.remove()


def _begin(folder: JobFolder, source: JobFolder) -> None:
  trunk, earlier = source.owner, folder.trunk()
  if earlier and folder.has_job:
    return _check_is_same(folder, earlier, source)
  has_history = Checkpoint.list_at(folder.path) or folder.metrics.path.exists()
  if folder.has_job or (has_history and not earlier):
    raise UserError(f'{folder.path} holds a job already. A branch needs a new --job_log_dir.')
  checkpoint, step = newest_in(source)
  run_id = trunk.read_run_id()
  _clear(folder)  # A launch that was killed here has trained nothing.
  folder.write(TRUNK, json.dumps(Trunk(str(trunk.path), run_id, step)._asdict(), indent=1) + '\n')
  with explaining_write_errors(folder.path):
    for log, own in zip(trunk.step_logs, folder.step_logs, strict=True):
      log.copy_until(step, own.path)
    given_data.copy(trunk.path, folder)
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
  """The trunk may have trained on since, and pruned the checkpoint, so its log is compared."""
  trunk = JobFolder(earlier.job)
  checkpoint = Checkpoint.at(trunk.checkpoints, earlier.step).path
  if source.path not in (trunk.path, trunk.checkpoints, checkpoint):
    raise UserError(
      f'{folder.path} is a branch of {checkpoint}. To resume it, leave out --branch_from. Another '
      'branch needs a new --job_log_dir.'
    )
  theirs, ours = (
    [row.get('loss') for row in job.metrics.read() if row['step'] == earlier.step]
    for job in (trunk, folder)
  )
  if theirs and theirs != ours:
    raise UserError(
      f'{trunk.path} has been trained anew since {folder.path} branched from it. To resume that '
      'branch, leave out --branch_from. Another branch needs a new --job_log_dir.'
    )
