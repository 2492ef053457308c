"""The model as a pure function of flat weights."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe.base_layer import variables as records
from paxml_moe.base_layer.core import as_bits, with_microbatch_key
from paxml_moe.base_layer.quantized import Quantized
from paxml_moe.context import Context
from paxml_moe.data.batch import NO_EXPERT
from paxml_moe.kernels import backend, derivatives
from paxml_moe.kernels.vocabulary import Readout
from paxml_moe.metrics import Statistic, Sum
from paxml_moe.model.blueprint import Blueprint, flatten, unflatten
from paxml_moe.model.weight_names import FROZEN_MODELS
from paxml_moe.pipeline import placement
from paxml_moe.sharding import axes, ops, storage

Weights = dict[str, jax.Array]
"""Weights by path. Those of repeated layers are stacked along a leading layer axis."""


class Outputs(NamedTuple):
  """The results of a forward pass."""

  readout: Readout
  aux_losses: dict[str, Sum]  # By name: combined over layers, and summed over non-padding tokens.
  summaries: dict[str, Statistic]  # The layers' statistics, by path.
  update_signals: dict[str, Statistic]  # Inputs to buffer updates and to QK_CLIP, by path.
  routes: jax.Array | None  # Expert ids [B, T, MoE layers, K], with `record_routes`.
  cache: Any  # The decoding cache, to pass to the next call.
  part_sums: dict[str, Sum]  # This microbatch's sums for each batch-wide loss, by path.
  layer_outputs: dict[int, jax.Array]  # Each block's output by layer, with `record_layers`.


@dataclasses.dataclass(frozen=True)
class Model:
  """A Linen module as a function of flat weights. `frozen` has the task's teacher or reference."""

  module: nn.Module
  blueprint: Blueprint
  frozen: Mapping[str, 'Model'] = dataclasses.field(default_factory=dict)

  @functools.cached_property
  def stored(self) -> Blueprint:
    """A blueprint of all the weights that a run saves: the model's, and the frozen models'."""
    merged = self.blueprint
    for name, other in self.frozen.items():
      merged = merged.with_frozen(frozen_prefix(name), other.blueprint)
    return merged

  def __call__(
    self,
    weights: Weights,
    ctx: Context,
    *,
    forced_routes: jax.Array | None = None,
    record_routes: bool = False,
    cache: Any = None,
    gradient_sinks: Weights | None = None,
    key: jax.Array | None = None,
    batch_sums: Mapping[str, Sum] | None = None,
    record_layers: bool = False,
    key_stream: str = records.STEP_RANDOM,
  ) -> Outputs:
    """Runs the forward pass.

    Args:
      weights: The model's weights.
      ctx: The token ids, segments and positions [B, T].
      forced_routes: Expert ids [B, T, MoE layers, K] that replace the routers' own choices.
      record_routes: Returns the expert ids that were used.
      cache: The cache from the previous decoding call.
      gradient_sinks: Arrays that receive weights' gradients in place of the weights. Each has its
        weight's shape, and the dtype that the weight is cast to.
      key: The training step's random key. None uses a fixed key.
      batch_sums: The `part_sums` of the global batch, when `ctx` is one microbatch of it.
      record_layers: Returns each block's output.
      key_stream: By default each microbatch derives its own key from `key`. With `RANDOM`, all
        microbatches use `key` itself.
    """
    if any(spec.implementation(backend.current()).is_tuned for spec in self.blueprint.op_specs):
      # Make a second derivative raise a clear error here, before Pallas raises an obscure one.
      derivatives.first_order_only('tuned kernels (see PLAIN_KERNELS)', None, weights)
    specs = self.blueprint.without(self.blueprint.deltas).weights.items()
    held = {path: weights[path] for path, spec in specs if spec.is_low_precision}
    variables = {records.PARAMS: self.params(weights | jax.tree.map(as_bits, held))}
    if gradient_sinks:
      variables[records.GRADIENT_SINKS] = unflatten(gradient_sinks)
    mutable = [records.AUX_LOSSES, records.SUMMARIES, records.UPDATE_SIGNALS, records.PART_SUMS]
    if batch_sums:
      variables[records.BATCH_SUMS] = unflatten(batch_sums)
    if record_layers:
      mutable.append(records.LAYER_OUTPUTS)
    if forced_routes is not None:
      variables[records.FORCED_ROUTES] = unflatten(self._routes_by_path(forced_routes))
    if record_routes:
      mutable.append(records.ROUTES)
    if ctx.decoding:
      variables[records.CACHE] = cache or {}
      mutable.append(records.CACHE)
    keys = {records.RANDOM: step_key(0, 0)} if key is None else {key_stream: key}
    rngs = with_microbatch_key(keys, ctx)
    with placement.current.set_to(self.blueprint.pipeline):
      readout, written = self.module.apply(variables, ctx, rngs=rngs, mutable=mutable)

    def flat(collection: str) -> dict[str, Any]:
      return flatten(written.get(collection, {}))

    return Outputs(
      readout,
      _combine_layers(flat(records.AUX_LOSSES)),
      flat(records.SUMMARIES),
      flat(records.UPDATE_SIGNALS),
      self._routes_by_layer(flat(records.ROUTES)),
      written.get(records.CACHE),
      flat(records.PART_SUMS),
      self._outputs_by_layer(flat(records.LAYER_OUTPUTS)),
    )

  def params(self, weights: Weights) -> dict[str, Any]:
    """The weights as the Linen collection 'params'."""
    # A weight that trains in full under LoRA is its frozen base plus a float32 difference. So the
    # base is still there as a reference model, and is left out of checkpoints like the rest.
    weights = dict(weights)
    for path, delta in self.blueprint.deltas.items():
      weights[path] = jax.tree.map(jnp.add, weights[path], weights.pop(delta))
    specs = self.blueprint.weights.items()
    marked = {path: Quantized(weights[path], s.quantized) for path, s in specs if s.quantized}
    return unflatten({**weights, **marked})

  def unstaged(self, weights: Weights) -> Weights:
    """The weights resharded for decoding, in which all stages of a pipeline run every layer."""
    return weights | {
      path: ops.reshard(
        weights[path], axes.as_spec(storage.stack_split(spec.axes, spec.shape, False))
      )
      for path, spec in self.blueprint.as_held().weights.items()
      if spec.is_staged and path in weights
    }

  def _outputs_by_layer(self, by_path: dict[str, Any]) -> dict[int, jax.Array]:
    outputs = {
      layer: stacked[index]
      for path, stacked in by_path.items()
      for index, layer in enumerate(self.blueprint.layers_of(path) or ())
    }
    return {layer: outputs[layer] for layer in sorted(outputs)}

  def _routes_by_path(self, routes: jax.Array) -> dict[str, jax.Array]:
    slots, by_path = self.blueprint.route_slots, {}
    for path, spec in self.blueprint.routers.items():
      own = [routes[:, :, at, : spec.top_k] for at, slot in enumerate(slots) if slot[1] == path]
      by_path[path] = jnp.stack(own) if self.blueprint.layers_of(path) else own[0]
    return by_path

  def _routes_by_layer(self, by_path: dict[str, jax.Array]) -> jax.Array | None:
    if not (by_path and self.blueprint.routers):
      return None
    stacks = self.blueprint.layers_of
    by_path = {path: ids if stacks(path) else ids[None] for path, ids in by_path.items()}
    top_k = max(ids.shape[-1] for ids in by_path.values())
    padded = {
      path: jnp.pad(ids, [(0, 0)] * 3 + [(0, top_k - ids.shape[-1])], constant_values=NO_EXPERT)
      for path, ids in by_path.items()
    }
    return jnp.stack([padded[path][index] for _, path, index in self.blueprint.route_slots], 2)


def frozen_prefix(name: str) -> str:
  return f'{FROZEN_MODELS}{name}.'


def under(prefix: str, by_path: Mapping[str, Any]) -> dict[str, Any]:
  """The entries whose paths start with `prefix`, with the prefix removed."""
  return {
    path.removeprefix(prefix): value for path, value in by_path.items() if path.startswith(prefix)
  }


def step_key(seed: jax.Array | int, step: jax.Array | int) -> jax.Array:
  # The Threefry generator gives the same random bits however the result is sharded.
  return jax.random.fold_in(jax.random.key(jnp.uint32(seed), impl='threefry2x32'), step)


def _combine_layers(by_path: dict[str, records.AuxLoss]) -> dict[str, Sum]:
  by_name = collections.defaultdict(list)
  for path, loss in by_path.items():
    by_name[path.rpartition('.')[2]].append(loss)
  combined = {}
  for name, losses in by_name.items():
    layers = sum(loss.total.size for loss in losses) if losses[0].over_layers == 'mean' else 1
    combined[name] = Sum(sum(loss.total.sum() for loss in losses) / layers)
  return combined
