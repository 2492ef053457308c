"""A model's routers, one for each MoE layer, and a fingerprint of their weights."""

from typing import Any, NamedTuple, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from paxml_moe.model.blueprint import Blueprint
from paxml_moe.model.model import Weights
from paxml_moe.sharding import ops

_SAMPLED_VALUES = 4  # Of each weight.


class LayerRouter(NamedTuple):
  """One layer's router.

  Attributes:
    layer: The layer's index. The multi-token-prediction layers come after all the others.
    name: The prefix of its weights' names, such as 'layers.5.ffn.router'.
    prefix: The prefix of the paths of the arrays that hold them, with the last dot.
    place: Its index in those arrays, or 0 if they are not stacked.
    groups: A token may use only some of this many groups of consecutive experts. 1 is no limit.
  """

  layer: int
  name: str
  prefix: str
  place: int
  num_experts: int
  top_k: int
  groups: int


def routers_of(blueprint: Blueprint) -> list[LayerRouter]:
  """Every router, in the order of the layers."""
  found = []
  for path, spec in (blueprint.routers | blueprint.mtp_routers).items():
    prefix = path.removesuffix('ids')
    layers = blueprint.layers_of(path) or (cast(int, blueprint.lone_layer(path)),)
    names = blueprint.folding.names(prefix, (len(layers),))
    limits = (count for at, count in blueprint.expert_groups.items() if at.startswith(prefix))
    sizes = spec.num_experts, spec.top_k, next(limits, 1)
    for place, (layer, name) in enumerate(zip(layers, names, strict=True)):
      found.append(LayerRouter(layer, name.removesuffix('.'), prefix, place, *sizes))
  return sorted(found)


def fingerprint(blueprint: Blueprint, weights: Weights) -> dict[str, list[float]]:
  """A few values of each router's matrices, by the matrix's name. Every host must call this.

  They tell two models of one architecture apart, and unlike a checksum they survive rounding.
  Adapters and multi-token prediction are left out, so a model under LoRA matches its base.
  """
  prefixes = tuple(path.removesuffix('ids') for path in blueprint.routers)
  samples: dict[str, list[float]] = {}
  for path, spec in blueprint.without(blueprint.adapter_paths).weights.items():
    is_exact = spec.dtype == np.float32 and not spec.matrix  # LoRA may quantize a `Linear`.
    if path.startswith(prefixes) and len(spec.shape) > 1 and is_exact:
      names = blueprint.layer_names(path)
      samples |= zip(names, _sampled(weights[path], len(names)), strict=True)
  return samples


def _sampled(weight: Any, layers: int) -> list[list[float]]:
  """Evenly spaced values of each layer of a stacked weight."""
  places = np.linspace(0, weight.size // layers - 1, _SAMPLED_VALUES).astype(int)

  def sample(weight: jax.Array) -> jax.Array:
    return weight.reshape(layers, -1)[:, places]

  everywhere = NamedSharding(weight.sharding.mesh, PartitionSpec())
  return np.asarray(ops.compute_onto(sample, everywhere, weight).addressable_data(0)).tolist()
