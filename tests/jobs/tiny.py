"""The experiment of these tests. It reads its data from the folder that it is started in."""

import dataclasses

import fiddle as fdl
import jax
import jax.numpy as jnp

from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.tasks.language_model import LanguageModelTask

INFINITE_LOSS, INFINITE_GRADIENT = 250, 251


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
