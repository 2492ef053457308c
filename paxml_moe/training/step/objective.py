"""The objective and its gradient, which are the same however the batch is split.

Each microbatch divides its summed losses by the token counts of the global batch. Objectives and
gradients then simply add up, over microbatches and over data-parallel replicas.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxml_moe import metrics, sharding
from paxml_moe.base_layer.variables import RANDOM, STEP_RANDOM
from paxml_moe.base_task import BaseTask
from paxml_moe.context import TOKEN_AXES, Context
from paxml_moe.data.batch import Batch
from paxml_moe.errors import check_range
from paxml_moe.kernels import backend, cross_entropy, derivatives
from paxml_moe.kernels.vocabulary import Readout
from paxml_moe.layers.multi_token import ahead
from paxml_moe.metrics import Mean, Perplexity, Statistic, Sum
from paxml_moe.model.model import Model, Outputs, Weights, frozen_prefix, step_key, under
from paxml_moe.model.prediction import Prediction
from paxml_moe.sharding import manual
from paxml_moe.training.step import gradient_stacks


class LossStats(NamedTuple):
  """The losses and statistics of a batch or a microbatch."""

  loss: Mean  # The task's loss, averaged over the target tokens.
  # Auxiliary losses are means over non-padding tokens, but the z-loss and MTP are over targets.
  aux_losses: dict[str, Mean]
  task: dict[str, Statistic]
  layers: dict[str, Statistic]  # Layers' summaries by path. Stacked layers add a leading axis.
  update_signals: dict[str, Any]
  mtp_losses: dict[str, Mean]  # The MTP terms of `aux_losses`, without their weight.


class _Shared(NamedTuple):
  """The inputs that are the same for every microbatch and replica, such as global token counts."""

  weights: Weights
  step: jax.Array
  seed: jax.Array
  normalizer: jax.Array
  tokens: jax.Array
  targets: dict[str, jax.Array]
  batch_sums: dict[str, Sum]


class _MtpHead(NamedTuple):
  """The targets of one depth of multi-token prediction (MTP)."""

  name: str
  loss_weight: float
  labels: jax.Array  # [B, T]
  weights: jax.Array  # [B, T]; the weight of each target in the mean


_Rows = tuple[Batch, Context]
_Z_LOSS, MTP_LOSS = 'z_loss', 'mtp_loss'


def context_of(batch: Batch, step: jax.Array | int | None = None) -> Context:
  """The batch's context. With a step, it is for training, and `batch` is the global batch."""
  ctx = Context(batch.input_ids, batch.segment_ids, batch.positions)
  if step is None:
    return ctx
  rows, places = (jnp.arange(size, dtype=jnp.uint32) for size in batch.input_ids.shape)
  index = sharding.constrain(rows[:, None] * len(places) + places, TOKEN_AXES)
  steps = jnp.zeros_like(ctx.positions) + step
  return dataclasses.replace(ctx, training=True, step=steps, token_index=index)


def loss_stats(
  task: BaseTask, model: Model, weights: Weights, batch: Batch, ctx: Context, **inputs: Any
) -> LossStats:
  """Runs the forward pass, and sums its losses. `inputs` are further arguments of the model."""
  layers, routes = task.reads_layer_outputs, batch.forced_routed_experts
  is_tempered = task.reads_temperatures and batch.temperatures is not None
  if is_tempered:
    batch = batch._replace(sampler_logprobs=batch.tempered_logprobs)

  def predict(outputs: Outputs, frozen: dict[str, Prediction]) -> Prediction:
    readout = dataclasses.replace(outputs.readout, further=())
    if is_tempered:
      readout = readout.at_temperatures(batch.temperatures)
    return Prediction(readout, batch.labels, frozen, outputs.layer_outputs)

  def read(other: Model, own: Weights) -> Prediction:
    return predict(other(jax.lax.stop_gradient(own), context_of(batch), record_layers=layers), {})

  frozen = {
    name: read(other, under(frozen_prefix(name), weights)) for name, other in model.frozen.items()
  }
  if task.reads_base:
    no_adapters = {
      lora.b: jnp.zeros_like(weights[lora.b]) for lora in model.blueprint.adapters.values()
    }
    frozen['base'] = read(model, weights | no_adapters)
  outputs = model(weights, ctx, forced_routes=routes, record_layers=layers, **inputs)
  # Outside training, the model makes no MTP predictions.
  pairs = zip(outputs.readout.further, _mtp_heads(task, model, batch), strict=False)
  further = [Prediction(readout, head.labels, {}, {}) for readout, head in pairs]
  prediction = predict(outputs, frozen)
  stats = _sum_losses(task, model, (batch, ctx), outputs, [prediction, *further])
  if ctx.training:
    return stats
  # A task's own statistic of the same name wins.
  return stats._replace(task=_prediction_quality(task, prediction, batch) | stats.task)


def _prediction_quality(
  task: BaseTask, prediction: Prediction, batch: Batch
) -> dict[str, Statistic]:
  """For evaluation only, since the likeliest tokens take another pass over the vocabulary."""
  if (weights := task.imitation_weights(batch)) is None:
    return {}
  return {
    'perplexity': Perplexity.of(-prediction.logprobs, weights),
    'token_accuracy': Mean.of(prediction.readout.likeliest() == batch.labels, weights),
  }


def _sum_losses(
  task: BaseTask, model: Model, part: _Rows, outputs: Outputs, predictions: Sequence[Prediction]
) -> LossStats:
  """`predictions` are of the next token, and then of each MTP depth."""
  (batch, ctx), (prediction, *further) = part, predictions
  losses, statistics = task.target_losses(prediction, batch)
  if batch.sampler_logprobs is not None:
    gap = Mean.of(jnp.abs(prediction.logprobs - batch.sampler_logprobs), batch.weights)
    statistics = {**statistics, 'logprob_gap': gap}
  tokens = ctx.token_mask.sum(dtype=jnp.float32)
  aux_losses = {name: Mean(loss.total, tokens) for name, loss in outputs.aux_losses.items()}
  extra_losses = {
    name: Mean(jnp.where(ctx.token_mask, loss.astype(jnp.float32), 0).sum(), tokens)
    for name, loss in task.extra_losses(prediction, batch).items()
  }
  summaries = {path.rpartition('.')[2] for path in outputs.summaries}
  names = [*aux_losses, *extra_losses, *statistics, *summaries]
  check_range('Z_LOSS_WEIGHT', task.z_loss_weight, at_least=0)
  if task.z_loss_weight:
    z_losses = task.z_loss_weight * jnp.square(prediction.log_normalizer)
    extra_losses[_Z_LOSS] = Mean.of(z_losses, batch.weights)
    names.append(_Z_LOSS)
  mtp_losses = {}
  for head, predicted in zip(_mtp_heads(task, model, batch), further, strict=False):
    mtp_losses[head.name] = unweighted = Mean.of(-predicted.logprobs, head.weights)
    extra_losses[head.name] = Mean(unweighted.total * head.loss_weight, unweighted.weight)
  names += [MTP_LOSS] * bool(mtp_losses)
  metrics.check_names(names)
  return LossStats(
    Mean(Mean.of(losses, batch.weights).total, _normalizer(task, batch)),
    aux_losses | extra_losses,
    statistics,
    outputs.summaries,
    outputs.update_signals,
    mtp_losses,
  )


def gradients(
  task: BaseTask,
  model: Model,
  weights: Weights,
  batch: Batch,
  step: jax.Array | int = 1,
  seed: jax.Array | None = None,
) -> tuple[Weights, LossStats]:
  """The gradient of the global batch's objective at this step, for each trained weight.

  `seed` seeds the layers' noise. By default it is the task's.
  """
  seed = jnp.uint32(task.train.seed) if seed is None else seed
  paths = task.train.learner.trained(model.blueprint)
  ctx = dataclasses.replace(
    context_of(batch, step),
    logit_limit=task.train.learner.qk_clip,
    # Jobs of release 0.2.0 never detach the multi-token prediction (MTP) heads from the model.
    detaches_mtp=task.detaches_mtp and task.train.conventions > 2,
  )
  steps, rows = task.train.accumulation_steps, (batch, ctx)
  is_pipelined = model.blueprint.pipeline.stages > 1  # A pipeline loops over microbatches itself.
  # A weight that is cast for the forward pass, say to bfloat16, has its gradient in that dtype.
  # Without gradient accumulation, it keeps that dtype until the optimizer's update, to save memory.
  cast = {path: spec.cast for path, spec in paths.items() if spec.cast is not None}
  cast = cast if steps == 1 and not is_pipelined else {}
  normalizer = _normalizer(task, batch)
  tokens = (batch.segment_ids > 0).sum(dtype=jnp.float32)
  # The z-loss and MTP are means over their own targets, not over all non-padding tokens.
  targets = {_Z_LOSS: batch.weights.sum()} if task.z_loss_weight else {}
  targets |= {head.name: head.weights.sum() for head in _mtp_heads(task, model, batch)}
  totals = jax.tree.map(lambda total: jnp.where(total > 0, total, 1), (normalizer, tokens, targets))
  shared = _Shared._make([weights, jnp.asarray(step), seed, *totals, {}])

  def forward(shared: _Shared, part: _Rows) -> tuple[Any, Any, LossStats]:
    """Returns a microbatch's VJP function, the cotangent to call it with, and its statistics."""

    def arguments(trained: Weights) -> dict[str, Any]:
      uncast = {path: weight for path, weight in trained.items() if path not in cast}
      return {
        'weights': shared.weights | uncast,
        'ctx': part[1],
        'gradient_sinks': {path: trained[path] for path in cast},
        'batch_sums': shared.batch_sums,
        **_randomness(task, shared),
      }

    def objective(trained: Weights) -> tuple[jax.Array, LossStats]:
      stats = loss_stats(task, model, batch=part[0], **arguments(trained))
      aux = {name: loss.total for name, loss in stats.aux_losses.items()}
      total = stats.loss.total / shared.normalizer
      for name, count in shared.targets.items():
        total += aux.pop(name) / count
      return total + sum(aux.values()) / shared.tokens, stats

    def up_to_the_head(trained: Weights) -> tuple[tuple[jax.Array, Readout], Outputs]:
      outputs = model(forced_routes=part[0].forced_routed_experts, **arguments(trained))
      aux = sum(loss.total for loss in outputs.aux_losses.values()) / shared.tokens
      readout = outputs.readout
      if any(readout.table.fsdp_split):
        # Without this barrier, XLA delays the reduce-scatter of the output embedding's gradient to
        # the end of the backward pass, and keeps the unsharded gradient alive until then.
        readout = derivatives.gradients_together(readout)
      return (aux, readout), outputs

    sinks = {path: jnp.zeros_like(shared.weights[path], dtype) for path, dtype in cast.items()}
    trained = {path: shared.weights[path] for path in paths} | sinks
    if not has_one_pass_loss(task, backend.current().name):
      _, backward, stats = jax.vjp(objective, trained, has_aux=True)
      return backward, 1.0, stats
    _, backward, outputs = jax.vjp(up_to_the_head, trained, has_aux=True)
    predictions, d_readout = _cross_entropy(task, model, shared, part[0], outputs.readout)
    return backward, (1.0, d_readout), _sum_losses(task, model, part, outputs, predictions)

  if model.blueprint.pools_rows and steps > 1:
    shared = shared._replace(batch_sums=_batch_sums(task, model, shared, rows))
  if steps == 1 or is_pipelined:
    backward, cotangent, stats = forward(shared, rows)
    found = gradient_stacks.pull_back(backward, cotangent)[0]
    return {path: found[path].astype(spec.dtype) for path, spec in paths.items()}, stats

  def accumulate(shared: _Shared, rows: _Rows) -> tuple[Weights, LossStats]:
    # Each layer's gradient is added in place, so no second copy of all gradients is allocated.
    sums = {path: jax.new_ref(jnp.zeros_like(shared.weights[path])) for path in paths}

    def add_part(_: None, part: _Rows) -> tuple[None, LossStats]:
      backward, cotangent, stats = forward(shared, part)
      backward.with_refs(sums)(cotangent)
      return None, stats

    _, stacked = jax.lax.scan(add_part, None, _microbatches(rows, steps))
    return {path: jax.freeze(total) for path, total in sums.items()}, metrics.reduce_tree(stacked)

  # Each replica accumulates on its own, so gradients are all-reduced only once a step.
  like = ({path: weights[path] for path in paths}, None)
  sums, stacked = manual.per_replica(accumulate, shared, rows, like)
  stats = metrics.reduce_tree(stacked)
  stats = stats._replace(loss=Mean(stats.loss.total, normalizer))
  return {path: total.sum(0) for path, total in sums.items()}, stats


def has_one_pass_loss(task: BaseTask, platform: str) -> bool:
  """Whether the cross-entropy and its gradient come from one pass, with no recomputed logits."""
  return task.is_cross_entropy and platform in cross_entropy.MAX_LOGITS


def _cross_entropy(
  task: BaseTask, model: Model, shared: _Shared, batch: Batch, readout: Readout
) -> tuple[list[Prediction], Readout]:
  """The scored prediction of each head, and the gradient with respect to `readout`."""
  weights = batch.weights / shared.normalizer
  z_weights = zeros = jnp.zeros_like(weights)
  if task.z_loss_weight:
    z_weights = batch.weights / shared.targets[_Z_LOSS] * task.z_loss_weight
  each = [cross_entropy.Targets(batch.labels, weights, z_weights)]
  for head in _mtp_heads(task, model, batch):
    weights = head.weights / shared.targets[head.name] * head.loss_weight
    each.append(cross_entropy.Targets(head.labels, weights, zeros))
  readouts = [dataclasses.replace(readout, further=()), *readout.further]
  predictions, d_readouts = [], []
  for targets, own in zip(each, readouts, strict=True):
    scores, d_readout = cross_entropy.scores_and_gradient(own, targets)
    predictions.append(Prediction(own, targets.labels, {}, {}, scores))
    d_readouts.append(d_readout)
  return predictions, dataclasses.replace(d_readouts[0], further=tuple(d_readouts[1:]))


def _mtp_heads(task: BaseTask, model: Model, batch: Batch) -> Iterator[_MtpHead]:
  check_range('MTP_LOSS_WEIGHT', task.mtp_loss_weight, at_least=0)
  depths = len(model.blueprint.mtp_prefixes)
  for depth in range(1, depths + 1):
    shifted = (ahead(field, context_of(batch), depth) for field in (batch.labels, batch.weights))
    yield _MtpHead(f'{MTP_LOSS}/{depth}', task.mtp_loss_weight / depths, *shifted)


def _randomness(task: BaseTask, shared: _Shared) -> dict[str, Any]:
  """The model's arguments that give this step's random key, as for dropout."""
  # Jobs of releases 0.1.0 and 0.2.0 keep one random key for all microbatches of a step.
  stream = STEP_RANDOM if task.train.conventions > 2 else RANDOM
  return {'key': step_key(shared.seed, shared.step), 'key_stream': stream}


def _normalizer(task: BaseTask, batch: Batch) -> jax.Array:
  return jnp.asarray(task.loss_normalizer(batch), jnp.float32)


def _batch_sums(task: BaseTask, model: Model, shared: _Shared, rows: _Rows) -> dict[str, Sum]:
  """Sums over the global batch that some auxiliary losses need, such as each expert's load.

  It takes an extra forward pass, of which XLA drops the layers after the last such loss.
  """

  def count_part(shared: _Shared, part: _Rows) -> dict[str, Sum]:
    (batch, ctx), keys = part, _randomness(task, shared)
    return model(shared.weights, ctx, forced_routes=batch.forced_routed_experts, **keys).part_sums

  def count_replica(shared: _Shared, rows: _Rows) -> dict[str, Sum]:
    parts = _microbatches(rows, task.train.accumulation_steps)
    return metrics.reduce_tree(jax.lax.map(functools.partial(count_part, shared), parts))

  if model.blueprint.pipeline.stages > 1:
    return count_part(shared, rows)
  return metrics.reduce_tree(manual.per_replica(count_replica, shared, rows))


def _microbatches(rows: _Rows, count: int) -> _Rows:
  """[B, ...] to [count, B / count, ...]. Each device splits its own shard, so no data moves."""

  def split(rows: _Rows) -> _Rows:
    return jax.tree.map(lambda field: field.reshape(count, -1, *field.shape[1:]), rows)

  return sharding.per_shard(split, (TOKEN_AXES,), (None, *TOKEN_AXES))(rows)
