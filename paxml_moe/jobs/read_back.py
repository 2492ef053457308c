"""Reads a new checkpoint back from storage, and compares every array with its checksum.

It uses no device, so it runs beside training. The processes share the work, a chunk at a time.
"""

import collections
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from paxml_moe.distributed import processes
from paxml_moe.errors import RunError, one_line
from paxml_moe.jobs.checkpoint import Checkpoint, Record
from paxml_moe.jobs.orbax_library import orbax, orbax_path
from paxml_moe.storage import retries

_READ_AHEAD_BYTES = 1 << 29


def verify(checkpoint: Checkpoint, record: Record) -> None:
  """Raises in process 0 unless the checkpoint matches `record`. Every process must call this."""
  checksums = {
    f'{item}/{name}': entry['checksum']
    for item, entries in record.arrays.items()
    if item != 'base'
    for name, entry in entries.items()
  }
  sums, failure = collections.Counter[str](), None
  try:
    _check_metadata(checkpoint, record)
    chunks = _chunks(checkpoint, checksums)
    share = itertools.islice(chunks, jax.process_index(), None, jax.process_count())
    for key, values in _read_ahead(share):
      sums[key] += int(values.view(f'uint{8 * values.itemsize}').sum(dtype=np.uint32))
  except (OSError, ValueError, RunError) as error:  # TensorStore's read errors are ValueErrors.
    failure = one_line(error)
  if not (shares := processes.send_to_leader((sums, failure))):
    return
  problems = [failure for _, failure in shares if failure] or [
    f'{key} does not match its checksum'
    for key, checksum in checksums.items()
    if sum(sums.get(key, 0) for sums, _ in shares) % 2**32 != checksum
  ]
  if problems:
    raise RunError(
      f'{checkpoint.path} was written, but cannot be read back ({problems[0]}). No older '
      'checkpoint was deleted. Check the storage. The same command resumes from the last good one.'
    )


def _read_ahead(chunks: Iterator[tuple[str, Any]]) -> Iterator[tuple[str, np.ndarray]]:
  """Reads several chunks at once, to hide a bucket's latency. Memory use is bounded."""
  reading: collections.deque[tuple[str, Any, int]] = collections.deque()
  in_flight = 0
  for key, chunk in chunks:
    size = chunk.size * chunk.dtype.numpy_dtype.itemsize
    while reading and in_flight + size > _READ_AHEAD_BYTES:
      done, future, freed = reading.popleft()
      yield done, future.result()
      in_flight -= freed
    reading.append((key, chunk.read(), size))
    in_flight += size
  yield from ((key, future.result()) for key, future, _ in reading)


def _check_metadata(checkpoint: Checkpoint, record: Record) -> None:
  """Process 0 reads the files that hold no array. The others wait until they see the folder."""
  import tenacity

  path = checkpoint.path
  if not processes.is_leader():
    # A network file system may take a minute to show a folder that process 0 has renamed.
    policy = retries.policy(str(path), lambda error: isinstance(error, FileNotFoundError))
    tenacity.Retrying(**policy)((path / 'record' / 'metadata').read_bytes)
    return
  if (found := checkpoint.read_record()) is None or found.arrays != record.arrays:
    raise RunError('its record is not the one that was written')
  for item, entries in record.arrays.items():
    if entries and item != 'base':
      json.loads((path / item / '_METADATA').read_bytes())


def _chunks(checkpoint: Checkpoint, keys: Iterable[str]) -> Iterator[tuple[str, Any]]:
  """Each stored chunk, unread, with its array's `item/name`. It is at most one device's shard."""
  import tensorstore

  handlers = orbax().type_handlers
  context, opening = handlers.get_ts_context(), {}
  for key in keys:
    item, name = key.split('/', 1)
    folder = orbax_path(checkpoint.path / item)
    place = handlers.ParamInfo(name=name, parent_dir=folder, ts_context=context)
    spec = handlers.get_json_tspec_read(place, use_ocdbt=True)
    opening[key] = tensorstore.open(spec, read=True, context=context)
  for key, future in opening.items():
    array: Any = future.result()
    slices = (
      [slice(start, min(start + step, size)) for start in range(0, size, step)]
      for size, step in zip(array.shape, array.chunk_layout.read_chunk.shape or (), strict=True)
    )
    for index in itertools.product(*slices):
      yield key, array[index]
