"""Finds and warns of the ways in which a launch differs from the checkpoint that it resumes."""

import functools
import inspect
import logging
import math
import re
import zlib
from typing import Any

import jax.numpy as jnp

from paxml_moe.config import knobs, tree
from paxml_moe.config.job import Job
from paxml_moe.jobs.checkpoint import Record
from paxml_moe.program import Program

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


def check_split_is_kept(held_out: dict[str, str], saved: Record) -> None:
  if held_out['corpus'] != saved.held_out.get('corpus'):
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


def changes_to_results(old: dict[str, str], new: dict[str, str]) -> list[str]:
  """The changed settings, knobs first. Empty if no change would have affected the losses."""
  changes = tree.differences(old, {k: v for k, v in new.items() if k in old or _CODE not in k})
  paths = [line for line in changes if not line[0].isupper() and not _HARMLESS_SETTINGS.match(line)]
  knobs = [line for line in changes if line[0].isupper() and line.partition(':')[0] in old]
  return paths and knobs + paths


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
