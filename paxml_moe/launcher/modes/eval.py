"""`--mode=eval`."""

import dataclasses
import logging
from typing import Any

from paxml_moe.config import saved
from paxml_moe.data.inputs import PackedInput
from paxml_moe.data.records import ReadOptions
from paxml_moe.errors import UserError
from paxml_moe.launcher import benchmarks
from paxml_moe.launcher.launch import Launch
from paxml_moe.trainer.rollouts import evaluator_for

_log = logging.getLogger(__name__)
_OTHER_OPTIONS = ('long_examples', 'add_bos', 'parse_special_tokens', 'chat_date')


def run(launch: Launch) -> dict[str, Any]:
  if launch.flags.tasks:
    return benchmarks.run(launch)
  for name in ('task_dir', 'limit', 'num_fewshot'):
    if getattr(launch.flags, name) is not None:
      raise UserError(f'--{name} is for --tasks.')
  if (data := _evaluation_input(launch)) is None:
    raise UserError('There is nothing to evaluate on. Set EVAL_DATA.')
  evaluate = evaluator_for(launch.program, data.continuing(launch.input.conventions))
  pretrained = launch.job.task.train.initial_weights is not None
  if (loaded := launch.weights() if pretrained else launch.saved_weights()) is None:
    raise UserError(
      f'There is no checkpoint to evaluate in {launch.folder.path}. Train first, or give the '
      f'--job_log_dir of a run.{launch.folder.nearest_job()}'
    )
  _log.info('Evaluating on %s.', data.data)
  step, losses = loaded.step or 0, evaluate(loaded.weights)
  for name, loss in losses.items():
    _log.info('step %d: %s %s', step, name, f'{loss:.4f}' if isinstance(loss, float) else loss)
  return {'step': step, **losses}


def _evaluation_input(launch: Launch) -> PackedInput | None:
  """That of the run in the job folder, unless a flag or another class chooses the data."""
  job, flags = launch.job, launch.flags
  edited = (edit if isinstance(edit, str) else edit[0] for edit in flags.overrides.edits)
  is_chosen = flags.exp is None or flags.overrides.knobs.keys() & {'TRAIN_DATA', 'EVAL_DATA'}
  is_chosen = is_chosen or any(not path.startswith('task') for path in edited)
  if is_chosen or (flags.mini and flags.job_log_dir is None) or not launch.folder.owner.has_job:
    return job.eval_input
  run = saved.read(str(launch.folder.owner.path / saved.FILE_NAME))
  ours = saved.encode(job.config.datasets)
  if run['name'] != job.name or _held_out(run['datasets'], 'data') == _held_out(ours, 'data'):
    return job.eval_input
  if not _held_out(run['datasets'], 'data'):  # Then only made-up tokens would mislead.
    return None if job.eval_input and job.eval_input.data == 'synthetic' else job.eval_input
  names = (*(field.name for field in dataclasses.fields(ReadOptions)), *_OTHER_OPTIONS)
  options = {name: name.upper() for name in names}
  theirs = {
    name: saved.decode(value, name)
    for name, knob in {**options, 'data': 'EVAL_DATA'}.items()
    if knob not in flags.overrides.knobs
    for value in _held_out(run['datasets'], name)
  }
  _log.info("No flag names the data, so it is the run's own.")
  return dataclasses.replace(job.eval_input or job.train_input, **theirs, is_training=False)


def _held_out(datasets: list[Any], field: str) -> list[Any]:
  """A field of the evaluation input among encoded configs, if there is one."""
  each = (dataset.get('fields', {}) for dataset in datasets)
  return [
    fields[field] for fields in each if fields.get('is_training') is False and field in fields
  ]
