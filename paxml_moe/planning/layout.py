"""One way to spread a workload over devices, and what each device then holds and does."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paxml_moe.compilation import estimate
from paxml_moe.compilation.estimate import Transfer
from paxml_moe.hardware.chips import Chip, Gpu, Tpu
from paxml_moe.kernels.experts.layout import WIDTH_UNIT
from paxml_moe.planning.workload import Workload, itemsize_in_use
from paxml_moe.sharding.axes import MESH_AXES, TABLE
from paxml_moe.sharding.storage import storage_axes
from paxml_moe.weights import WeightSpec

_LIVE_COPIES = 3  # Of a matmul's result in a block: itself, its activation and its gradient.
_LOGIT_BYTES = 3 * 4 * 2**25  # The same for one slice of the vocabulary.
_TOKEN_EXCHANGES = 4  # To the experts and back, in both passes. Remat adds one.


class Memory(NamedTuple):
  """Bytes on one device."""

  weights: float
  optimizer: float
  gradients: float
  saved_activations: float
  one_block: float  # Its gathered weights, their gradients, and its activations.


@dataclasses.dataclass(frozen=True)
class Layout:
  """A workload on a mesh.

  Attributes:
    sizes: Of every mesh axis, over all slices.
    dispatch: None for a model with no experts.
    slices: The part of each axis's size that lies across slices. A missing one is 1.
  """

  workload: Workload
  sizes: Mapping[str, int]
  accumulation_steps: int = 1
  zero1: bool = False
  dispatch: str | None = None
  slices: Mapping[str, int] = dataclasses.field(default_factory=dict)

  @property
  def memory(self) -> Memory:
    work, weights = self.workload, self.workload.blueprint.weights
    stored = {path: spec.size / self._stored_shards(spec) for path, spec in weights.items()}
    wide = {path: size * np.dtype(weights[path].dtype).itemsize for path, size in stored.items()}
    narrow = {path: size * itemsize_in_use(weights[path]) for path, size in stored.items()}
    gradients = narrow if self.accumulation_steps == 1 else wide
    optimizer = work.optimizer_share * sum(wide[path] for path in work.trained)
    return Memory(
      sum(wide.values()),
      optimizer / (self.sizes['data'] if self.zero1 else 1),
      sum(gradients[path] for path in work.trained),
      work.saved_bytes_per_row * self._tokens / self.accumulation_steps / work.seq_len,
      max(map(self._block_bytes, work.blocks), default=0) + _LOGIT_BYTES,
    )

  def step_seconds(self, chip: Chip) -> float:
    work, memory = self.workload, self.memory
    forward = work.blueprint.flops_per_row * work.rows
    in_weights = 2 * work.blueprint.active_parameters * work.rows * work.seq_len
    # The last piece of a split row has nearly twice the mean attention to do.
    forward += max(forward - in_weights, 0) * (1 - 1 / self.sizes['context'])
    flops = (3 + work.recomputes) * forward / math.prod(self.sizes.values())
    # With few tokens for each weight, matmuls wait for the weights.
    in_use = sum(spec.size * self._bytes_in_use(spec) for spec in work.blueprint.weights.values())
    reading = (3 + work.recomputes) * self.accumulation_steps * in_use
    flops = max(flops, reading / chip.hbm_bytes_per_second * chip.flops_per_second)
    moved = 2 * (memory.weights + memory.optimizer + self.accumulation_steps * memory.gradients)
    if self.dispatch == 'ring' and isinstance(chip, Tpu):
      # It lays the gathered tokens out again around each exchange.
      moved += 2 * self._exchanged_token_bytes * self.sizes['expert']
    transfers = [*self._weight_transfers(memory), *self._token_transfers(chip)]
    return estimate.step_seconds(chip, flops, moved, transfers)

  @property
  def _tokens(self) -> float:
    """On one device in one step."""
    return self.workload.rows * self.workload.seq_len / self._size(TABLE['batch'] + TABLE['length'])

  @property
  def _exchanged_token_bytes(self) -> float:
    """Of a device's own tokens, once for each exchange with the experts in a step."""
    work = self.workload
    exchanges = (_TOKEN_EXCHANGES + work.recomputes) * len(work.blueprint.route_slots)
    return exchanges * self._tokens * work.token_bytes

  def _size(self, mesh_axes: Sequence[str]) -> int:
    return math.prod(self.sizes[axis] for axis in mesh_axes)

  def _used_shards(self, spec: WeightSpec) -> int:
    named = (pair for pair in zip(spec.axes, spec.shape, strict=True) if pair[0])
    shards = ((self._size(TABLE[str(axis)]), size) for axis, size in named)
    return math.prod(count for count, size in shards if size % count == 0)

  def _stored_shards(self, spec: WeightSpec) -> int:
    return self._used_shards(spec) * self._size(_spread_over(spec))

  def _bytes_in_use(self, spec: WeightSpec) -> float:
    """On one device, for each number of the weight."""
    return itemsize_in_use(spec) / self._used_shards(spec)

  def _block_bytes(self, block: Sequence[WeightSpec]) -> float:
    gathered = sum(math.prod(spec.shape) * self._bytes_in_use(spec) for spec in block)
    per_token = sum(
      spec.active_share * math.prod(spec.shape) / fan_in * itemsize_in_use(spec)
      for spec in block
      if spec.matrix
      for fan_in in [math.prod(spec.shape[dim] for dim in spec.matrix[0])]
    )
    per_token *= _LIVE_COPIES / self.sizes['tensor']
    if self.dispatch in ('ring', 'ring_3d') and any('experts' in spec.axes for spec in block):
      per_token += 2 * self.sizes['expert'] * self.workload.token_bytes
    return 2 * gathered + per_token * self._tokens / self.accumulation_steps

  def _transfer(self, size: float, axes: Sequence[str], overlapped: bool = False) -> Transfer:
    """Of this many bytes, to the devices along these mesh axes."""
    sizes = tuple((self.slices.get(axis, 1), self.sizes[axis]) for axis in MESH_AXES)
    return Transfer(size, self._size(axes), overlapped, _nodes_spanned(sizes, tuple(axes)))

  def _weight_transfers(self, memory: Memory) -> Iterator[Transfer]:
    for path, spec in self.workload.blueprint.weights.items():
      axes = _spread_over(spec)
      once = spec.size * self._bytes_in_use(spec) * (1 - 1 / self._size(axes))
      once *= self.accumulation_steps
      yield self._transfer(2 * once, axes, overlapped=True)
      yield self._transfer(once * (path in self.workload.trained), axes)
    result = memory.weights if self.zero1 else memory.gradients
    yield self._transfer((memory.gradients + result) * (1 - 1 / self.sizes['data']), ['data'])

  def _token_transfers(self, chip: Chip) -> Iterator[Transfer]:
    work, passes = self.workload, 2 + self.workload.recomputes
    tensor, context, expert = (self.sizes[axis] for axis in ('tensor', 'context', 'expert'))
    in_layers = passes * work.num_layers * self._tokens * work.token_bytes
    # Both halves of a block end in an all-reduce. Keys and values are taken as one token's width.
    yield self._transfer(2 * 2 * in_layers * (1 - 1 / tensor), ['tensor'])
    yield self._transfer(in_layers * (context - 1) / tensor, ['context'])
    if (routes := work.blueprint.limits.routes) is None:
      return
    is_all_to_all = self.dispatch == 'all_to_all'
    if is_all_to_all:
      copies = routes.top_k * (1 - 1 / expert) * estimate.mean_hops(chip, expert)
    else:
      copies = expert - 1
    if self.dispatch != 'ring' and isinstance(chip, Tpu):
      copies *= 1 + (-work.width % WIDTH_UNIT) / work.width
    tokens = self._transfer(copies * self._exchanged_token_bytes, ['expert'])
    yield tokens._replace(is_all_to_all=is_all_to_all)


def _spread_over(spec: WeightSpec) -> tuple[str, ...]:
  return storage_axes(spec.axes) if len(spec.shape) > 1 else ()


@functools.cache
def _nodes_spanned(sizes: tuple[tuple[int, int], ...], axes: tuple[str, ...]) -> int:
  """By a group along `axes`, if the devices are GPUs. `sizes` has each axis's (slices, size)."""
  across, within = [count for count, _ in sizes], [size // count for count, size in sizes]
  per_slice = math.prod(within)
  nodes = np.arange(per_slice * math.prod(across)) // min(per_slice, Gpu.per_node)
  group = tuple(slice(None) if axis in axes else 0 for axis in MESH_AXES)
  return len(np.unique(nodes.reshape(*across, *within)[group * 2]))
