"""A task: a model, what it is to learn, and how it is trained, sharded and sampled."""

import dataclasses
from typing import Any, ClassVar

import jax
from flax import linen as nn

from paxml_moe.base_experiment import CONVENTIONS
from paxml_moe.data.batch import Batch
from paxml_moe.errors import MAX_INT32, check_range
from paxml_moe.kernels.vocabulary import Readout as Readout  # Re-exported as public API.
from paxml_moe.metric_writers import MakeWriter
from paxml_moe.metrics import Statistic
from paxml_moe.model.initialization import WeightSource
from paxml_moe.model.prediction import Prediction
from paxml_moe.sharding.mesh import MeshLayout
from paxml_moe.training.learner import Learner

XlaFlags = dict[str, bool | int | float | str | None]


@dataclasses.dataclass(frozen=True)
class Train:
  """The settings of the training loop. The last step is always saved and evaluated.

  Attributes:
    accumulation_steps: Into how many microbatches a batch is split.
    seed: Seeds the initial weights, and the layers' noise, such as dropout.
    initial_weights: Where a new run takes its weights from. None initializes them at random.
    save_max_to_keep: How many of the newest checkpoints stay. None is all.
    save_keep_interval_steps: Checkpoints at multiples of this step are saved, and never deleted.
    summary_interval_steps: The steps between two writes of the per-layer statistics.
    max_skipped_steps: The run stops after this many steps in a row that were not finite.
    xla_flags: Compiler options for the step, over the chip's defaults. None removes one of those.
    save_interval_seconds: A save also comes when this long has passed since the last.
    hang_seconds: The minimum timeout of the watchdog that detects hung steps. None turns it off.
    metric_writers: Factories, each of which makes a writer for the run's metrics.
    offload_optimizer: Keeps the optimizer's state in host memory, except during the update.
    initial_adapters: Where a new run takes its LoRA adapters from. None initializes them.
    conventions: The version of training behaviour that the job started with, so that it resumes
      with the same losses under a later release. The launcher sets it.
    keep_best: How many of the checkpoints with the best evaluations stay.
    early_stopping: The run ends once this many evaluations have followed the best one.
  """

  learner: Learner
  num_train_steps: int
  accumulation_steps: int = 1
  seed: int = 0
  initial_weights: WeightSource | None = None
  save_interval_steps: int = 1000
  save_max_to_keep: int | None = 3
  save_keep_interval_steps: int | None = None
  eval_interval_steps: int = 1000
  summary_interval_steps: int = 10
  max_skipped_steps: int = 5
  xla_flags: XlaFlags = dataclasses.field(default_factory=dict)
  _: dataclasses.KW_ONLY
  save_interval_seconds: float | None = None
  hang_seconds: float | None = 600.0
  metric_writers: list[MakeWriter] = dataclasses.field(default_factory=list)
  offload_optimizer: bool = False
  initial_adapters: WeightSource | None = None
  conventions: int = CONVENTIONS
  keep_best: int = 1
  early_stopping: int | None = None

  def __post_init__(self) -> None:
    check_range('SAVE_INTERVAL_SECONDS', self.save_interval_seconds, above=0)
    check_range('HANG_SECONDS', self.hang_seconds, above=0)
    check_range('num_train_steps', self.num_train_steps, at_least=0, at_most=MAX_INT32)
    check_range('conventions', self.conventions, at_least=2, at_most=CONVENTIONS)
    check_range('seed', self.seed, at_least=0, at_most=2**32 - 1)
    check_range('keep_best', self.keep_best, at_least=0)
    for name in (
      'accumulation_steps',
      'save_interval_steps',
      'save_max_to_keep',
      'save_keep_interval_steps',
      'eval_interval_steps',
      'summary_interval_steps',
      'max_skipped_steps',
      'early_stopping',
    ):
      check_range(name, getattr(self, name), at_least=1, at_most=MAX_INT32)

  def is_milestone(self, step: int) -> bool:
    return self.save_keep_interval_steps is not None and step % self.save_keep_interval_steps == 0


@dataclasses.dataclass(frozen=True)
class Decode:
  """How continuations are sampled.

  Attributes:
    max_steps: The most new tokens for each prompt.
    temperature: 0 is greedy.
    top_k: Samples among the k likeliest tokens only.
    top_p: Samples among the fewest likeliest tokens whose probabilities reach this.
    stop_tokens: A sample ends at any of these. None means the end-of-text and end-of-turn ids.
    seed: A sample depends on this and on its prompt's index in the input, but not on batching.
    sample_prompt: Training ends by printing a continuation of this text.
    use_cache: False runs the model on the whole sequence for each new token.
    published_stops: A published model's `stop_tokens`. They give way to the end-of-turn ids of a
      chat template that the job has learnt in place of the model's own.
  """

  max_steps: int = 64
  temperature: float = 1.0
  top_k: int | None = None
  top_p: float | None = None
  stop_tokens: list[int] | None = None
  seed: int = 0
  sample_prompt: str | None = None
  _: dataclasses.KW_ONLY
  use_cache: bool = True
  published_stops: list[int] | None = None

  def __post_init__(self) -> None:
    check_range('MAX_DECODE_STEPS', self.max_steps, at_least=1, at_most=2**20)
    check_range('TEMPERATURE', self.temperature, at_least=0)
    if self.temperature:  # Dividing logits by a temperature far below 1e-20 overflows float32.
      check_range('A TEMPERATURE that is not 0', self.temperature, at_least=1e-20)
    check_range('TOP_K', self.top_k, at_least=1)
    check_range('TOP_P', self.top_p, above=0, at_most=1)


@dataclasses.dataclass(frozen=True)
class FrozenModel:
  """A model that a task only reads, such as a teacher. A run saves its weights with its own.

  Attributes:
    model: A Linen module of the same kind as the task's own model.
    weights: Where a new run takes its weights from. None initializes them at random.
  """

  model: nn.Module
  weights: WeightSource | None = None


@dataclasses.dataclass(frozen=True)
class Rollouts:
  """How a run that samples its own batches scores them.

  Attributes:
    reward: A TRL-style reward function, its name, or a list of those.
    steps: How many consecutive steps train on samples from the same weights.
    scales_advantages: Whether a group's advantages are divided by the std of its rewards.
    reward_weights: The weight of each reward in their sum. None is 1 for each.
    masks_truncated: Whether a completion that ran out of tokens has no loss.
  """

  reward: Any
  steps: int = 1
  scales_advantages: bool = True
  _: dataclasses.KW_ONLY
  reward_weights: list[float] | None = None
  masks_truncated: bool = False


@dataclasses.dataclass(frozen=True)
class BaseTask:
  """A model and its training objective. Subclasses define the loss of each target token.

  Override `token_losses` if the labels' log-probabilities are enough, and else `target_losses`.
  Both are called on microbatches, so a sequence's losses must not depend on other sequences.

  Attributes:
    model: `model(ctx)` gives a `Readout`.
    plain_kernels: The ops that use the XLA fallback instead of their tuned kernels, or 'all'.
    frozen_models: Models that are only read, by name. `prediction.frozen` has their results.
    z_loss_weight: The weight of the z-loss: the mean squared log-sum-exp of the logits.
    mtp_loss_weight: The weight of the multi-token-prediction loss, if the model has one.
    frozen_dtype: The dtype of a LoRA base's matrices, and of the frozen models' matrices.
    rollouts: How samples are scored, if the training input is prompts.
    causal: False declares that a token's output may depend on later tokens or on other documents.
      The model is then not checked for that, and is sampled without a cache.
    extra_fields: What every record must have for `batch.extras`: a number, or one for each token.
    reads_layer_outputs: Keeps each block's output, for `prediction.layer_outputs`.
    reads_base: Runs the model without its adapters too, for `prediction.frozen['base']`.
    reads_pairs: Each record has a chosen and a rejected answer, packed next to each other.
    reads_temperatures: Computes log-probabilities at the rollouts' sampling temperature.
  """

  model: nn.Module
  train: Train
  mesh: MeshLayout = dataclasses.field(default_factory=MeshLayout)
  decode: Decode = dataclasses.field(default_factory=Decode)
  _: dataclasses.KW_ONLY
  plain_kernels: list[str] = dataclasses.field(default_factory=list)
  frozen_models: dict[str, FrozenModel] = dataclasses.field(default_factory=dict)
  z_loss_weight: float = 0.0
  mtp_loss_weight: float = 0.1
  frozen_dtype: str = 'float32'
  rollouts: Rollouts | None = None
  causal: bool = True

  extra_fields: ClassVar[tuple[str, ...]] = ()
  reads_layer_outputs: ClassVar[bool] = False
  reads_base: ClassVar[bool] = False
  reads_pairs: ClassVar[bool] = False
  reads_temperatures: ClassVar[bool] = False

  @property
  def is_cross_entropy(self) -> bool:
    """Whether the task's only loss is -log p(labels), so that its gradient is known in advance."""
    return False

  @property
  def detaches_mtp(self) -> bool:
    """Whether the multi-token-prediction loss trains only its own layers, as in RL and DPO.

    Such batches hold bad answers too, which that cross-entropy would teach the policy to imitate.
    """
    return self.reads_pairs or self.reads_temperatures or self.rollouts is not None

  def token_losses(
    self, logprobs: jax.Array, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    """Maps the model's log p(labels) [B, T] to each target's loss [B, T], and any statistics.

    The objective is their global-batch mean, weighted by `batch.weights`, plus auxiliary losses.
    """
    raise NotImplementedError

  def target_losses(
    self, prediction: Prediction, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    """Like `token_losses`, for a loss that needs more than the labels' log-probabilities."""
    return self.token_losses(prediction.logprobs, batch)

  def extra_losses(self, prediction: Prediction, batch: Batch) -> dict[str, jax.Array]:
    """Weighted auxiliary losses [B, T], by name. Each adds its mean over non-padding tokens."""
    return {}

  def imitation_weights(self, batch: Batch) -> jax.Array | None:
    """The weights [B, T] of the targets in evaluation's perplexity and token accuracy.

    None leaves both out, for a task whose targets are not text that the model should predict.
    """
    return None

  def loss_normalizer(self, batch: Batch) -> jax.Array | float:
    """The denominator of the loss, given the global batch. By default, the total target weight."""
    return batch.weights.sum()
