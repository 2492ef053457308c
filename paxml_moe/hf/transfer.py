"""Moves values between published tensors on a host and stacked weights on a mesh."""

import collections
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from paxml_moe.hf.mapping import Part, Placement
from paxml_moe.model.forward import Weights

_Box = tuple[tuple[int, int], ...]  # A start and a stop along each axis.


def scatter(
  placements: Sequence[Placement],
  read: Callable[[str], np.ndarray],
  shardings: Mapping[str, NamedSharding],
) -> Weights:
  """Builds each weight from its tensors. A host holds one tensor and its pieces of one weight."""
  sources = collections.defaultdict(list)
  for placement in placements:
    for number, part in enumerate(placement.parts):
      sources[part.path].append((placement, number))
  return {path: _assemble(sources[path], read, shardings[path]) for path in shardings}


def _assemble(
  sources: list[tuple[Placement, int]], read: Callable[[str], np.ndarray], sharding: NamedSharding
) -> jax.Array:
  spec = next(placement.parts[number].spec for placement, number in sources)
  shape = spec.stacked_shape

  def box_of(index: Any) -> _Box:
    return tuple(cut.indices(size)[:2] for cut, size in zip(index, shape, strict=True))

  boxes = set(map(box_of, sharding.addressable_devices_indices_map(shape).values()))
  pieces = {box: np.empty(sharding.shard_shape(shape), spec.dtype) for box in boxes}
  for placement, number in sources:
    part = placement.parts[number]
    if holders := [box for box in boxes if _holds(box, part)]:
      values = placement.views(read(placement.name))[number].reshape(part.shape)
      for box in holders:
        place = tuple(index - start for index, (start, _) in zip(part.indices, box, strict=False))
        pieces[box][place] = values[tuple(slice(*ends) for ends in box[len(place) :])]
  weight = jax.make_array_from_callback(shape, sharding, lambda index: pieces[box_of(index)])
  return weight.block_until_ready()


def _holds(box: _Box, part: Part) -> bool:
  return all(start <= index < stop for index, (start, stop) in zip(part.indices, box, strict=False))


class Gatherer:
  """Builds tensors from weights, a layer of a weight at a time. All hosts must ask alike."""

  def __init__(self, weights: Weights) -> None:
    self._weights = weights
    self._layer = functools.lru_cache(maxsize=1)(self._fetch)  # Its experts come one by one.

  def __call__(self, placement: Placement, dtype: np.dtype) -> np.ndarray:
    tensor = np.empty(placement.shape, dtype)
    for part, view in zip(placement.parts, placement.views(tensor), strict=True):
      stacked = part.spec.layers is not None
      layer = self._layer(part.path, part.indices[:stacked])
      view[...] = layer[part.indices[stacked:]].reshape(view.shape)
    return tensor

  def _fetch(self, path: str, index: tuple[int, ...]) -> np.ndarray:
    weight = self._weights[path]
    whole = _picker(cast(NamedSharding, weight.sharding).mesh)(weight, index)
    return np.asarray(whole.addressable_data(0))


@functools.cache
def _picker(mesh: Any) -> Any:
  def pick(weight: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(weight, *index, keepdims=False) if index else weight

  return jax.jit(pick, out_shardings=NamedSharding(mesh, PartitionSpec()))
