"""Finds the data position from which a run resumes, and whether that begins a new phase.

A phase is a span of steps with the same data, mixture weights and batch size. Only --new_phase
begins another.
"""

import dataclasses
import logging
from typing import Any, NamedTuple

from paxml_moe.config import migrations, tree
from paxml_moe.data import phases
from paxml_moe.data.batch import ModelLimits
from paxml_moe.data.inputs import Cursor, PackedInput
from paxml_moe.data.records import MisreadError
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.jobs import restore
from paxml_moe.jobs.checkpoint import Record
from paxml_moe.jobs.folder import PHASES, JobFolder

_log = logging.getLogger(__name__)


class Start(NamedTuple):
  data: PackedInput
  identity: dict[str, str]
  cursor: Cursor | None
  is_new_phase: bool = False


def start(
  data: PackedInput, limits: ModelLimits, folder: JobFolder, saved: Record | None, new_phase: bool
) -> Start:
  """The data and its position after the checkpoint `saved`. Changed data is refused later."""
  cursor = saved.input_position if saved else None
  day = (cursor or {}).get('first_day') or processes.gather(data.conventions['first_day'])[0]
  current = dataclasses.replace(data, first_day=day)
  if saved is None:
    return Start(current, current.identity(limits), None)
  same = data.continuing(cursor)
  # An earlier launch may have changed the data with --new_phase at this step, and died before it
  # saved a checkpoint.
  begun = [phase for phase in _read(folder) if phase.get('after_step') == saved.step]
  if not (new_phase or begun):
    return Start(same, same.identity(limits), cursor)
  same = same.with_template_reread()
  current = dataclasses.replace(current, kept_template=same.kept_template, learnt_template=None)
  was_misread = False
  if same.fingerprint().items() <= saved.data.items():
    try:
      if not restore.data_changes(saved.data, identity := same.identity(limits)):
        return Start(same, identity, cursor)
    except MisreadError:
      was_misread = True
  identity = current.identity(limits)
  if not new_phase and begun[-1].get('identity') != identity:
    return Start(same, identity, cursor)
  _check_vocabulary(saved.data.get('tokenizer', 'none'), identity['tokenizer'])
  if cursor:
    # If an earlier release parsed this job's data wrongly, every dataset restarts from the top.
    cursor = phases.remapped_cursor(cursor, saved.data, identity, data.batch_size, was_misread)
    cursor |= current.conventions
  return Start(current, identity, cursor, is_new_phase=True)


def kept_defaults(
  data: PackedInput, saved: dict[str, str], settings: dict[str, str]
) -> dict[str, str]:
  """The old defaults that a job of release 0.1.0 or 0.2.0 saved, where the default is now None.

  Such a job still behaves as it did, so these must not be reported as changed settings.
  """
  defaults = {(field, repr(value)) for field, value in migrations.FORMER_DEFAULTS.items()}
  return {
    name: text
    for name, text in (saved.items() if data.reading_version < 3 else ())
    if (name.rpartition('.')[2].lower(), text) in defaults and settings.get(name) == 'None'
  }


def record(folder: JobFolder, saved: Record, begun: Start, settings: dict[str, str]) -> None:
  """Updates the folder's list of phases. A run that has had only one phase has no list."""
  listed = _read(folder)
  kept = [phase for phase in listed if phase.get('after_step', 0) < saved.step]
  if begun.is_new_phase:
    changes = tree.abridged(restore.data_changes(saved.data, begun.identity))
    changes = changes or '  The records are now read correctly, from the start of the data.'
    _log.info('A new phase begins after step %d:\n%s', saved.step, changes)
    kept = kept or [_phase(0, saved.settings, saved.data)]
    kept.append(_phase(saved.step, settings, begun.identity))
  if kept != listed:
    folder.write_list(PHASES, kept)


def inherit(branch: JobFolder, trunk: JobFolder, step: int) -> None:
  """Gives a branch its trunk's phases before `step`. Call it in process 0."""
  listed = trunk.read_list(PHASES, after_step=int)
  if earlier := [phase for phase in listed if phase['after_step'] < step]:
    branch.write_list(PHASES, earlier)


def _phase(after_step: int, settings: dict[str, str], identity: dict[str, str]) -> dict[str, Any]:
  data = settings.get('TRAIN_DATA') or settings.get('datasets[0].data')
  return {'after_step': after_step, 'data': data, 'identity': identity}


def _read(folder: JobFolder) -> list[dict[str, Any]]:
  return processes.from_leader(lambda: folder.read_list(PHASES, after_step=int))


def _check_vocabulary(old: str, new: str) -> None:
  """Refuses a new vocabulary. `bytes` is exempt, as it is the default for pre-tokenized data."""
  before, now = (text.partition('vocabulary ')[2].partition(',')[0] for text in (old, new))
  if before != now and {before, now}.isdisjoint(('', 'bytes')):
    raise UserError(f'A new phase cannot change the vocabulary of TOKENIZER: {old} -> {new}.')
