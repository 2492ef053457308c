"""The model as a pure function of flat weights."""

import collections
import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import linen as nn

from paxml_moe import base_layer
from paxml_moe.context import Context
from paxml_moe.data.batch import NO_EXPERT
from paxml_moe.kernels.vocabulary import Readout
from paxml_moe.metrics import Statistic, Sum
from paxml_moe.model.blueprint import Blueprint, flatten, unflatten

Weights = dict[str, jax.Array]
"""By path. Those of the stack have a leading axis over their layers."""


class Outputs(NamedTuple):
  readout: Readout
  aux_losses: dict[str, Sum]  # By name: combined over layers, and summed over real tokens.
  summaries: dict[str, Statistic]  # By path.
  update_signals: dict[str, Sum]  # By the path of their buffer.
  routes: jax.Array | None  # [B, T, M, K], if asked for and the model has any.
  cache: Any  # To pass to the next decoding call.


@dataclasses.dataclass(frozen=True)
class Model:
  module: nn.Module
  blueprint: Blueprint

  def __call__(
    self,
    weights: Weights,
    ctx: Context,
    *,
    forced_routes: jax.Array | None = None,
    record_routes: bool = False,
    cache: Any = None,
    gradient_sinks: Weights | None = None,
  ) -> Outputs:
    """Runs the forward pass.

    `forced_routes` is [B, T, M, K]. Each of `gradient_sinks` has the shape of its weight and the
    dtype that the weight is cast to, and gets that weight's gradient.
    """
    variables = {base_layer.PARAMS: unflatten(weights)}
    if gradient_sinks:
      variables[base_layer.GRADIENT_SINKS] = unflatten(gradient_sinks)
    mutable = [base_layer.AUX_LOSSES, base_layer.SUMMARIES, base_layer.UPDATE_SIGNALS]
    if forced_routes is not None:
      variables[base_layer.FORCED_ROUTES] = unflatten(self._routes_by_path(forced_routes))
    if record_routes:
      mutable.append(base_layer.ROUTES)
    if ctx.decoding:
      variables[base_layer.CACHE] = cache or {}
      mutable.append(base_layer.CACHE)
    readout, written = self.module.apply(variables, ctx, mutable=mutable)

    def flat(collection: str) -> dict[str, Any]:
      return flatten(written.get(collection, {}))

    return Outputs(
      readout,
      _combine_layers(flat(base_layer.AUX_LOSSES)),
      flat(base_layer.SUMMARIES),
      flat(base_layer.UPDATE_SIGNALS),
      self._routes_by_layer(flat(base_layer.ROUTES)),
      written.get(base_layer.CACHE),
    )

  def _routes_by_path(self, routes: jax.Array) -> dict[str, jax.Array]:
    slots = self.blueprint.route_slots
    return {
      path: jnp.stack(
        [routes[:, :, place, : spec.top_k] for place, slot in enumerate(slots) if slot[1] == path]
      )
      for path, spec in self.blueprint.routers.items()
    }

  def _routes_by_layer(self, by_path: dict[str, jax.Array]) -> jax.Array | None:
    if not by_path:
      return None
    top_k = max(ids.shape[-1] for ids in by_path.values())
    padded = {
      path: jnp.pad(ids, [(0, 0)] * 3 + [(0, top_k - ids.shape[-1])], constant_values=NO_EXPERT)
      for path, ids in by_path.items()
    }
    return jnp.stack([padded[path][index] for _, path, index in self.blueprint.route_slots], 2)


def _combine_layers(by_path: dict[str, base_layer.AuxLoss]) -> dict[str, Sum]:
  by_name = collections.defaultdict(list)
  for path, loss in by_path.items():
    by_name[path.rpartition('.')[2]].append(loss)
  combined = {}
  for name, losses in by_name.items():
    layers = sum(loss.total.size for loss in losses) if losses[0].over_layers == 'mean' else 1
    combined[name] = Sum(sum(loss.total.sum() for loss in losses) / layers)
  return combined
