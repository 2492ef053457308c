"""Reads a new checkpoint back from storage, and compares every array with its checksum.

It uses no device, so it runs beside training. The processes share the work, a chunk at a time.
"""

import collections
import itertools
import json
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from paxml_moe.distributed import processes
from paxml_moe.errors import RunError
from paxml_moe.jobs.checkpoint import Checkpoint, DamagedCheckpointError, Record
from paxml_moe.jobs.orbax_library import orbax, orbax_path
from paxml_moe.storage import retries

_READ_AHEAD_BYTES = 1 << 29


def verify(checkpoint: Checkpoint, record: Record) -> None:
  """Raises in process 0 unless the checkpoint matches `record`. Every process must call this."""
  try:
    share: dict[str, int] | str = _checksums_of_share(checkpoint, record)
  except (OSError, ValueError, RunError) as error:  # TensorStore's read errors are ValueErrors.
    share = retries.one_line(error)
  shares = processes.send_to_leader(share)
  if shares and (problem := _problem(record, shares)):
    raise RunError(
      f'{checkpoint.path} was written, but cannot be read back ({problem}). No older checkpoint '
      'was deleted. Check the storage. The same command resumes from the newest good checkpoint.'
    )


def _problem(record: Record, shares: list[Any]) -> str | None:
  if failure := next((share for share in shares if isinstance(share, str)), None):
    return failure
  for item, name in _saved_arrays(record):
    total = sum(share.get(f'{item}/{name}', 0) for share in shares)
    if total % 2**32 != record.arrays[item][name]['checksum']:
      return f'{item}/{name} does not match its checksum'
  return None


def _checksums_of_share(checkpoint: Checkpoint, record: Record) -> dict[str, int]:
  """By array, the sum of the bits in this process's chunks."""
  if processes.is_leader():
    _check_metadata(checkpoint, record)
  else:
    _wait_until_visible(checkpoint)
  chunks = _chunks(checkpoint, record)
  sums: dict[str, int] = collections.Counter()
  share = itertools.islice(chunks, jax.process_index(), None, jax.process_count())
  for key, values in _read_ahead(share):
    sums[key] += int(values.view(f'uint{8 * values.itemsize}').sum(dtype=np.uint32))
  return sums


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
  if checkpoint.read_record().arrays != record.arrays:
    raise DamagedCheckpointError('its record is not the one that was written')
  for item in {item for item, _ in _saved_arrays(record)}:
    json.loads((checkpoint.path / item / '_METADATA').read_bytes())


def _wait_until_visible(checkpoint: Checkpoint) -> None:
  """A network file system may take a minute to show a folder that process 0 has renamed."""
  import tenacity

  policy = retries.policy(str(checkpoint.path), lambda error: isinstance(error, FileNotFoundError))
  tenacity.Retrying(**policy)((checkpoint.path / 'record' / 'metadata').read_bytes)


def _chunks(checkpoint: Checkpoint, record: Record) -> Iterator[tuple[str, Any]]:
  """Each stored chunk, unread, with its array's key. A chunk is at most one device's shard."""
  import tensorstore

  handlers = orbax().type_handlers
  context, opening = handlers.get_ts_context(), {}
  for item, name in _saved_arrays(record):
    folder = orbax_path(checkpoint.path / item)
    place = handlers.ParamInfo(name=name, parent_dir=folder, ts_context=context)
    spec = handlers.get_json_tspec_read(place, use_ocdbt=True)
    opening[f'{item}/{name}'] = tensorstore.open(spec, read=True, context=context)
  for key, future in opening.items():
    array: Any = future.result()
    slices = (
      [slice(start, min(start + step, size)) for start in range(0, size, step)]
      for size, step in zip(array.shape, array.chunk_layout.read_chunk.shape or (), strict=True)
    )
    for index in itertools.product(*slices):
      yield key, array[index]


def _saved_arrays(record: Record) -> list[tuple[str, str]]:
  return [(item, name) for item, names in record.arrays.items() if item != 'base' for name in names]
