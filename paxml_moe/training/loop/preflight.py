"""Checks and warnings about a run's settings, before its first step."""

import functools
import inspect
import logging
import math
import re
import zlib
from typing import Any

import jax
import jax.numpy as jnp

from paxml_moe.config import knobs, tree
from paxml_moe.config.job import Job
from paxml_moe.data.inputs import PackedInput, Reader
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.jobs import lora_tokens
from paxml_moe.jobs.checkpoint import Record
from paxml_moe.model.initialization import is_pretrained
from paxml_moe.program import Program
from paxml_moe.program.host_memory import check_host_memory
from paxml_moe.tasks.group_policy import GroupPolicyTask
from paxml_moe.utils.formatting import first_few

_log = logging.getLogger(__name__)
_PEAK = 'task.train.learner.learning_rate'
_CODE = ' (code)'
# Settings that do not affect the losses of finished steps. The data's path is among them, since the
# data is compared by content.
_HARMLESS_SETTINGS = re.compile(
  r'task\.(causal|decode|mesh|plain_kernels)|datasets\[0\]\.(data|num_epochs)'
  r'|datasets\[\d+\]\.(tokenizer|add_bos|chat_template|learnt_template)'
  r'|task\.train\.(save_|eval_interval|summary_|num_train_steps|max_skipped|xla_flags)'
  r'|task\.train\.(hang_seconds|metric_writers)|task\.model\.head_tpl\.max_logits'
  r'|task\.train\.(keep_best|early_stopping)'
)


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


def check_split_is_kept(held_out: PackedInput, saved: Record) -> None:
  if held_out.eval_split and held_out.held_out_identity()['corpus'] != saved.held_out.get('corpus'):
    _log.warning(
      'EVAL_SPLIT holds out other examples than it did at step %d. If the run has trained on any '
      'of them, eval_loss is too low.',
      saved.step,
    )


def check_schedule_continues(program: Program, saved: Record, logged: float | None) -> None:
  """Warns if a branch's schedule does not pass through the rate that its trunk `logged`."""
  train = program.task.train
  rate = float(train.learner.rate(jnp.int32(saved.step), train.num_train_steps))
  is_same_peak = saved.settings.get(_PEAK) == repr(train.learner.learning_rate)
  if logged is not None and is_same_peak and not math.isclose(rate, logged, rel_tol=1e-4):
    _log.warning(
      "The learning rate jumps: at step %d it was %.3g, and the branch's schedule has %.3g there. "
      'For a cooldown that begins at a constant rate, set LR_SCHEDULE=wsd and DECAY_STEPS=%d.',
      *(saved.step, logged, rate, train.num_train_steps - saved.step),
    )


def check_class_is_kept(job: Job, saved: Record) -> None:
  """Warns of the knobs that a branch's class now sets otherwise than its trunk had them."""
  cls, settings = type(job.experiment), job.settings()
  plain = [
    name
    for name in job.knobs_in_use & saved.settings.keys() & settings.keys()
    if not (knobs.origin_of_value(cls, name) or isinstance(getattr(cls, name), property))
  ]
  if changes := tree.differences(
    *({k: side[k] for k in sorted(plain)} for side in (saved.settings, settings))
  ):
    _log.warning('The branch takes its class as it is now:\n%s', tree.abridged(changes))


def check_length_is_kept(program: Program, saved: Record) -> None:
  old, new = int(saved.settings['task.train.num_train_steps']), program.task.train.num_train_steps
  if old != new:
    verb = 'stretched' if new > old else 'shrunk'
    _log.warning('The learning-rate schedule has %s from %s to %s steps.', verb, old, new)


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


def code_of_rewards(job: Job) -> dict[str, str]:
  """A digest of the rewards that are given as functions, whose names a notebook may use again."""
  given = job.task.rollouts.reward if job.task.rollouts else ()
  functions = [
    one for one in (given if isinstance(given, list | tuple) else [given]) if callable(one)
  ]
  text = ''.join(map(_code, functions))
  return {f'task.rollouts.reward{_CODE}': f'{zlib.crc32(text.encode()):08x}'} if text else {}


def _code(function: Any) -> str:
  if isinstance(function, functools.partial):
    return _code(function.func)
  try:
    return inspect.getsource(function)
  except (OSError, TypeError):  # It was typed at a prompt, or is no plain function.
    code = getattr(function, '__code__', None)
    return tree.stable_repr(code and (code.co_code, code.co_consts, code.co_names))


def changes_to_results(old: dict[str, str], new: dict[str, str]) -> list[str]:
  """The changed settings, knobs first. Empty if no change would have affected the losses."""
  changes = tree.differences(old, {k: v for k, v in new.items() if k in old or _CODE not in k})
  paths = [line for line in changes if not line[0].isupper() and not _HARMLESS_SETTINGS.match(line)]
  knobs = [line for line in changes if line[0].isupper() and line.partition(':')[0] in old]
  return paths and knobs + paths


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
