"""`--mode=eval`."""

import argparse
import dataclasses
import logging
from collections.abc import Callable
from typing import Any

from paxml_moe.config import recipe, saved
from paxml_moe.data.inputs import PackedInput
from paxml_moe.data.records import ReadOptions
from paxml_moe.errors import UserError
from paxml_moe.launcher import benchmarks
from paxml_moe.launcher.launch import Launch, WeightsAtStep
from paxml_moe.model.initialization import innermost
from paxml_moe.training.loop import preflight, reporting
from paxml_moe.training.loop.rollouts import evaluator_for
from paxml_moe.utils import activity

_log = logging.getLogger(__name__)
# The fields that are copied from the saved run's evaluation input, unless a flag sets their knob.
_READING_FIELDS = (
  *(field.name for field in dataclasses.fields(ReadOptions)),
  *('long_examples', 'add_bos', 'parse_special_tokens', 'chat_date', 'data', 'eval_split'),
)


def run(launch: Launch) -> dict[str, Any] | list[dict[str, Any]]:
  if launch.flags.tasks and launch.flags.every_checkpoint:
    raise UserError('--every_checkpoint is for EVAL_DATA. Give --tasks one checkpoint at a time.')
  if launch.flags.tasks:
    return benchmarks.run(launch)
  for name in ('task_dir', 'limit', 'num_fewshot', 'apply_chat_template'):
    if (value := getattr(launch.flags, name)) is not None and value is not False:
      raise UserError(f'--{name} is for --tasks.')
  evaluate = evaluator(launch)
  if launch.flags.every_checkpoint:
    results = list(map(evaluate, launch.each_saved_weights()))
  elif innermost(launch.job.task.train.initial_weights) is not None:
    results = [evaluate(launch.weights())]
  else:
    results = [evaluate(loaded)] if (loaded := launch.saved_weights()) else []
  if not results:
    raise UserError(
      f'There is no checkpoint to evaluate in {launch.folder.path}. Train first, or give the '
      f'--job_log_dir of a run.{launch.folder.nearest_job()}'
    )
  return results if launch.flags.every_checkpoint else results[0]


def evaluator(
  launch: Launch, data: PackedInput | None = None
) -> Callable[[WeightsAtStep], dict[str, Any]]:
  """A function that gives and logs the metrics of weights on `data`, or on the job's own."""
  if (data := data or evaluation_input(launch)) is None:
    raise UserError('There is nothing to evaluate on. Set EVAL_DATA or EVAL_SPLIT.')
  if not (launch.starts_afresh or launch.folder.owner.has_job):
    preflight.check_data_is_named(launch.job, data, 'EVAL_DATA')
  losses_of = evaluator_for(launch.program, data.continuing(launch.input.conventions))
  _log.info('Evaluating on %s%s.', 'the EVAL_SPLIT of ' * bool(data.eval_split), data.data)

  @activity.doing('evaluating')
  def evaluate(loaded: WeightsAtStep) -> dict[str, Any]:
    step, losses = loaded.step or 0, losses_of(loaded.weights)
    reporting.log_evaluation(step, losses)
    return {'step': step, **losses}

  return evaluate


def evaluation_input(launch: Launch) -> PackedInput | None:
  """The data to evaluate on. Unless a flag chooses it, the saved run's wins over the class's."""
  job = launch.job
  if _flags_choose_data(launch.flags) or launch.starts_afresh or not launch.folder.owner.has_job:
    return job.eval_input
  run = recipe.read_tree(launch.folder.owner.path)
  theirs, ours = _held_out(run['datasets']), _held_out(saved.encode(job.config.datasets))
  if run['name'] != job.name or all(
    theirs.get(key) == ours.get(key) for key in ('data', 'eval_split')
  ):
    return job.eval_input
  if 'data' not in theirs:
    # The saved run had no evaluation data, so use the experiment's, unless that is synthetic.
    return None if job.eval_input and job.eval_input.data == 'synthetic' else job.eval_input
  _log.info("No flag names the data, so it is the run's own.")
  settings = {
    name: run.decode(theirs[name], name)
    for name in _READING_FIELDS
    if name in theirs and name.upper() not in launch.flags.overrides.knobs
  }
  return dataclasses.replace(job.eval_input or job.train_input, **settings, is_training=False)


def _flags_choose_data(flags: argparse.Namespace) -> bool:
  """Whether the flags may choose the data. Without --exp, they include the saved run's flags."""
  if flags.exp is None or flags.overrides.knobs.keys() & {'TRAIN_DATA', 'EVAL_DATA', 'EVAL_SPLIT'}:
    return True
  edited = (edit if isinstance(edit, str) else edit[0] for edit in flags.overrides.edits)
  return any(not path.startswith('task') for path in edited)


def _held_out(datasets: list[Any]) -> dict[str, Any]:
  """The fields of the evaluation input among encoded configs. Empty if there is none."""
  each = (dataset.get('fields', {}) for dataset in datasets)
  return next((fields for fields in each if fields.get('is_training') is False), {})
