"""Converts between Hugging Face tensors in host memory and our sharded, layer-stacked weights."""

import collections
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from paxml_moe.base_layer.variables import Adapter
from paxml_moe.hf.mapping import Part, TensorLayout
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.model.model import Weights
from paxml_moe.sharding import ops

_BLOCK_BYTES = 1 << 28


def scatter(
  placements: Sequence[TensorLayout],
  tensors: Mapping[str, Tensor],
  targets: Mapping[str, jax.ShapeDtypeStruct],
) -> Weights:
  """Builds sharded weights from tensors. A host holds one tensor and one weight's shards at a time.

  Every host fetches every tensor, in the same order.
  """
  sources = collections.defaultdict(list)
  for placement in placements:
    for number, part in enumerate(placement.parts):
      sources[part.path].append((placement, number))

  def assemble(path: str) -> jax.Array:
    shape, sharding = targets[path].shape, targets[path].sharding

    def box_of(index: Any) -> tuple[range, ...]:
      """The indices that a shard holds along each axis of the weight."""
      return tuple(range(size)[cut] for cut, size in zip(index, shape, strict=True))

    boxes = set(map(box_of, sharding.addressable_devices_indices_map(shape).values()))
    shards = {box: np.empty(sharding.shard_shape(shape), targets[path].dtype) for box in boxes}
    for placement, number in sources[path]:
      part = placement.parts[number]
      values = placement.views(tensors[placement.name].fetch())[number].reshape(part.shape)
      for box, shard in shards.items():
        if all(map(range.__contains__, box, part.indices)):
          place = tuple(map(range.index, box, part.indices))
          shard[place] = values[tuple(slice(axis.start, axis.stop) for axis in box[len(place) :])]
    weight = jax.make_array_from_callback(shape, sharding, lambda index: shards[box_of(index)])
    return weight.block_until_ready()

  return {path: assemble(path) for path in targets}


class Gatherer:
  """Gathers sharded weights into Hugging Face tensors on the host, and merges in LoRA adapters.

  To bound memory, it gathers one layer at a time, and a large layer in blocks along its first axis.
  All hosts must make the same calls in the same order.
  """

  def __init__(self, weights: Weights, adapters: Mapping[str, Adapter]) -> None:
    self._weights, self._adapters = weights, adapters
    self._factor = functools.cache(lambda path: to_host(weights[path]))
    # The last gathered slice of a weight is cached, since it often holds the next expert too.
    self._block = functools.lru_cache(maxsize=1)(self._fetch)

  def __call__(self, placement: TensorLayout, dtype: np.dtype, stored: Tensor | None) -> np.ndarray:
    """Returns one tensor. If given, `stored` supplies the base values instead of the weights."""
    tensor = np.empty(placement.shape, dtype)
    bases = placement.views(stored.fetch()) if stored else map(self._values, placement.parts)
    for part, base, view in zip(placement.parts, bases, placement.views(tensor), strict=True):
      view[...] = self._merged(part, base.reshape(part.shape)).reshape(view.shape)
    return tensor

  def _merged(self, part: Part, base: np.ndarray) -> np.ndarray:
    if (adapter := self._adapters.get(part.path)) is None:
      return base
    if adapter.a is None:
      merged = base.astype(np.float32)
      merged[list(adapter.rows) if adapter.rows else ...] += self._factor(adapter.b)[part.indices]
      return merged
    a, b = (self._factor(path)[part.indices] for path in (adapter.a, adapter.b))
    stacked = a.shape[: a.ndim + b.ndim - 2 - len(part.shape)]
    change = a.reshape(*stacked, -1, a.shape[-1]) @ b.reshape(*stacked, a.shape[-1], -1)
    return base + adapter.scale * change.reshape(part.shape)

  def _values(self, part: Part) -> np.ndarray:
    stacked, weight = part.spec.layers is not None, self._weights[part.path]
    layer, inside, shape = part.indices[:stacked], part.indices[stacked:], weight.shape[stacked:]
    if math.prod(shape) * weight.itemsize <= _BLOCK_BYTES:
      return self._block(part.path, layer, None)[inside]
    step = max(_BLOCK_BYTES // (math.prod(shape[1:]) * weight.itemsize), 1)
    blocks = [range(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
    if not inside:
      return np.concatenate([self._block(part.path, layer, rows) for rows in blocks])
    number, row = divmod(inside[0], step)
    return self._block(part.path, layer, blocks[number])[row][inside[1:]]

  def _fetch(self, path: str, layer: tuple[int, ...], rows: range | None) -> np.ndarray:
    return to_host(self._weights[path], layer if rows is None else (*layer, np.array(rows)))


def to_host(weight: jax.Array, index: tuple[Any, ...] = ()) -> np.ndarray:
  """Gathers `weight[index]` as a NumPy array, on every host."""
  picked = picker(cast(NamedSharding, weight.sharding).mesh)(weight, index)
  return np.asarray(picked.addressable_data(0))


@functools.cache
def picker(mesh: Any) -> Any:
  """A jitted function that replicates `weight[index]`, without gathering the rest of the weight."""
  everywhere = NamedSharding(mesh, PartitionSpec())

  def pick(weight: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    # XLA combines the shards by adding them. As integers, that keeps every bit, even of -0 and NaN.
    bits = jax.lax.bitcast_convert_type(weight, f'uint{8 * weight.itemsize}')
    # Index with arrays: a plain slice would all-gather the layers of every pipeline stage.
    lifted = tuple(entry[None] for entry in index)
    picked = bits.at[lifted].get(out_sharding=everywhere)[0] if index else bits
    return jax.lax.bitcast_convert_type(picked, weight.dtype)

  return ops.jit_onto(pick, everywhere)
