"""Builds a weight's sharded array in place, from blocks of it that arrive in host memory."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from paxml_moe.kernels.block_formats import BlockFormat, Codes
from paxml_moe.model.weight_names import Shape
from paxml_moe.sharding import boxes, ops
from paxml_moe.sharding.boxes import Box
from paxml_moe.weights import WeightSpec

# A device gets about this many values at a time, and a source should read no more if it can.
BLOCK_SIZE = 1 << 23


class Assembler:
  """One array under construction. Each host keeps only the parts that its devices hold.

  It allocates nothing before the first block, and makes no collective calls.

  Attributes:
    target: The array's shape, dtype and sharding. For a quantized weight, those of its bytes.
    shape: The shape of its values.
    format: The format that it is held in, if it is quantized.
    undivided: The axes that every block must span, which are a quantized weight's inputs.
    initial: An array to overwrite, whose values stay where no block is put. It is used up.
  """

  def __init__(self, target: jax.ShapeDtypeStruct, spec: WeightSpec | None = None) -> None:
    self.target, self.shape, self.format = target, target.shape, spec.quantized if spec else None
    self.undivided = range(0)
    self.initial: jax.Array | None = None
    if spec and spec.matrix and spec.quantized:
      first = spec.matrix[0][0] + (spec.layers is not None)
      self.shape, self.undivided = spec.stacked_shape, range(first, first + len(spec.matrix[0]))

  def put(self, start: Sequence[int], values: np.ndarray) -> None:
    """Stores the block that begins at `start`. Omitted leading axes have size 1."""
    values = values[(None,) * (len(self.shape) - values.ndim) + (...,)]
    start = (*start, *[0] * (values.ndim - len(start)))
    if self.format is None:
      for devices, box, (block,) in self._blocks(start, [values]):
        # Not cast on the device, since some flush denormal numbers to zero.
        self._write(devices, box, block.astype(self.target.dtype, copy=False))
      return
    first, end = self.undivided.start, self.undivided.stop
    columns = values.reshape(*values.shape[:first], -1, *values.shape[end:])
    self._put_columns((*start[:first], 0, *start[end:]), [columns], _quantize)

  def put_codes(self, start: Sequence[int], codes: Codes) -> None:
    """Stores matrices that are in `format` already. The arrays are [..., rows, *outputs]."""
    rank = len(self.target.shape)
    arrays = [array[(None,) * (rank - array.ndim)] for array in codes if array is not None]
    self._put_columns((*start, *[0] * (rank - len(start))), arrays, _repack)

  def readers(self, box: Box) -> set[int]:
    """The processes that need any of the values in this box."""
    first, end = self.undivided.start, self.undivided.stop
    box = self._with_all_rows((*box[: first + 1], *box[end:])) if self.format else box
    (start, stop), (processes, bounds) = _bounds([box])[:, 0], self._all_shards
    return set(processes[((bounds[0] < stop) & (start < bounds[1])).all(-1)].tolist())

  def finish(self) -> jax.Array:
    target, shards = self.target, self._shards
    del self._shards
    if self._is_on_host:
      array = jax.make_array_from_callback(
        target.shape, target.sharding, lambda index: shards[boxes.of(index, target.shape)]
      )
    else:
      array = jax.make_array_from_single_device_arrays(
        target.shape, target.sharding, list(shards.values())
      )
    return array.block_until_ready()

  def _put_columns(self, start: Shape, arrays: list[np.ndarray], pack: Any) -> None:
    for devices, box, blocks in self._blocks(start, arrays):
      # Devices that hold other rows of the same columns get the bytes from the first.
      on_device = jax.device_put(blocks, devices[0])
      self._write(devices, box, pack(on_device, self.format, self.undivided.start))

  def _blocks(
    self, start: Shape, arrays: list[np.ndarray]
  ) -> Iterator[tuple[list[Any], Box, list[np.ndarray]]]:
    """Cuts out what this host needs, as (devices, box in the target, the arrays' parts)."""
    rows = self.undivided[:1]
    given = self._with_all_rows(tuple(map(range, start, map(operator.add, start, arrays[0].shape))))

    def index_of(box: Box) -> list[Any]:
      """The arrays and the target differ in their number of rows, and no block divides those."""
      return [slice(None) if axis in rows else cut for axis, cut in enumerate(boxes.slices(box))]

    for needed, devices in self._needs.items():
      if all(shared := boxes.overlap(needed, given)):
        parts = [array[*index_of(boxes.relative(shared, given)), ...] for array in arrays]
        shape = parts[0].shape
        for index in map(index_of, boxes.tiles(boxes.whole(shape), block_shape(shape, rows))):
          box = tuple(axis[cut] for axis, cut in zip(shared, index, strict=True))
          yield devices, box, [part[*index, ...] for part in parts]

  def _write(self, devices: list[Any], box: Box, block: Any) -> None:
    if self._is_on_host:
      own = self._boxes[devices[0]]
      self._shards[own][boxes.slices(boxes.relative(box, own))] = block
      return
    for device in devices:
      own = self._boxes[device]
      shared = boxes.overlap(own, box)
      part = block if shared == box else block[boxes.slices(boxes.relative(shared, box))]
      start = tuple(axis.start for axis in boxes.relative(shared, own))
      part = jax.device_put(part, device)
      # Waiting for the last block keeps those that are on their way from piling up.
      self._shards[device] = _with_block(self._shards[device].block_until_ready(), part, start)

  def _with_all_rows(self, box: Box) -> Box:
    rows = self.undivided.start
    return (*box[:rows], range(self.target.shape[rows]), *box[rows + 1 :]) if self.format else box

  @functools.cached_property
  def _is_on_host(self) -> bool:
    """A small shard is not worth a compilation, and an offloaded one may not fit its device."""
    sharding = self.target.sharding
    is_small = math.prod(sharding.shard_shape(self.target.shape)) <= BLOCK_SIZE // 8
    return not self.format and (is_small or sharding.memory_kind != 'device')

  @functools.cached_property
  def _boxes(self) -> dict[Any, Box]:
    indices = self.target.sharding.addressable_devices_indices_map(self.target.shape)
    return {device: boxes.of(index, self.target.shape) for device, index in indices.items()}

  @functools.cached_property
  def _needs(self) -> dict[Box, list[Any]]:
    needs = collections.defaultdict(list)
    for device, box in self._boxes.items():
      needs[self._with_all_rows(box)].append(device)
    return needs

  @functools.cached_property
  def _all_shards(self) -> tuple[np.ndarray, np.ndarray]:
    """The process of every device, and the `_bounds` of its shard."""
    indices = self.target.sharding.devices_indices_map(self.target.shape)
    shards = [boxes.of(index, self.target.shape) for index in indices.values()]
    return np.array([device.process_index for device in indices]), _bounds(shards)

  @functools.cached_property
  def _shards(self) -> dict[Any, Any]:
    """The shards so far: NumPy arrays by their box, or else JAX arrays by their device."""
    target, initial, self.initial = self.target, self.initial, None
    if self._is_on_host and initial is None:
      return {box: np.zeros(tuple(map(len, box)), target.dtype) for box in self._needs}
    if initial is None:
      initial = _zeros(
        target.sharding.shard_shape(target.shape), target.dtype, tuple(self._boxes)
      )()
    if self._is_on_host:
      return {self._boxes[one.device]: np.array(one.data) for one in initial.addressable_shards}
    return {one.device: one.data for one in initial.addressable_shards}


def block_shape(shape: Sequence[int], undivided: Sequence[int] = ()) -> list[int]:
  """A block of about `BLOCK_SIZE` values of such an array. The leading axes are divided first."""
  block = list(shape)
  for axis, size in enumerate(shape):
    if axis not in undivided and (parts := -(-math.prod(block) // BLOCK_SIZE)) > 1:
      block[axis] = -(-size // parts)
  return block


@functools.lru_cache(maxsize=256)
def _zeros(shape: Shape, dtype: Any, devices: tuple[Any, ...]) -> Callable[[], jax.Array]:
  """Makes zeros on each of these local devices. The other hosts need not take part."""
  everywhere = NamedSharding(Mesh(devices, 'local'), PartitionSpec())
  return ops.jit_onto(lambda: jnp.zeros(shape, dtype), everywhere)


def _bounds(parts: Sequence[Box]) -> np.ndarray:
  """The starts and the stops of boxes: [2, boxes, axes]."""
  return np.array(
    [[[getattr(axis, end) for axis in box] for box in parts] for end in ('start', 'stop')]
  )


_with_block = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)


def _by_columns(convert: Callable[..., jax.Array]) -> Any:
  """Compiles a method on matrices [..., rows, O] for arrays with any number of output axes."""

  def converted(arrays: list[jax.Array], format: BlockFormat, rows: int) -> jax.Array:
    held = convert(format, *(array.reshape(*array.shape[: rows + 1], -1) for array in arrays))
    return held.reshape(*held.shape[:-1], *arrays[0].shape[rows + 1 :])

  return jax.jit(converted, static_argnums=(1, 2))


_quantize, _repack = _by_columns(BlockFormat.quantize), _by_columns(BlockFormat.repack)
