"""The experiment of these tests. It reads its data from the folder that it is started in."""

import dataclasses
import json
import os
import time

import fiddle as fdl
import jax
import jax.numpy as jnp

from paxml_moe.data.sources import StreamSource
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.jobs import saver
from paxml_moe.tasks.language_model import LanguageModelTask

INFINITE_LOSS, INFINITE_GRADIENT, SPIKE = 250, 251, 252


class Tiny(MoeTransformer):
  """Two layers, whose routers have DeepSeek V3's moving bias."""

  NUM_LAYERS = 2
  MODEL_DIMS = 16
  HIDDEN_DIMS = 8
  NUM_HEADS = 2
  VOCAB_SIZE = 264
  NUM_EXPERTS = 4
  MOE_DISPATCH = 'dense'
  FPROP_DTYPE = 'float32'
  CHECKPOINT_POLICY = 'save_everything'

  TRAIN_DATA = 'train.jsonl'
  EVAL_DATA = 'eval.jsonl'
  GLOBAL_BATCH_SIZE = 8
  MAX_SEQ_LEN = 16
  NUM_TRAIN_STEPS = 9
  LEARNING_RATE = 0.002  # Higher rates amplify rounding, which differs between meshes.
  LR_SCHEDULE = 'constant'  # So that a longer run begins with the losses of a shorter one.
  WARMUP_STEPS = 2
  SAVE_INTERVAL_STEPS = 3
  SAVE_MAX_TO_KEEP = None
  EVAL_INTERVAL_STEPS = 3

  def router(self, layer):
    return fdl.copy_with(super().router(layer), scoring='sigmoid', bias_update_rate=0.01)


class Exportable(Tiny):
  router = MoeTransformer.router


@dataclasses.dataclass(frozen=True)
class PoisonedTask(LanguageModelTask):
  def token_losses(self, logprobs, batch):
    losses, statistics = super().token_losses(logprobs, batch)
    losses += jnp.where(batch.labels == INFINITE_LOSS, jnp.inf, 0)
    # The root of 0 is finite, and its slope is not.
    zero = logprobs - jax.lax.stop_gradient(logprobs)
    return losses + jnp.sqrt(zero + (batch.labels != INFINITE_GRADIENT)), statistics


class Poisoned(Tiny):
  """Two tokens, as targets, make a step not finite."""

  EVAL_DATA = None

  def task(self):
    task = super().task()
    fdl.update_callable(task, PoisonedTask)
    return task


@dataclasses.dataclass(frozen=True)
class SpikingTask(LanguageModelTask):
  def token_losses(self, logprobs, batch):
    losses, statistics = super().token_losses(logprobs, batch)
    return losses * jnp.where(batch.labels == SPIKE, 300, 1), statistics


class Spiking(Tiny):
  """One token, as a target, makes a loss and a gradient that are huge, and finite."""

  EVAL_DATA = None
  TRAIN_DATA = 'spiked.jsonl'

  def task(self):
    task = super().task()
    fdl.update_callable(task, SpikingTask)
    return task


def _wait_while_told_to(name):
  while os.path.exists(name):
    time.sleep(0.05)


@dataclasses.dataclass(frozen=True)
class HangingTask(LanguageModelTask):
  def loss_normalizer(self, batch):
    jax.debug.callback(lambda: _wait_while_told_to('hang_in_step'))
    return super().loss_normalizer(batch)


class Hanging(Tiny):
  """Its steps, or its saves, stand still for as long as a file is there."""

  HANG_SECONDS = 1.0

  def task(self):
    saver._flush_to_disk = lambda _: _wait_while_told_to('hang_in_save')
    task = super().task()
    fdl.update_callable(task, HangingTask)
    return task


class Notebook:
  """A metric writer with CLU's methods."""

  def __init__(self, run):
    self._note('run', run.id)

  def write_hparams(self, hparams):
    self._note('hparams', hparams)

  def write_scalars(self, step, scalars):
    self._note(step, scalars)

  def flush(self):
    pass

  def close(self):
    self._note('closed', None)

  def _note(self, key, value):
    with open('notebook.jsonl', 'a') as file:
      file.write(json.dumps([key, value]) + '\n')


class Noting(Tiny):
  def metric_writers(self):
    return [*super().metric_writers(), Notebook]


class Counting(StreamSource):
  def read(self, seed):
    return [{'input_ids': list(range(3, length))} for length in range(6, 40)]


class Streaming(Tiny):
  def datasets(self):
    return [fdl.copy_with(super().datasets()[0], data=fdl.Config(Counting))]
