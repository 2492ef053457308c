"""Moves a checkpoint's arrays between storage and the devices, in chunks of about 32 MiB.

Orbax's own reader and writer move whole shards, and all of them at once. On one GPU a shard is a
whole stacked array, which may be larger than the host's memory. The files are in Orbax's format.
"""

import collections
import functools
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from paxml_moe.distributed import processes
from paxml_moe.hardware import host
from paxml_moe.jobs.orbax_library import orbax, orbax_path
from paxml_moe.model.assembling import Assembler
from paxml_moe.model.weight_names import Shape
from paxml_moe.sharding import boxes
from paxml_moe.sharding.boxes import Box
from paxml_moe.storage import Path

T = TypeVar('T')

_CHUNK_BYTES = 1 << 25


def open_stored(folder: Path, names: Iterable[str]) -> dict[str, Any]:
  """The TensorStore of each of these arrays in a checkpoint's item. No values are read."""
  import tensorstore

  handlers = orbax().type_handlers
  context, opening = handlers.get_ts_context(), {}
  for name in names:
    place = handlers.ParamInfo(name=name, parent_dir=orbax_path(folder), ts_context=context)
    spec = handlers.get_json_tspec_read(place, use_ocdbt=True)
    opening[name] = tensorstore.open(spec, read=True, context=context)
  return {name: future.result() for name, future in opening.items()}


def stored_chunks(store: Any) -> Iterator[Box]:
  return boxes.tiles(boxes.whole(store.shape), _stored_chunk_shape(store))


def read_boxes(
  wanted: Iterable[tuple[T, Any, Box]], folder: Path, largest_chunk: int = 0
) -> Iterator[tuple[T, Box, np.ndarray]]:
  """For each (label, store, box of whole chunks), yields (label, box, values). It reads ahead."""

  def start(label: T, store: Any, box: Box) -> tuple[T, Box, Any]:
    return label, box, store[boxes.slices(box)].read()

  sized = (
    (math.prod(map(len, box)) * store.dtype.numpy_dtype.itemsize, (label, store, box))
    for label, store, box in wanted
  )
  for label, box, reading in _started_ahead(start, sized, _bytes_in_flight(folder, largest_chunk)):
    yield label, box, reading.result()
    del reading  # It would hold this chunk while the next is read.


class Route(NamedTuple):
  """Where a stored array goes: whole, or each stored layer in `layers` to the index it maps to."""

  assembler: Assembler
  layers: Mapping[int, int] | None = None

  def parts(self, box: Box) -> Iterator[tuple[Box, slice | EllipsisType]]:
    """The boxes in the assembler that a stored box fills, each with its part of the values."""
    if self.layers is None:
      yield box, ...
      return
    for at, layer in enumerate(box[0]):
      if (to := self.layers.get(layer)) is not None:
        yield (range(to, to + 1), *box[1:]), slice(at, at + 1)


def read(folder: Path, routes: Mapping[str, Sequence[Route]]) -> list[tuple[str, list[int], int]]:
  """Sends the stored arrays along their routes. Each process reads only the chunks that it needs.

  Returns (name, processes, checksum) for the part of each array that just those processes read.
  """
  stores, own = open_stored(folder, routes), jax.process_index()

  def wanted() -> Iterator[tuple[Any, Any, Box]]:
    # The largest come first, while there is most room: releases up to 0.2.0 wrote chunks of 2 GiB.
    for name, store in sorted(stores.items(), key=lambda item: -item[1].size):
      shape = list(_stored_chunk_shape(store))
      for axis in (axis for route in routes[name] for axis in route.assembler.undivided):
        shape[axis] = store.shape[axis]
      for number, box in enumerate(boxes.tiles(boxes.whole(store.shape), shape)):
        needs = (one.assembler.readers(part) for one in routes[name] for part, _ in one.parts(box))
        # A layer that is left out still counts towards the checksum.
        readers = set[int]().union(*needs) or {number % jax.process_count()}
        if own in readers:
          yield (name, *sorted(readers)), store, box

  sums, largest_chunk = collections.Counter[Any](), max(map(_stored_chunk_bytes, stores.values()))
  for key, box, values in read_boxes(wanted(), folder, largest_chunk):
    sums[key] += host_checksum(values)
    for route in routes[key[0]]:
      for part, index in route.parts(box):
        route.assembler.put([axis.start for axis in part], values[index])
    del values  # It would be held while the next is read.
  return [(name, readers, total) for (name, *readers), total in sums.items()]


def host_checksum(values: np.ndarray) -> int:
  """The checksum of part of an array. Those of its parts add up to the array's, modulo 2**32."""
  return int(values.view(f'uint{8 * values.itemsize}').sum(dtype=np.uint32))


class Writer:
  """Writes arrays for Orbax, and waits only for those chunks that the host has no room to keep.

  Attributes:
    room: How many more bytes the current save may copy to the host, to write them later.
    waited: How many bytes of the current save were written while its caller waited.
  """

  def __init__(self, folder: Path) -> None:
    self._folder, self.room, self.waited = folder, 0, 0

  def begin(self, room: int) -> None:
    self.room, self.waited = room, 0

  def as_registry(self) -> Any:
    """The `type_handler_registry` with which a `PyTreeCheckpointHandler` uses this writer."""
    ocp, start = orbax(), self._start

    async def finish(rest: Callable[[], None]) -> None:
      rest()

    class Handler(ocp.type_handlers.ArrayHandler):  # type: ignore[name-defined]
      def typestr(self) -> str:
        return 'np.ndarray'  # No sharding is stored, so Orbax alone restores NumPy arrays.

      async def serialize(self, values: Any, infos: Any, args: Any = None) -> list[Any]:
        return [ocp.future.CommitFutureAwaitingContractedSignals(finish(start(values, infos)))]

    return ocp.type_handlers.create_type_handler_registry((jax.Array, Handler()))

  def _start(self, arrays: Sequence[jax.Array], infos: Sequence[Any]) -> Callable[[], None]:
    """Gets this process's chunks off the devices. The returned function completes the write."""
    opening = list(map(_create, arrays, infos))
    kept: collections.deque[tuple[int, Box, np.ndarray]] = collections.deque()

    def overflow() -> Iterator[tuple[int, Box, np.ndarray]]:
      for number, box, values in _to_host(arrays):
        if values.nbytes <= self.room:
          self.room -= values.nbytes
          kept.append((number, box, values))
        else:
          self.waited += values.nbytes
          yield number, box, values

    def start_writing(number: int, box: Box, values: np.ndarray) -> Any:
      store = opening[number].result()
      return store[boxes.slices(box)].write(values, can_reference_source_data_indefinitely=True)

    def write(chunks: Iterable[tuple[int, Box, np.ndarray]]) -> None:
      sized = ((chunk[2].nbytes, chunk) for chunk in chunks)
      for writing in _started_ahead(start_writing, sized, _bytes_in_flight(self._folder)):
        writing.result()

    def complete() -> None:
      write(kept.popleft() for _ in range(len(kept)))  # Each is freed once it is written.
      for future in opening:
        future.result()

    write(overflow())
    return complete


def _create(array: jax.Array, info: Any) -> Any:
  """A future of the array's TensorStore. Process 0 writes its metadata."""
  import tensorstore

  spec = orbax().type_handlers.get_json_tspec_write(
    info,
    use_ocdbt=True,
    global_shape=array.shape,
    local_shape=_chunk_shape(array),
    dtype=array.dtype,
    process_index=jax.process_index(),
  )
  mode: Any = {'create': True} if processes.is_leader() else {'assume_metadata': True}
  return tensorstore.open(spec, open=True, context=info.ts_context, **mode)


def _to_host(arrays: Sequence[jax.Array]) -> Iterator[tuple[int, Box, np.ndarray]]:
  """Yields (array's number, box, values) for each chunk that this process has to write."""

  def start(number: int, box: Box, shard: Any, inside: Box) -> tuple[int, Box, Any]:
    if isinstance(shard, np.ndarray):
      return number, box, np.asarray(shard[boxes.slices(inside)])
    if (shape := tuple(map(len, inside))) == shard.shape:
      chunk = _alias(shard)
    else:
      chunk = _chunk_of(shard, tuple(axis.start for axis in inside), shape)
    chunk.copy_to_host_async()
    return number, box, chunk

  def chunks() -> Iterator[tuple[int, tuple[int, Box, Any, Box]]]:
    for number, array in enumerate(arrays):
      shape = _chunk_shape(array)
      replicas = array.sharding.num_devices * math.prod(array.sharding.shard_shape(array.shape))
      replicas //= array.size
      shares = []
      for shard in array.addressable_shards:
        whole, data = boxes.of(shard.index, array.shape), shard.data
        # The devices that hold the same shard take its chunks in turn.
        own = list(boxes.tiles(whole, shape))[(shard.replica_id + number) % replicas :: replicas]
        if own and array.sharding.memory_kind != 'device':
          data = np.asarray(_alias(data))
        shares.append([(number, box, data, boxes.relative(box, whole)) for box in own])
      # Alternate between the devices, so that they all copy at once.
      for chunk in filter(None, itertools.chain(*itertools.zip_longest(*shares))):
        yield math.prod(shape) * array.itemsize, chunk

  ahead = 4 * jax.local_device_count() * _CHUNK_BYTES
  for number, box, chunk in _started_ahead(start, chunks(), ahead):
    yield number, box, np.asarray(chunk)


def _alias(shard: jax.Array) -> jax.Array:
  """Another array on the same buffer. An array keeps its host copy for as long as it lives."""
  return jax.make_array_from_single_device_arrays(shard.shape, shard.sharding, [shard])


_chunk_of = jax.jit(jax.lax.dynamic_slice, static_argnums=2)


def _bytes_in_flight(folder: Path, largest_chunk: int = 0) -> int:
  """How much to read or write at once: enough for every core, and to hide a bucket's latency."""
  useful = (
    (os.cpu_count() or 1) * (8 if folder.is_in_bucket else 1) * max(largest_chunk, _CHUNK_BYTES)
  )
  return max(min(useful, host.available_memory_bytes() // 32), 8 * _CHUNK_BYTES)


def _started_ahead(
  start: Callable[..., T], sized_arguments: Iterable[tuple[int, tuple[Any, ...]]], limit: int
) -> Iterator[T]:
  """Yields each `start(*arguments)`, after starting as many more as fit in a total size `limit`."""
  started: collections.deque[tuple[int, T]] = collections.deque()
  total = 0
  for size, arguments in sized_arguments:
    while started and total + size > limit:
      total -= started[0][0]
      yield started.popleft()[1]
    started.append((size, start(*arguments)))
    total += size
  while started:
    yield started.popleft()[1]


def _chunk_shape(array: jax.Array) -> Shape:
  return _divided(array.sharding.shard_shape(array.shape), max(_CHUNK_BYTES // array.itemsize, 1))


@functools.cache
def _divided(shard: Shape, elements: int) -> Shape:
  """Divides a shard evenly into chunks of about this many elements, leading axes first."""
  shape = list(shard)
  for axis, size in enumerate(shard):
    wanted = min(-(-math.prod(shape) // elements), size)
    shape[axis] //= max(parts for parts in range(1, wanted + 1) if size % parts == 0)
  return tuple(shape)


def _stored_chunk_shape(store: Any) -> Shape:
  return tuple(store.chunk_layout.read_chunk.shape or ())


def _stored_chunk_bytes(store: Any) -> int:
  return math.prod(_stored_chunk_shape(store)) * store.dtype.numpy_dtype.itemsize
