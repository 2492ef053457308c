"""Initializes an MoE from one with more experts, by keeping the most useful in each layer."""

import collections
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.errors import UserError, prefixed
from paxml_moe.kernels.block_formats import BlockFormat
from paxml_moe.model import expert_ranking, frozen_weights, routers
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.expert_ranking import ExpertRanking
from paxml_moe.model.growing import respecified
from paxml_moe.model.initialization import WeightSource
from paxml_moe.model.model import Weights
from paxml_moe.sharding import ops
from paxml_moe.weights import WeightSpec

_EXPERT_AXES = ('experts', 'expert_scores')


@dataclasses.dataclass(frozen=True)
class _Cut:
  """How one stored array loses experts.

  Attributes:
    dim: The dimension of one layer's weight that is over the experts.
    before: That dimension's size in the source.
    kept: The ids [layers, E] that stay. An array that is not stacked has one layer.
  """

  dim: int
  before: int
  kept: np.ndarray


@dataclasses.dataclass(frozen=True)
class PrunedWeights:
  """The source's weights, with only the most useful experts of each layer.

  Every dimension whose logical axis is over experts is cut, so the model equals the source's with
  the other experts masked out of its routers. The source is loaded whole first.

  Attributes:
    source: The source of the unpruned model's weights.
    use: KEEP_EXPERTS, as `ExpertRanking.of` takes it. A file is read only if weights are loaded.
  """

  source: WeightSource
  use: str | dict[str, Any]

  def __str__(self) -> str:
    return f'{self.source}, pruned'

  def stored_formats(self, blueprint: Blueprint) -> dict[str, BlockFormat]:
    return frozen_weights.stored_formats(self.source, _uncut(blueprint, self._cuts(blueprint)))

  def load(self, blueprint: Blueprint, shardings: Mapping[str, NamedSharding]) -> Weights:
    _check_routers(blueprint)
    cuts = self._cuts(blueprint)
    whole, layouts = _uncut(blueprint, cuts), dict(shardings)
    for path, cut in cuts.items():
      held = blueprint.weights[path].held
      dim = cut.dim + (held.layers is not None)
      shards = held.shape[cut.dim] // layouts[path].shard_shape(held.stacked_shape)[dim]
      if cut.before % shards:  # The mesh divides only the experts that are kept.
        layouts[path] = respecified(layouts[path], dim, None)
    sizes = ' or '.join(map(str, sorted({len(row) for row in self._ranking.ranking})))
    with prefixed(f'{self._ranking} describes a model with {sizes} experts in a layer.'):
      weights = self.source.load(whole, layouts)
    self._ranking.check_measured_on(routers.fingerprint(whole, weights), self.source)
    for path, cut in cuts.items():
      keep = functools.partial(_kept, cut, blueprint.weights[path])
      weights[path] = ops.compute_onto(keep, shardings[path], weights.pop(path))
    return {path: weights[path] for path in blueprint.weights}

  @functools.cached_property
  def _ranking(self) -> ExpertRanking:
    return ExpertRanking.of(self.use)

  def _cuts(self, blueprint: Blueprint) -> dict[str, _Cut]:
    """A cut for each of the blueprint's weights that has a dimension over experts, by path."""
    rankings = self._ranking.for_routers(routers.routers_of(blueprint))
    stacked = collections.defaultdict(list)
    for router in rankings:
      stacked[router.prefix].append(router)
    cuts = {}
    for path, spec in blueprint.weights.items():
      if not (dims := [dim for dim, axis in enumerate(spec.axes) if axis in _EXPERT_AXES]):
        continue
      # A weight belongs to the router that is a child of its nearest ancestor.
      parents = {prefix[:-1].rpartition('.')[0] + '.': prefix for prefix in stacked}
      parent = max(filter(path.startswith, parents), key=len, default='')
      own = stacked[parents[parent]] if parent else []
      sizes = {len(rankings[router]) for router in own}
      if dims[1:] or len(sizes) != 1 or spec.shape[dims[0]] != own[0].num_experts:
        raise UserError(f'{self._ranking} does not fit {blueprint.layer_names(path)[0]}.')
      kept = [expert_ranking.best_of(rankings[router], router) for router in own]
      cuts[path] = _Cut(dims[0], sizes.pop(), np.array(kept, np.int32))
    return cuts


def _check_routers(blueprint: Blueprint) -> None:
  """Refuses a router whose weights do not say which of their entries belong to which expert."""
  if not (found := routers.routers_of(blueprint)):
    raise UserError('KEEP_EXPERTS needs a model that has experts.')
  if not any('experts' in spec.axes for spec in blueprint.weights.values()):
    return  # Only a few weights are being loaded, such as the tables.
  for router in found:
    own = [spec for path, spec in blueprint.weights.items() if path.startswith(router.prefix)]
    if any(jnp.issubdtype(spec.dtype, jnp.integer) for spec in own):
      raise UserError(
        f'KEEP_EXPERTS cannot prune layer {router.layer}, which looks its experts up in a table, '
        "as hash routing does. A dropped expert's tokens would have no next best to go to."
      )
    if not any(axis in _EXPERT_AXES for spec in own for axis in spec.axes):
      raise UserError(
        f'KEEP_EXPERTS cannot prune {router.name}. Give its weights the logical axis '
        "'expert_scores' on each dimension that has an entry for every expert."
      )


def _uncut(blueprint: Blueprint, cuts: Mapping[str, _Cut]) -> Blueprint:
  """The blueprint with the source's shapes."""
  specs = dict(blueprint.weights)
  for path, cut in cuts.items():
    shape = list(specs[path].shape)
    shape[cut.dim] = cut.before
    specs[path] = dataclasses.replace(specs[path], shape=tuple(shape))
  return dataclasses.replace(blueprint, weights=specs)


def _kept(cut: _Cut, spec: WeightSpec, weight: jax.Array) -> jax.Array:
  """The weight with the kept experts. Quantized, each expert has its own bytes and scales."""

  def of_layer(layer: tuple[jax.Array, Any]) -> jax.Array:
    return jnp.take(layer[0], layer[1], axis=cut.dim, mode='clip')

  if spec.layers is None:
    return of_layer((weight, cut.kept[0]))
  # A layer at a time, since sharded experts are gathered on their way to other devices.
  return jax.lax.map(of_layer, (weight, cut.kept))
