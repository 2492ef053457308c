"""A parallelism strategy: one way to shard a workload over devices, and each device's share."""

import collections
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paxml_moe.cost_model.step_time import Transfer
from paxml_moe.cost_model.workload import Workload, itemsize_in_use, output_width
from paxml_moe.hardware.chips import Chip, Gpu
from paxml_moe.pipeline.placement import Placement
from paxml_moe.sharding.axes import MESH_AXES, PIPELINE, TABLE
from paxml_moe.sharding.mesh import MeshLayout, Pipeline, named_sizes
from paxml_moe.sharding.storage import storage_axes
from paxml_moe.weights import WeightSpec

_storage_axes = functools.cache(storage_axes)  # Cached, as the planner tries many meshes.


class State(NamedTuple):
  """The bytes of training state on one device."""

  weights: float
  optimizer: float
  gradients: float


class BlockSizes(NamedTuple):
  """One kind of block on one device, with its dense part and its experts counted separately.

  `*_bytes` are its weights once all-gathered, and `*_product_bytes` its matmul results per token.
  """

  stage: str  # Blocks of one `stage` run in the same iteration of a scan over layers.
  layers: int
  dense_bytes: float
  dense_product_bytes: float
  expert_bytes: float
  expert_product_bytes: float

  @property
  def weight_bytes(self) -> float:
    return self.dense_bytes + self.expert_bytes


@dataclasses.dataclass(frozen=True)
class Strategy:
  """A workload on a mesh of these chips.

  Attributes:
    rows: The global batch size.
    mesh: The layout of the devices, already `resolved`.
    dispatch: The MOE_DISPATCH, or None for a model with no experts.
    buffer_factor: The dispatch's MOE_BUFFER_FACTOR.
    forces_all_to_all: MOE_FORCE_ALL_TO_ALL.
  """

  workload: Workload
  rows: int
  chip: Chip
  mesh: MeshLayout
  accumulation_steps: int = 1
  dispatch: str | None = None
  buffer_factor: float = 2.0
  forces_all_to_all: bool = False

  def with_mesh(self, **changes: Any) -> 'Strategy':
    return dataclasses.replace(self, mesh=dataclasses.replace(self.mesh, **changes))

  @functools.cached_property
  def sizes(self) -> dict[str, int]:
    return self.mesh.axis_sizes

  @functools.cached_property
  def num_devices(self) -> int:
    return math.prod(self.sizes.values())

  @functools.cached_property
  def tokens(self) -> float:
    """The tokens on one device in one microbatch."""
    total = self.rows * self.workload.seq_len / self.accumulation_steps
    return total * self.stages / self.size(TABLE['batch'] + TABLE['length'])

  @functools.cached_property
  def stages(self) -> int:
    return self.sizes[PIPELINE]

  @functools.cached_property
  def placement(self) -> Placement:
    """The pipeline placement of the model's largest stack."""
    stacks = (placement.kinds for placement in self.workload.blueprint.placements.values())
    pipeline = Pipeline(self.stages, self.mesh.pipeline_repeats, self.accumulation_steps)
    return Placement.of(max(stacks, key=len, default=()), pipeline)

  @functools.cached_property
  def piped_share(self) -> float:
    """The share of the layers that run in the pipeline."""
    return len(self.placement.pipelined) / max(self.workload.num_layers, 1)

  @functools.cached_property
  def at_once(self) -> float:
    """The microbatches' worth of tokens that a device holds in layers outside the pipeline."""
    return self.accumulation_steps / self.stages if self.stages > 1 else 1

  @functools.cached_property
  def rounds(self) -> float:
    """The microbatches that a device runs per step and average layer, pipeline bubbles included."""
    slowed = 1 + self.piped_share * (1 / (1 - self.placement.bubble) - 1)
    return self.accumulation_steps / self.stages * slowed

  @functools.cached_property
  def weight_rounds(self) -> float:
    """How often per step a device reads an average layer's weights.

    This is below `rounds` if layers outside the pipeline take several microbatches at once.
    """
    outside = self.accumulation_steps / self.stages * (1 - self.piped_share)
    return self.rounds - outside + outside / self.at_once

  @functools.cached_property
  def in_flight(self) -> float:
    """The microbatches whose activations are live at once. A GPipe schedule keeps them all."""
    return self.rounds if self.stages > 1 else 1

  @functools.cached_property
  def local_experts(self) -> int:
    routes = self.workload.blueprint.limits.routes
    return routes.num_experts // self.sizes['expert'] if routes else 0

  @functools.cached_property
  def state(self) -> State:
    work, gradients = self.workload, self.trained_bytes
    # Gradients that are not accumulated stay in the dtype that the weights were cast to.
    if self.accumulation_steps == self.stages == 1:
      gradients = sum(self._in_use(spec) / self.size(_gathered_over(spec)) for spec in work.trained)
    replicas = self.sizes['data'] if self.mesh.zero1 else 1
    optimizer = work.optimizer_share * self.trained_bytes / replicas
    return State(sum(map(self._stored, work.blueprint.weights.values())), optimizer, gradients)

  @functools.cached_property
  def trained_bytes(self) -> float:
    """The bytes on one device of the weights that get a gradient."""
    return sum(map(self._stored, self.workload.trained))

  @functools.cached_property
  def trained_share(self) -> float:
    """The share of the weights' bytes that get a gradient. Under LoRA it is nearly none."""
    return self.trained_bytes / self.state.weights

  @functools.cached_property
  def cast_bytes(self) -> float:
    """The bytes on one device of the layers' weights that are cast to another dtype for use."""
    in_layers = (spec.held for spec in self.workload.blueprint.weights.values() if spec.layers)
    return sum(self._in_use(spec) for spec in in_layers if spec.cast not in (None, spec.dtype))

  @functools.cached_property
  def casting_bytes(self) -> float:
    """The bytes that one device reads and writes to cast or dequantize its weights once."""
    specs = self.workload.blueprint.weights.values()
    # A weight is cast before it is all-gathered, and dequantized afterwards.
    return sum(
      self._in_use(spec.held) + self._in_use(spec)
      if spec.quantized
      else self._stored(spec) + self._in_use(spec) / self.size(_gathered_over(spec))
      for spec in specs
      if spec.quantized or (spec.layers and spec.cast not in (None, spec.dtype))
    )

  @functools.cached_property
  def asks_for_all_to_all_across_nodes(self) -> bool:
    is_ragged = self.dispatch == 'all_to_all' and isinstance(self.chip, Gpu)
    return is_ragged and self.transfer(0, ['expert']).nodes > 1

  @functools.cached_property
  def exchange(self) -> str | None:
    """The dispatch that runs. Across GPU nodes an all-to-all runs as a ring, unless forced."""
    is_ring = self.asks_for_all_to_all_across_nodes and not self.forces_all_to_all
    return 'ring' if is_ring else self.dispatch

  @functools.cached_property
  def gathers_experts(self) -> bool:
    specs = self.workload.blueprint.weights.values()
    return any('experts' in spec.axes and self.size(_gathered_over(spec)) > 1 for spec in specs)

  @functools.cached_property
  def blocks(self) -> list[BlockSizes]:
    def sizes(specs: list[WeightSpec]) -> tuple[float, float]:
      products = (output_width(spec) * itemsize_in_use(spec) for spec in specs if spec.matrix)
      weights = sum(self._in_use(spec) / len(spec.layers or [0]) for spec in specs)
      return weights, sum(products) / self.sizes['tensor']

    return [
      BlockSizes(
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
    """The all-gathers of weights in one forward pass over all the microbatches of a step."""
    sizes: dict[tuple[str, ...], float] = collections.defaultdict(float)
    each = self.accumulation_steps / self.stages
    outside, inside = each / self.at_once, each / (1 - self.placement.bubble)
    taken = self.placement.pipelined
    for spec in self.workload.blueprint.weights.values():
      axes, layers = _gathered_over(spec), spec.layers or (-1,)
      piped = sum(map(taken.__contains__, layers)) / len(layers) if taken else 0
      within_stage = tuple(axis for axis in axes if axis != PIPELINE)
      for over, times in (axes, outside * (1 - piped)), (within_stage, inside * piped):
        sizes[over] += times * self._in_use(spec.held) * (1 - 1 / self.size(over))
    return [self.transfer(size, axes) for axes, size in sizes.items() if size]

  def size(self, mesh_axes: Sequence[str]) -> int:
    return math.prod([self.sizes[axis] for axis in mesh_axes])

  def transfer(self, size: float, axes: Sequence[str]) -> Transfer:
    """A transfer of this many bytes to the devices along these mesh axes."""
    per_node = Gpu.per_node if isinstance(self.chip, Gpu) else None
    return Transfer(size, self.size(axes), False, _nodes_spanned(self._grid, tuple(axes), per_node))

  @functools.cached_property
  def _grid(self) -> tuple[int, ...]:
    return (*named_sizes(self.mesh.dcn_shape).values(), *named_sizes(self.mesh.ici_shape).values())

  @functools.cached_property
  def _shards(self) -> dict[str | None, int]:
    """How many ways each logical axis is sharded."""
    return {None: 1} | {axis: self.size(mesh_axes) for axis, mesh_axes in TABLE.items()}

  def _in_use(self, spec: WeightSpec) -> float:
    """A weight's bytes on one device in all its layers, once all-gathered and cast for use."""
    counts = zip(map(self._shards.__getitem__, spec.axes), spec.shape, strict=True)
    shards = math.prod([count for count, size in counts if size % count == 0])
    return spec.size * itemsize_in_use(spec) / shards

  def _stored(self, spec: WeightSpec) -> float:
    """The bytes that one device stores of a weight."""
    spec = spec.held
    widening = np.dtype(spec.dtype).itemsize / itemsize_in_use(spec)
    return self._in_use(spec) * widening / self.size(_gathered_over(spec))


def _gathered_over(spec: WeightSpec) -> tuple[str, ...]:
  return _storage_axes(spec.axes) if len(spec.shape) > 1 else ()


@functools.cache
def _nodes_spanned(grid: tuple[int, ...], axes: tuple[str, ...], per_node: int | None) -> int:
  """How many nodes a group of devices along `axes` spans. With no `per_node`, a slice is a node.

  `grid` has the size of each mesh axis across slices, and then the size of each within a slice.
  """
  per_slice = math.prod(grid[len(MESH_AXES) :])
  nodes = np.arange(math.prod(grid)).reshape(grid) // min(per_slice, per_node or per_slice)
  group = tuple(slice(None) if axis in axes else 0 for axis in MESH_AXES)
  return len(np.unique(nodes[group * 2]))
