"""Takes up the newest good checkpoint, if the run that is starting is the one that wrote it."""

import itertools
import logging
from collections.abc import Callable, Mapping
from typing import TypeVar

import jax
import numpy as np
from etils import epath

from paxml_moe import processes
from paxml_moe.config import tree
from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import Job
from paxml_moe.errors import RunError, UserError
from paxml_moe.jobs.checkpoint import Checkpoint, DamagedCheckpointError, Record, named_leaves
from paxml_moe.model.forward import Weights
from paxml_moe.program import Program
from paxml_moe.training.state import TrainState

_log = logging.getLogger(__name__)
T = TypeVar('T')


def from_newest(
  folder: epath.Path, load: Callable[[Checkpoint], T], set_aside: bool = False
) -> T | None:
  """`load` of the newest checkpoint that is not damaged. None if there are no checkpoints.

  With `set_aside`, the damaged ones are renamed, so that their steps can be written again.
  """
  damaged: list[Checkpoint] = []
  for checkpoint in Checkpoint.all_in(folder):
    try:
      loaded = load(checkpoint)
    except DamagedCheckpointError as damage:
      _log.warning('%s IS DAMAGED, and is passed over: %s.', checkpoint.path, damage)
      damaged.append(checkpoint)
      continue
    for passed_over in damaged if set_aside and processes.is_leader() else ():
      _set_aside(passed_over.path)
    return loaded
  if damaged:
    raise RunError(
      f'Every checkpoint in {folder} is damaged. Nothing was changed. To start again from step 0, '
      'move them away or choose another --job_log_dir.'
    )
  return None


def read_weights(checkpoint: Checkpoint, targets: Mapping[str, jax.ShapeDtypeStruct]) -> Weights:
  saved = checkpoint.read_record().shapes('weights')
  wanted = {path: target.shape for path, target in targets.items()}
  if changes := tree.differences(saved, wanted):
    raise UserError(
      f'The weights in {checkpoint.path} do not fit this model:\n{tree.abridged(changes)}'
    )
  return checkpoint.read_arrays('weights', targets)


def check_same_run(
  checkpoint: Checkpoint, job: Job, program: Program, data: dict[str, str] | None = None
) -> Record:
  """Raises if the model, or the data where it is given, is not the checkpoint's."""
  record, model = checkpoint.read_record(), model_identity(job.config.task.model)
  # A setting that only one side has came with a newer release, or lies under one that changed.
  shared = [path for path in record.model if path in model]
  changes = tree.differences(
    *({path: side[path] for path in shared} for side in (record.model, model))
  )
  shapes = {path: weight.shape for path, weight in program.abstract_state.weights.items()}
  misfits = tree.differences(record.shapes('weights'), shapes)
  changes += misfits
  what = 'another model' if changes else 'other data'
  changes += tree.differences(record.data, data) if data is not None else []
  if changes:
    settings = tree.differences(record.settings, job.settings())
    knobs = [line for line in settings if line[0].isupper()]
    raise UserError(
      f'{checkpoint.path} was trained with {what}:\n{tree.abridged(knobs + changes)}\n'
      'Undo the change to go on in this folder. To start a new run from these weights, give a new '
      f'--job_log_dir and --fdl.INIT_FROM={checkpoint.path}'
      + (' (which needs a model of the same shapes).' if misfits else '')
    )
  return record


def read_state(checkpoint: Checkpoint, program: Program) -> TrainState:
  record, wanted = checkpoint.read_record(), program.abstract_state
  weights = read_weights(checkpoint, wanted.weights)
  targets = named_leaves(wanted.optimizer)
  if record.shapes('optimizer') == {name: target.shape for name, target in targets.items()}:
    arrays = checkpoint.read_arrays('optimizer', targets)
    optimizer = jax.tree.unflatten(jax.tree.structure(wanted.optimizer), map(arrays.get, targets))
  else:
    _log.warning('The optimizer or the frozen weights have changed, so its state starts afresh.')
    optimizer = program.new_state(weights).optimizer
  step = jax.make_array_from_callback((), wanted.step.sharding, lambda _: np.int32(record.step))
  return TrainState(step, weights, optimizer)


def _set_aside(path: epath.Path) -> None:
  names = (path.with_name(f'damaged_{number}_{path.name}') for number in itertools.count(1))
  path.rename(target := next(name for name in names if not name.exists()))
  _log.warning('The damaged checkpoint was set aside as %s.', target)
