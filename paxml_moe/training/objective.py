"""The objective and its gradient, which are the same however the batch is split.

Every part of a batch divides its sums by totals of the whole batch. The parts' objectives and
gradients then simply add up, over microbatches and over replicas.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxml_moe import metrics, sharding
from paxml_moe.base_task import BaseTask
from paxml_moe.context import TOKEN_AXES, Context
from paxml_moe.data.batch import Batch
from paxml_moe.metrics import Mean, Statistic, Sum
from paxml_moe.model.forward import Model, Weights
from paxml_moe.sharding import ops


class Tally(NamedTuple):
  """The statistics of a batch, or of a part of one."""

  loss: Mean  # Over targets.
  aux_losses: dict[str, Mean]  # Over real tokens.
  task: dict[str, Statistic]
  layers: dict[str, Statistic]  # By path, with a leading axis over layers where they are stacked.
  update_signals: dict[str, Sum]


def context_of(batch: Batch, training: bool = False) -> Context:
  return Context(batch.input_ids, batch.segment_ids, batch.positions, training=training)


def tally(
  task: BaseTask,
  model: Model,
  weights: Weights,
  batch: Batch,
  training: bool,
  gradient_sinks: Weights | None = None,
) -> Tally:
  ctx, routes = context_of(batch, training), batch.forced_routed_experts
  outputs = model(weights, ctx, forced_routes=routes, gradient_sinks=gradient_sinks)
  logprobs = outputs.readout.logprobs(batch.labels)
  losses, statistics = task.token_losses(logprobs, batch)
  if batch.sampler_logprobs is not None:
    gap = Mean.of(jnp.abs(logprobs - batch.sampler_logprobs), batch.weights)
    statistics = {**statistics, 'logprob_gap': gap}
  tokens = ctx.token_mask.sum(dtype=jnp.float32)
  return Tally(
    Mean.of(losses, batch.weights),
    {name: Mean(loss.total, tokens) for name, loss in outputs.aux_losses.items()},
    statistics,
    outputs.summaries,
    outputs.update_signals,
  )


def gradients(
  task: BaseTask, model: Model, weights: Weights, batch: Batch
) -> tuple[Weights, Tally]:
  """The gradient of the whole batch's objective, for each trained weight."""
  paths = task.train.learner.trained(model.blueprint)
  steps = task.train.accumulation_steps
  # A cast weight's gradient is born narrow. Unless it is added to, it stays so until the update.
  narrow = {path: spec.cast for path, spec in paths.items() if spec.cast is not None and steps == 1}
  targets, tokens = (
    jnp.where(total > 0, total, 1)
    for total in (batch.weights.sum(), (batch.segment_ids > 0).sum(dtype=jnp.float32))
  )

  def forward(shared: tuple[Weights, Any, Any], part: Batch) -> tuple[Any, Tally]:
    """The function from 1 to this part's gradient, and the part's statistics."""
    weights, targets, tokens = shared

    def objective(trained: Weights) -> tuple[jax.Array, Tally]:
      wide = {path: weight for path, weight in trained.items() if path not in narrow}
      sinks = {path: trained[path] for path in narrow}
      counted = tally(task, model, weights | wide, part, training=True, gradient_sinks=sinks)
      aux_total = sum(loss.total for loss in counted.aux_losses.values())
      return counted.loss.total / targets + aux_total / tokens, counted

    sinks = {path: jnp.zeros_like(weights[path], dtype) for path, dtype in narrow.items()}
    return jax.vjp(objective, {path: weights[path] for path in paths} | sinks, has_aux=True)[1:]

  if steps == 1:
    backward, counted = forward((weights, targets, tokens), batch)
    found = backward(1.0)[0]
    return {path: found[path].astype(spec.dtype) for path, spec in paths.items()}, counted

  def accumulate(shared: tuple[Weights, Any, Any], rows: Batch) -> tuple[Weights, Tally]:
    # Each layer's gradient is added in place, so a microbatch's whole gradient never exists.
    totals = {path: jax.new_ref(jnp.zeros_like(shared[0][path])) for path in paths}

    def add_part(_: None, part: Batch) -> tuple[None, Tally]:
      backward, counted = forward(shared, part)
      backward.with_refs(totals)(1.0)
      return None, counted

    _, tallies = jax.lax.scan(add_part, None, _microbatches(rows, steps))
    return {path: jax.freeze(total) for path, total in totals.items()}, metrics.reduce_tree(tallies)

  # Each replica accumulates on its own, so gradients cross the data axis once a step.
  like = ({path: weights[path] for path in paths}, None)
  totals, tallies = ops.per_replica(accumulate, (weights, targets, tokens), batch, like)
  return {path: total.sum(0) for path, total in totals.items()}, metrics.reduce_tree(tallies)


def _microbatches(batch: Batch, count: int) -> Batch:
  """[B, ...] to [count, B / count, ...]. Each device splits its own rows, so none moves."""

  def split(rows: Batch) -> Batch:
    return jax.tree.map(lambda field: field.reshape(count, -1, *field.shape[1:]), rows)

  return sharding.per_shard(split, (TOKEN_AXES,), (None, *TOKEN_AXES))(batch)
