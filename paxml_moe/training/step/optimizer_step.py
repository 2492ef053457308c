"""One optimizer step, as a pure function."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from paxml_moe.base_task import BaseTask
from paxml_moe.data.batch import Batch
from paxml_moe.errors import UserError
from paxml_moe.metrics import Max, Statistic
from paxml_moe.model.model import Model, Weights
from paxml_moe.sharding import ops
from paxml_moe.training.step import objective
from paxml_moe.training.step.state import StatePartitioning, TrainState


class StepScalars(NamedTuple):
  """The step's arguments beside the state and the batch.

  As constants they would be part of the compiled program. As arguments, one compilation serves
  every learning rate, schedule, run length and seed.
  """

  learning_rate: Any  # [] float32: this step's, with the schedule applied.
  seed: Any  # [] uint32


class StepReport(NamedTuple):
  stats: objective.LossStats
  grad_norm: Any  # The gradient's global norm, before clipping.
  learning_rate: Any
  applied: Any  # False if the update was skipped, as not finite or as a spike.
  is_spike: Any


def scalars_after(task: BaseTask, steps_done: jax.Array) -> StepScalars:
  rate = task.train.learner.rate(steps_done + 1, task.train.num_train_steps)
  return StepScalars(jnp.asarray(rate, jnp.float32), jnp.uint32(task.train.seed))


def train_step(
  task: BaseTask,
  model: Model,
  partitioning: StatePartitioning,
  state: TrainState,
  batch: Batch,
  scalars: StepScalars,
) -> tuple[TrainState, StepReport, Weights]:
  """Returns the next state, the step's metrics, and the raw gradients."""
  learner = task.train.learner
  optimizer = learner.optimizer.transformation(learner.trained(model.blueprint))
  gradients, stats = objective.gradients(
    task, model, state.weights, batch, state.step + 1, scalars.seed
  )
  gradients = jax.tree.map(ops.reshard, gradients, partitioning.update_specs)

  partly_frozen = learner.frozen_layers(model.blueprint)

  def unless_frozen(arrays: Weights, otherwise: Weights) -> Weights:
    return arrays | {
      path: jnp.where(is_frozen, otherwise[path], arrays[path])
      for path, is_frozen in partly_frozen.items()
      if path in arrays
    }

  # In jobs of releases 0.1.0 and 0.2.0, the spike guard treats a policy gradient like any loss.
  is_policy_gradient = batch.advantages is not None and task.train.conventions >= 3
  # If every advantage is 0, the gradient is nearly 0. Such steps stay out of the spike guard's
  # window, where they would make every normal step look like a spike.
  has_signal = (batch.advantages * batch.weights != 0).any() if is_policy_gradient else None

  def update(
    state: TrainState, gradients: Weights, stats: objective.LossStats, has_signal: Any, rate: Any
  ) -> Any:
    gradients = unless_frozen(gradients, optax.tree.zeros_like(gradients))
    norm = jnp.float32(optax.tree.norm(gradients))
    if learner.clip_norm is not None:
      gradients = optax.tree.scale(
        learner.clip_norm / jnp.maximum(norm, learner.clip_norm), gradients
      )
    old = {
      path: ops.reshard(state.weights[path], partitioning.update_specs[path]) for path in gradients
    }
    direction, optimizer_state = optimizer.update(gradients, state.optimizer, old)
    rates = {path: rate * factors for path, factors in learner.multipliers(model.blueprint).items()}
    new = {path: old[path] - rates.get(path, rate) * direction[path] for path in old}
    for path, spec in learner.unfrozen(model.blueprint).items():
      if spec.update is not None:
        old[path] = state.weights[path]
        new[path] = spec.update(old[path], stats.update_signals[path].total)
    if learner.qk_clip is not None:
      new = _clipped(new, stats.update_signals)
    new = unless_frozen(new, old)

    losses = [stats.loss, *stats.aux_losses.values()]
    finite = jnp.isfinite(norm + sum(loss.total for loss in losses))
    is_spike, recent = jnp.bool_(False), state.recent
    if learner.spike_guard is not None:
      latest = jnp.stack([stats.loss.compute(), norm])
      # In RL only the gradient norm can be a spike, since an on-policy loss may always be 0.
      is_spike, moved = learner.spike_guard.judge(recent, latest, not is_policy_gradient)
      counts = finite & (stats.loss.weight > 0)
      enters = counts & has_signal if is_policy_gradient else counts
      is_spike, recent = counts & is_spike, jnp.where(enters, moved, recent)
    applied = finite & ~is_spike
    new, optimizer_state = optax.tree.where(applied, (new, optimizer_state), (old, state.optimizer))
    # Keeps the update sharded under ZeRO-1. Otherwise XLA all-gathers its inputs, not its result.
    new |= {path: ops.reshard(new[path], spec) for path, spec in partitioning.update_specs.items()}
    next_state = TrainState(state.step + 1, state.weights | new, optimizer_state, recent)
    return next_state, StepReport(stats, norm, rate, applied, is_spike)

  with jax.named_scope('optimizer'):
    state = state._replace(optimizer=ops.fetch(state.optimizer))
    updated = ops.auto_sharded(update, (partitioning.specs, PartitionSpec()))(
      state, gradients, stats, has_signal, scalars.learning_rate
    )
  return *updated, gradients


def _clipped(weights: Weights, signals: Mapping[str, Statistic]) -> Weights:
  """QK-clip: divides query and key weights by the per-head factors that attention reported."""
  shrunk = {}
  for child, divisor in signals.items():
    if not isinstance(divisor, Max):
      continue
    *layers, heads, dims = divisor.value.shape
    for path, weight in weights.items():
      if path.startswith(f'{child}.') and weight.shape[-2:] == (heads, dims):
        inputs = range(len(layers), weight.ndim - 2)
        shrunk[path] = weight / jnp.expand_dims(divisor.compute(), inputs)
  if not shrunk:
    raise UserError(
      'QK_CLIP has nothing to clip: no attention layer trains queries and keys that reach its '
      'logits without a norm. A norm on them bounds the logits already.'
    )
  return weights | shrunk
