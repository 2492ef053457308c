"""Takes a job back to an earlier checkpoint, and keeps the batches that it is to pass over.

Batches are numbered from 1, as the data gives them. Until some are skipped, batch n is step n's.
"""

import logging
from typing import Any, NamedTuple

from paxml_moe.errors import UserError
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.jobs.write_errors import explaining_write_errors
from paxml_moe.system import processes

_log = logging.getLogger(__name__)
_FILE_NAME, _KEPT = 'rollbacks.json', 'rolled_back'
_MOST_SKIPPED = 1_000_000


class Request(NamedTuple):
  step: int | None = None  # None is the newest checkpoint before the batches.
  batches: range | None = None

  def as_json(self) -> dict[str, Any]:
    skip = self.batches and [self.batches[0], self.batches[-1]]
    return {'rollback': self.step, 'skip_batches': skip}


NONE = Request()


def skipped_batches(folder: JobFolder) -> frozenset[int]:
  """The batches that all rollbacks so far have asked to skip."""
  entries = processes.from_leader(lambda: _read(folder))
  if entries and not entries[-1]['is_done']:
    raise UserError(f'A rollback in {folder.path} was cut short. --mode=train finishes it.')
  ends = filter(None, (entry['asked'].get('skip_batches') for entry in entries))
  return frozenset(batch for first, last in ends for batch in range(first, last + 1))


def carry_out(folder: JobFolder, request: Request) -> None:
  """Rolls back once: a restart with the same flags resumes, or ends an interrupted rollback."""

  def on_leader() -> None:
    entries = _read(folder)
    if entries and not entries[-1]['is_done']:
      _finish(folder, entries)
    if any(entry['asked'] == request.as_json() for entry in entries):
      _log.info('This rollback has been made already, so the run only resumes.')
    elif request != NONE:
      entries.append(_planned(folder, request, len(entries) + 1))
      folder.write_list(_FILE_NAME, entries)
      _finish(folder, entries)

  if len(request.batches or ()) > _MOST_SKIPPED:
    raise UserError(f'--skip_batches takes at most {_MOST_SKIPPED:,} batches.')
  if request != NONE or processes.from_leader(lambda: any(not e['is_done'] for e in _read(folder))):
    with folder.locked():
      processes.from_leader(on_leader)


def _planned(folder: JobFolder, request: Request, number: int) -> dict[str, Any]:
  saved = {checkpoint.step: checkpoint for checkpoint in Checkpoint.all_in(folder.checkpoints)}
  if not folder.has_job:
    raise UserError(f'There is no job in {folder.path} to roll back.{folder.nearest_job()}')
  steps = [*saved, 0]
  if request.batches:
    first = request.batches[0]
    steps = [step for step in steps if not step or saved[step].batches_read() < first]
  choices = ', '.join(map(str, sorted(steps)))
  step = steps[0] if request.step is None else request.step
  if step not in steps or (saved and not step and request.step is None):
    before = f' from before batch {request.batches[0]}' if request.batches else ''
    raise UserError(
      f'{folder.path} has no checkpoint{f" of step {step}" * bool(step)}{before}. '
      f'--rollback can be {choices}, where 0 starts again.'
    )
  return {
    'asked': request.as_json(),
    'from_step': max((row['step'] for row in folder.metrics.read()), default=0),
    'to_step': step,
    'kept_in': f'{_KEPT}/{number}',
    'is_done': False,
  }


def _finish(folder: JobFolder, entries: list[dict[str, Any]]) -> None:
  """Moves the later checkpoints aside, with copies of the logs, as a job folder of their own."""
  entry = entries[-1]
  kept = folder.path / entry['kept_in']
  with explaining_write_errors(kept):
    for file in folder.path.children():
      if file.is_file() and not file.name.startswith('.') and file.name != _FILE_NAME:
        file.copy_to(kept / file.name)
    for checkpoint in Checkpoint.all_in(folder.checkpoints):
      if checkpoint.step > entry['to_step']:
        checkpoint.move_to(kept / folder.checkpoints.name / checkpoint.path.name)
  entry['is_done'] = True
  folder.write_list(_FILE_NAME, entries)
  _log.info(
    'Went back to step %d. The later checkpoints and logs are in %s.', entry['to_step'], kept
  )


def _read(folder: JobFolder) -> list[dict[str, Any]]:
  return folder.read_list(_FILE_NAME, asked=dict, to_step=int, kept_in=str, is_done=bool)
