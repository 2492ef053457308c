"""One way to spread a workload over devices, and each device's share of it."""

import collections
import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paxml_moe.compilation.estimate import Transfer
from paxml_moe.hardware.chips import Chip, Gpu
from paxml_moe.planning.workload import Workload, itemsize_in_use, output_width
from paxml_moe.sharding.axes import MESH_AXES, TABLE
from paxml_moe.sharding.storage import storage_axes
from paxml_moe.weights import WeightSpec


class State(NamedTuple):
  """Bytes on one device."""

  weights: float
  optimizer: float
  gradients: float


class Block(NamedTuple):
  """One kind of block on one device: its gathered weights, and their products for one token."""

  stage: str  # Blocks of one stage share a turn of its loop.
  layers: int
  dense_bytes: float
  dense_product_bytes: float
  expert_bytes: float
  expert_product_bytes: float


@dataclasses.dataclass(frozen=True)
class Layout:
  """A workload on a mesh of these chips.

  Attributes:
    sizes: Of every mesh axis, over all slices.
    dispatch: None for a model with no experts.
    slices: The part of each axis's size that lies across slices. A missing one is 1.
    buffer_factor: The dispatch's.
  """

  workload: Workload
  chip: Chip
  sizes: Mapping[str, int]
  accumulation_steps: int = 1
  zero1: bool = False
  dispatch: str | None = None
  slices: Mapping[str, int] = dataclasses.field(default_factory=dict)
  buffer_factor: float = 2.0

  @functools.cached_property
  def tokens(self) -> float:
    """On one device in one microbatch."""
    total = self.workload.rows * self.workload.seq_len / self.accumulation_steps
    return total / self.size(TABLE['batch'] + TABLE['length'])

  @functools.cached_property
  def own_experts(self) -> int:
    routes = self.workload.blueprint.limits.routes
    return routes.num_experts // self.sizes['expert'] if routes else 0

  @functools.cached_property
  def state(self) -> State:
    work, weights = self.workload, self.workload.blueprint.weights
    stored = {path: spec.size / self._stored_shards(spec) for path, spec in weights.items()}
    wide = {path: size * np.dtype(weights[path].dtype).itemsize for path, size in stored.items()}
    narrow = {path: size * itemsize_in_use(weights[path]) for path, size in stored.items()}
    gradients = narrow if self.accumulation_steps == 1 else wide
    optimizer = work.optimizer_share * sum(wide[path] for path in work.trained)
    return State(
      sum(wide.values()),
      optimizer / (self.sizes['data'] if self.zero1 else 1),
      sum(gradients[path] for path in work.trained),
    )

  @functools.cached_property
  def blocks(self) -> list[Block]:
    def sizes(specs: list[WeightSpec]) -> tuple[float, float]:
      products = (output_width(spec) * itemsize_in_use(spec) for spec in specs if spec.matrix)
      weights = sum(math.prod(spec.shape) * self._bytes_in_use(spec) for spec in specs)
      return weights, sum(products) / self.sizes['tensor']

    return [
      Block(
        prefix.rsplit('.', 2)[0],
        len(block[0].layers or ()),
        *sizes([spec for spec in block if 'experts' not in spec.axes]),
        *sizes([spec for spec in block if 'experts' in spec.axes]),
      )
      for prefix, block in self.workload.blocks.items()
      if block
    ]

  @functools.cached_property
  def gathers(self) -> list[Transfer]:
    """What gathering every weight once takes."""
    sizes: dict[tuple[str, ...], float] = collections.defaultdict(float)
    for spec in self.workload.blueprint.weights.values():
      axes = _spread_over(spec)
      sizes[axes] += spec.size * self._bytes_in_use(spec) * (1 - 1 / self.size(axes))
    return [self.transfer(size, axes) for axes, size in sizes.items() if size]

  @functools.cached_property
  def bytes_in_use(self) -> float:
    """Of all the weights, as one device multiplies by them."""
    weights = self.workload.blueprint.weights.values()
    return sum(spec.size * self._bytes_in_use(spec) for spec in weights)

  def size(self, mesh_axes: Sequence[str]) -> int:
    return math.prod(self.sizes[axis] for axis in mesh_axes)

  def transfer(self, size: float, axes: Sequence[str]) -> Transfer:
    """Of this many bytes, to the devices along these mesh axes."""
    sizes = tuple((self.slices.get(axis, 1), self.sizes[axis]) for axis in MESH_AXES)
    per_node = Gpu.per_node if isinstance(self.chip, Gpu) else None
    return Transfer(size, self.size(axes), False, _nodes_spanned(sizes, tuple(axes), per_node))

  def _used_shards(self, spec: WeightSpec) -> int:
    named = (pair for pair in zip(spec.axes, spec.shape, strict=True) if pair[0])
    shards = ((self.size(TABLE[str(axis)]), size) for axis, size in named)
    return math.prod(count for count, size in shards if size % count == 0)

  def _stored_shards(self, spec: WeightSpec) -> int:
    return self._used_shards(spec) * self.size(_spread_over(spec))

  def _bytes_in_use(self, spec: WeightSpec) -> float:
    """On one device, for each number of the weight."""
    return itemsize_in_use(spec) / self._used_shards(spec)


def _spread_over(spec: WeightSpec) -> tuple[str, ...]:
  return storage_axes(spec.axes) if len(spec.shape) > 1 else ()


@functools.cache
def _nodes_spanned(
  sizes: tuple[tuple[int, int], ...], axes: tuple[str, ...], per_node: int | None
) -> int:
  """By a group along `axes`. `sizes` has each axis's (slices, size). None makes a slice a node."""
  across, within = [count for count, _ in sizes], [size // count for count, size in sizes]
  per_slice = math.prod(within)
  nodes = np.arange(per_slice * math.prod(across)) // min(per_slice, per_node or per_slice)
  group = tuple(slice(None) if axis in axes else 0 for axis in MESH_AXES)
  return len(np.unique(nodes.reshape(*across, *within)[group * 2]))
