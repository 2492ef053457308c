"""Checks and warnings about a run's settings, before its first step."""

import logging
import re

import jax

from paxml_moe.config import tree
from paxml_moe.config.job import Job
from paxml_moe.data.inputs import PackedInput, Reader
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.jobs import lora_tokens
from paxml_moe.model.initialization import is_pretrained
from paxml_moe.program import Program
from paxml_moe.program.host_memory import check_host_memory
from paxml_moe.tasks.group_policy import GroupPolicyTask
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger(__name__)


def check_data_is_named(job: Job, data: PackedInput, knob: str) -> None:
  """Refuses to run pretrained weights on synthetic data that nobody asked for."""
  task = job.task
  sources = [task.train.initial_weights, *(model.weights for model in task.frozen_models.values())]
  is_default = job.has_default('TRAIN_DATA', '.data') and job.has_default(knob, '.data')
  if data.is_synthetic and is_default and any(map(is_pretrained, sources)):
    raise UserError(
      f'{job.name} has pretrained weights, and no {knob}. Name your data, as in '
      f'--fdl.{knob}=chats.jsonl. To measure speed on made-up tokens, give --fdl.{knob}=synthetic.'
    )


def check_evaluation(job: Job) -> None:
  """Refuses the settings that need an evaluation, or that hold out data, in vain."""
  train, held_out = job.task.train, job.eval_input
  if job.train_input.eval_split and not (held_out and held_out.eval_split):
    raise UserError('EVAL_SPLIT and EVAL_DATA both name the held-out data. Set one to None.')
  keeps_best = train.keep_best and 'KEEP_BEST' in job.overrides.given
  if held_out is None and (train.early_stopping or keeps_best):
    knob = 'EARLY_STOPPING' if train.early_stopping else 'KEEP_BEST'
    raise UserError(f'{knob} needs evaluations. Set EVAL_DATA or EVAL_SPLIT.')
  evaluations = -(-train.num_train_steps // train.eval_interval_steps)
  if train.early_stopping and train.early_stopping + 1 >= evaluations:
    _log.warning(
      'EARLY_STOPPING=%d cannot end this run early, since it has only %d evaluations. Lower '
      'EVAL_INTERVAL_STEPS.',
      *(train.early_stopping, evaluations),
    )


def check_new_tokens_train(job: Job, program: Program, data: PackedInput) -> None:
  """Warns of tokens that a later phase's template has added, since a job keeps its LORA_TOKENS."""
  tokenizer = data.load_tokenizer() if job.has_default('LORA_TOKENS', 'lora_tpl.ids') else None
  trained = {token for one in program.blueprint.adapters.values() for token in one.rows or ()}
  new = lora_tokens.new_in_template(job, tokenizer) if tokenizer else {}
  if frozen := [text for token, text in new.items() if token not in trained]:
    _log.warning(
      'The rows of the new tokens %s are frozen, as this job began without them. To learn them, '
      'start a new job with LORA_FROM.',
      ' '.join(frozen),
    )


def check_program(program: Program) -> None:
  check_host_memory(program, training=True)
  train, blueprint = program.task.train, program.blueprint
  if (warmup := getattr(train.learner.schedule, 'warmup_steps', 0)) > train.num_train_steps > 0:
    _log.warning(
      'WARMUP_STEPS is %d, and the run has %d steps, so it never reaches LEARNING_RATE.',
      *(warmup, train.num_train_steps),
    )
  decay = getattr(train.learner.schedule, 'decay_steps', None) or 0
  if decay and warmup + decay > train.num_train_steps > 0:
    _log.warning(
      'WARMUP_STEPS and DECAY_STEPS add up to %d, and the run has %d steps, so it never reaches '
      'LEARNING_RATE.',
      *(warmup + decay, train.num_train_steps),
    )
  if (guard := train.learner.spike_guard) and guard.window // 2 >= train.num_train_steps > 0:
    _log.warning(
      'SKIP_SPIKES first watches %d steps, and the run has %d, so it will skip none.',
      *(guard.window // 2, train.num_train_steps),
    )
  if isinstance(program.task, GroupPolicyTask) and program.task.rollouts is None:
    _log.info(
      'This run has no REWARD, so TRAIN_DATA must hold scored rollouts. To sample from prompts, '
      'set REWARD to a function, as in --fdl.REWARD=file.py:name.'
    )
  if adapted := train.learner.frozen_but_adapted(blueprint):
    _log.warning(
      'FROZEN_WEIGHTS does not stop the adapters of %s from training. Leave them out of '
      "LORA_TARGETS or LORA_TOKENS, or freeze the adapters by name, as in '*.ffn.lora.*'.",
      first_few(adapted),
    )
  if not train.learner.trained(blueprint):
    _log.warning('The model declares every weight frozen, so none will be trained.')


def check_reader(reader: Reader) -> None:
  if jax.process_count() > 1 and reader.has_stream:
    _log.warning(
      'TRAIN_DATA is a stream, so each of the %d hosts tokenizes the global batch, on one thread. '
      'If input_wait_seconds is above 0, write it once with --mode=tokenize, and train on that.',
      jax.process_count(),
    )


def steps_to_profile(asked: range | None, done: int, last: int) -> range:
  """The steps of --profile_steps that are still to run, after the `done` ones."""
  if asked and asked[-1] > last:
    raise UserError(f'--profile_steps goes to step {asked[-1]}, but the last is {last}.')
  if asked and asked[-1] <= done:
    _log.warning('Nothing is profiled: the run is already past --profile_steps.')
  return range(max(asked.start, done + 1), asked.stop) if asked else range(0)


def check_processes_agree(settings: dict[str, str], data_identity: dict[str, str]) -> None:
  """Raises if the processes' configs differ. Data is compared by content, and not by path."""
  is_compared = re.compile(
    r'task\.|datasets\[\d+\]\.(seed|seq_len|batch_size|num_epochs|long_examples)$'
  ).match
  ours = {path: text for path, text in settings.items() if is_compared(path)} | data_identity
  first, *others = processes.gather(ours)
  for index, theirs in enumerate(others, 1):
    if changes := tree.differences(first, theirs):
      raise UserError(
        f'Processes 0 and {index} were started differently:\n{tree.abridged(changes)}\n'
        'Give every process the same flags, apart from --host_idx, and the same data.'
      )
