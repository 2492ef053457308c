"""Restores the newest good checkpoint, after checking that its model and data match this run's."""

import contextlib
import logging
import re
from typing import Any

import jax
import numpy as np

from paxml_moe.base_experiment import CONVENTIONS
from paxml_moe.config import migrations, tree
from paxml_moe.config.identity import model_identity
from paxml_moe.config.job import CONVENTIONS_PATH, Job
from paxml_moe.data.inputs import PackedInput
from paxml_moe.errors import UserError
from paxml_moe.jobs import lora_base
from paxml_moe.jobs.checkpoint import Checkpoint, DamagedCheckpointError, Record, named_leaves
from paxml_moe.jobs.saved_arrays import SavedArrays
from paxml_moe.model import frozen_weights, loading
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.storage import Path
from paxml_moe.training.step.state import TrainState
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger(__name__)
_ONLY_IN_SOME_RECORDS = ('documents', 'largest record')
_TOP_K = re.compile(r'.*\.router_tpl\.top_k')


def newest_record(place: Path, up_to: int | None = None) -> Record | None:
  """The record of the newest checkpoint, up to that step, that has a readable one."""
  for checkpoint in Checkpoint.all_at(place, up_to):
    with contextlib.suppress(DamagedCheckpointError):
      return checkpoint.record
  return None


def peek_record(place: Path) -> Record | None:
  """As `newest_record`, but each process reads it directly, so JAX need not have started."""
  records = (checkpoint.read_record() for checkpoint in Checkpoint.list_at(place))
  return next(filter(None, records), None)


def conventions_at(place: Path) -> int:
  """The version of the defaults that the job in this folder began with, or else the newest."""
  return int(record.settings[CONVENTIONS_PATH]) if (record := peek_record(place)) else CONVENTIONS


def data_changes(old: dict[str, str], new: dict[str, str]) -> list[str]:
  """The differences between two results of `PackedInput.identity`."""
  lacking = {key for key in _ONLY_IN_SOME_RECORDS if key not in old or key not in new}
  return tree.differences(*({k: side[k] for k in side if k not in lacking} for side in (old, new)))


def read_weights(checkpoint: Checkpoint, program: Program) -> Weights:
  base = lora_base.read(checkpoint, program) if checkpoint.record.shapes('base') else {}
  blueprint = program.model.stored.as_held().without(base)
  saved = SavedArrays(checkpoint, 'weights', blueprint)
  weights = loading.load_weights(saved, blueprint, program.shardings.weights) | base
  return {path: weights[path] for path in program.model.stored.weights}


def check_same_run(
  checkpoint: Checkpoint,
  job: Job,
  program: Program,
  data: dict[str, str] | None = None,
  resumes: bool = False,
) -> Record:
  """Raises if the model, or the data where it is given, is not the checkpoint's.

  Unless it `resumes` training, a job may ask for another number of experts for each token.
  """
  record, model = checkpoint.record, model_identity(job.config.task.model)
  is_exempt = migrations.FORMER_RUN_SETTINGS.search
  old = {path: text for path, text in record.settings.items() if not is_exempt(path)} | record.model
  # Compare only the config fields that both the checkpoint and this model have. The others are from
  # a newer release, or belong to a layer whose change of class is itself reported.
  shared = [path for path in model if path in old]
  if not resumes and _asks_for_top_k(job):
    top_k = {path: (old[path], model[path]) for path in shared if _TOP_K.fullmatch(path)}
    for then, now in sorted({pair for pair in top_k.values() if pair[0] != pair[1]}):
      _log.info('Each token visits %s experts, and in training visited %s.', now, then)
    shared = [path for path in shared if path not in top_k]
  changes = tree.differences(*({path: side[path] for path in shared} for side in (old, model)))
  _check_same_quantization(checkpoint, program)
  ours = program.model.stored.as_held()
  theirs = SavedArrays(checkpoint, 'weights', ours)
  # Shapes are compared by weight name, since a pipeline stacks the same weights into other arrays.
  by_name = theirs.folding.shapes_by_name(theirs.model_shapes)
  fits = by_name == ours.folding.shapes_by_name(ours.shapes)
  misfits = [] if fits else tree.differences(theirs.model_shapes, ours.shapes)
  changes += misfits
  what = 'another model' if changes else 'other data'
  phase = '' if changes else ', or add --new_phase to continue with this data and batch size'
  changes += data_changes(record.data, data) if data is not None else []
  if changes:
    settings = tree.differences(record.settings, job.settings())
    knobs = [line for line in settings if line[0].isupper()]
    raise UserError(
      f'{checkpoint.path} was trained with {what}:\n{tree.abridged(knobs + changes)}\n'
      f'Undo the change to resume in this folder{phase}. To start a new run from these weights, '
      f'give a new --job_log_dir and --fdl.INIT_FROM={checkpoint.path}'
      + (' (which takes each weight by its name).' if misfits else '')
    )
  return record


def _asks_for_top_k(job: Job) -> bool:
  """Only an override counts, so that a forgotten flag or an edited class is still caught."""
  paths = (edit[0] for edit in job.overrides.edits if not isinstance(edit, str))
  return 'EXPERTS_PER_TOKEN' in job.overrides.knobs or any(map(_TOP_K.fullmatch, paths))


def _check_same_quantization(checkpoint: Checkpoint, program: Program) -> None:
  ours = program.task.frozen_dtype
  theirs = checkpoint.record.settings.get('task.frozen_dtype', "'float32'").strip("'")
  has_frozen = program.blueprint.adapters or program.model.frozen
  if has_frozen and theirs != ours and not {theirs, ours} <= {*frozen_weights.PLAIN}:
    raise UserError(
      f'{checkpoint.path} was trained with FROZEN_DTYPE={theirs}, not {ours}. Undo the change, or '
      'give a new --job_log_dir and '
      f'--fdl.{"LORA_FROM" if program.blueprint.adapters else "INIT_FROM"}={checkpoint.path}'
    )


def check_same_tokenizer(checkpoint: Checkpoint, data: PackedInput) -> None:
  """Raises if TOKENIZER is not the run's, for a mode that reads the weights but not the data."""
  record, name = checkpoint.record, data.tokenizer
  their_name, theirs = record.settings.get('TOKENIZER'), record.data.get('tokenizer', 'none')
  message = f'{checkpoint.path} was trained with TOKENIZER={their_name or theirs}, not {name!r}'
  if theirs == 'none':  # Synthetic data loads no tokenizer, so only its name was recorded.
    is_wrong = name == 'bytes' and their_name not in (None, 'None', repr(name))
  elif (ours := data.load_tokenizer()) is None or ours.fingerprint == theirs:
    return
  else:
    message += f': {theirs} -> {ours.fingerprint}'
    # A run on pre-tokenized data records the default tokenizer, `bytes`, whichever made its ids.
    is_wrong = not any(f'vocabulary {tag}' in theirs for tag in (ours.vocabulary_digest, 'bytes'))
    if not is_wrong:
      _log.warning('%s.', message)
  if is_wrong:
    raise UserError(f'{message}. Set TOKENIZER, or give --job_log_dir without --exp.')


def read_state(checkpoint: Checkpoint, program: Program) -> TrainState:
  weights = read_weights(checkpoint, program)
  step = program.replicate(np.int32(checkpoint.record.step))
  optimizer = _read_optimizer(checkpoint, program, weights)
  return TrainState(step, weights, optimizer, program.spike_window(checkpoint.record.recent))


def _read_optimizer(checkpoint: Checkpoint, program: Program, weights: Weights) -> Any:
  """Restores the optimizer's state by name, so it survives a change of what is frozen."""
  record, blueprint, wanted = (
    checkpoint.record,
    program.model.stored.as_held(),
    program.abstract_state,
  )
  leaves = named_leaves(wanted.optimizer)
  is_alike = record.shapes('optimizer') == {key: leaf.shape for key, leaf in leaves.items()}
  kind = type(program.task.train.learner.optimizer).__qualname__
  saved_kind = record.settings.get('task.train.learner.optimizer', '')
  if not is_alike and kind not in (saved_kind, migrations.with_current_names(saved_kind)):
    _log.warning('The optimizer has changed, so its state starts afresh.')
    return program.new_state(weights).optimizer

  def fresh(keys: list[str]) -> loading.Arrays:
    new = named_leaves(program.new_state(weights).optimizer)
    return {key: new[key] for key in keys}

  saved = SavedArrays(checkpoint, 'optimizer', blueprint)
  arrays, missing = loading.load(saved, leaves, blueprint.folding, fresh)
  if missing:
    _log.warning("This part of the optimizer's state starts afresh: %s.", first_few(missing))
  return jax.tree.unflatten(jax.tree.structure(wanted.optimizer), arrays.values())
