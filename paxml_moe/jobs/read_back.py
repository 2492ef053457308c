"""Reads a new checkpoint back from storage, and compares every array with its checksum.

It uses no device, so it runs beside training. The processes share the work, a chunk at a time.
"""

import collections
import itertools
import json

import jax

from paxml_moe.distributed import processes
from paxml_moe.errors import RunError, one_line
from paxml_moe.jobs import array_chunks
from paxml_moe.jobs.checkpoint import Checkpoint, Record
from paxml_moe.storage import retries


def verify(checkpoint: Checkpoint, record: Record) -> None:
  """Raises in process 0 unless the checkpoint matches `record`. Every process must call this."""
  saved = {item: entries for item, entries in record.arrays.items() if item != 'base'}
  checksums = {
    f'{item}/{name}': entry['checksum']
    for item, entries in saved.items()
    for name, entry in entries.items()
  }
  sums, failure = collections.Counter[str](), None
  try:
    _check_metadata(checkpoint, record)
    chunks = (
      (f'{item}/{name}', store, box)
      for item, entries in saved.items()
      for name, store in array_chunks.open_stored(checkpoint.path / item, entries).items()
      for box in array_chunks.stored_chunks(store)
    )
    share = itertools.islice(chunks, jax.process_index(), None, jax.process_count())
    for key, _, values in array_chunks.read_boxes(share, checkpoint.path):
      sums[key] += array_chunks.host_checksum(values)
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
