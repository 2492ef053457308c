"""`--mode=train`."""

import logging
import shlex
import time
from typing import Any

import numpy as np

from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.hf.export_config import warn_if_not_exportable
from paxml_moe.inference import checks
from paxml_moe.inference.sampling import Sampler, misplaced_stop_token
from paxml_moe.jobs.checkpoint import Checkpoint
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.launcher import console
from paxml_moe.launcher.launch import Launch
from paxml_moe.program.initial_weights import check_lora_base
from paxml_moe.training.loop import branching, length, preflight, trainer
from paxml_moe.training.loop.resumption import TrainOptions
from paxml_moe.utils import activity
from paxml_moe.utils.formatting import format_duration, format_table, printable

_log = logging.getLogger(__name__)
# The metrics whose best value the summary gives, with a label and the function that picks it.
_BEST = {
  'eval_loss': ('held-out loss', min),
  'loss': ('training loss', min),
  'eval_reward': ('held-out reward', max),
  'reward': ('training reward', max),
}


def run(launch: Launch) -> dict[str, Any]:
  flags = launch.flags
  _ = launch.devices  # Starts JAX, since reading the job folder involves all processes.
  if (folder := launch.folder).owner.path != folder.path and Checkpoint.all_at(folder.path):
    raise UserError(
      f'{folder.path} holds checkpoints, and is no job folder. To resume, give '
      f'--job_log_dir={folder.owner.path}. To start a new run from these weights, set INIT_FROM.'
    )
  _ = launch.job  # Reports a mistyped knob before a branch is begun.
  with branching.begun(folder, flags.branch_from):
    return _train(launch)


def _train(launch: Launch) -> dict[str, Any]:
  flags, folder = launch.flags, launch.folder
  options = TrainOptions(*(getattr(flags, name) for name in TrainOptions._fields))
  is_new = launch.job.conventions >= 3  # False for jobs begun by releases 0.1.0 and 0.2.0.
  if (is_new or flags.new_phase) and launch.job.task.train.num_train_steps:
    preflight.check_data_is_named(launch.job, launch.job.train_input, 'TRAIN_DATA')
  if length.depends_on_data(launch.job):
    limits = launch.abstract_program.limits
    launch.job = length.with_length_from_data(launch.job, limits, folder, options)
  program = launch.program
  if is_new and not (flags.mini or launch.job.train_input.is_synthetic):
    check_lora_base(program)
  if flags.mini:
    with activity.doing('checking the model'):
      checks.check_model(program)
  warn_if_not_exportable(launch.job)
  prompt = _sample_prompt(launch)
  sampler = None if prompt is None else Sampler(program, launch.tokenizer)
  if problem := misplaced_stop_token(program.task.decode.stop_tokens or [], program):
    _log.warning('%s Sampling will be refused.', problem)
  _log.info('Training on %s, in %s.', launch.job.train_input.data, folder.path)
  trained = trainer.train(launch.job, program, folder, options, launch.began)
  if sampler is not None and prompt is not None and launch.tokenizer is not None:
    try:
      with activity.doing('sampling'):
        (rollout,) = sampler(trained.weights, [prompt])
      _log.info('A sample:\n%s', printable(launch.tokenizer.decode(rollout.input_ids)))
    except UserError as error:  # A failure to sample must not fail a finished training run.
      _log.warning('There is no sample. %s', error)
  result = {name: getattr(trained, name) for name in ('step', 'loss', 'eval_loss', 'best_step')}
  if trained.differences:
    return result | {'differences': trained.differences}
  if processes.is_leader():
    _log_summary(launch, trained.step, trained.best_step)
  return result


def _log_summary(launch: Launch, step: int, best_step: int | None) -> None:
  """The best values are those of the entire job, earlier launches included."""
  folder, best = JobFolder(launch.folder.path), dict[str, tuple[float, int]]()
  for row in folder.metrics.read():
    if not row.get('total_weights') or 'reward' in row:
      row.pop('loss', None)  # An RL loss, or one over no target tokens, does not measure quality.
    for name, (_, pick) in _BEST.items():
      if isinstance(value := row.get(name), float):
        found = value, row['step']
        best[name] = pick(best.get(name, found), found)
  rows = [
    (f'Best {label}', '{:.4f}, at step {}'.format(*best[name]))
    for name, (label, _) in _BEST.items()
    if name in best
  ]
  if best_step and best_step != step:
    rows.append(('Best checkpoint', str(Checkpoint.at(folder.checkpoints, best_step).path)))
  if step:
    rows.append(('Checkpoint', str(Checkpoint.at(folder.checkpoints, step).path)))
  if step and launch.flags.arguments is not None:  # A call from Python has none.
    command, job = console.command_name(), shlex.quote(str(launch.flags.job_log_dir or folder.path))
    rows += [
      ('To plot the run', f'{command} --mode=report {job}'),
      ('To sample', f'{command} --mode=decode --job_log_dir={job} --input=prompts.jsonl'),
    ]
  seconds = format_duration(time.time() - launch.began)
  _log.info('\nFinished at step %d, after %s.\n%s', step, seconds, format_table(rows, '  '))


def _sample_prompt(launch: Launch) -> str | None:
  """SAMPLE_PROMPT, or None with a warning if it is unusable. That does not stop training."""
  if (text := launch.job.task.decode.sample_prompt) is None:
    return None
  ids = launch.tokenizer.encode_prompt(text) if launch.tokenizer else np.zeros(0)
  if len(ids) and ids.max() < launch.program.blueprint.vocab_size:
    return text
  _log.warning('There will be no sample: TOKENIZER gives SAMPLE_PROMPT no ids that the model has.')
  return None
