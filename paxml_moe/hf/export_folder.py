"""Writes an export's files. Processes that share the folder write the tensor files in parallel."""

import concurrent.futures
import errno
from collections.abc import Iterable, Iterator, Mapping, Sequence

import jax
import numpy as np

from paxml_moe.distributed import processes
from paxml_moe.errors import RunError, UserError
from paxml_moe.hf.tensor_files import Tensor, serialize
from paxml_moe.storage import Path, sharing

_UNFINISHED = 'EXPORT_UNFINISHED'  # A file that lists an export's files until all are written.


class ExportFolder:
  """An export's output folder. All processes must create this object and call `write`."""

  def __init__(self, name: str) -> None:
    self._path = Path.of(name)
    self._mark = self._path / _UNFINISHED
    if processes.from_leader(self._is_taken):
      raise UserError(f'{name} already exists and is not empty. Choose another --output.')

  def write(self, shards: Mapping[str, Mapping[str, Tensor]], others: Mapping[str, bytes]) -> None:
    """Writes the safetensors files in `shards`, and then the files in `others`, in order."""
    processes.from_leader(lambda: self._begin([*shards, *others]))
    if jax.process_count() > 1:
      self._write_round_robin(shards)
    else:
      for file, tensors in shards.items():
        self._put(file, serialize(tensors, _blocks(tensors)))
    processes.from_leader(lambda: self._finish(others))

  def _write_round_robin(self, shards: Mapping[str, Mapping[str, Tensor]]) -> None:
    """Assigns files to hosts round-robin, or all to host 0 if the folder is not shared.

    Every host takes part in gathering every tensor. So a host buffers its file in memory and writes
    it in a thread, while the gathers for the next files continue.
    """
    writers = jax.process_count() if sharing.first_outsider(self._path) is None else 1
    with concurrent.futures.ThreadPoolExecutor(1, 'export') as thread:
      writing = thread.submit(lambda: None)
      for number, (file, tensors) in enumerate(shards.items()):
        is_own = number % writers == jax.process_index()
        values = [block for block in _blocks(tensors) if is_own]
        processes.together(writing.result if is_own else lambda: None)
        if is_own:
          writing = thread.submit(self._put, file, serialize(tensors, values))
      processes.together(writing.result)

  def _is_taken(self) -> bool:
    return self._path.is_file() or (bool(self._path.children()) and not self._mark.exists())

  def _begin(self, files: Sequence[str]) -> None:
    """Removes what an interrupted export left, and marks this one as unfinished."""
    listed = self._mark.read_text().split()
    for key in self._path.fs.find(self._path.key):
      if key.removeprefix(f'{self._path.key}/') in listed:
        Path(self._path.fs, key).remove()
    self._put(_UNFINISHED, ['\n'.join(files).encode()])

  def _finish(self, files: Mapping[str, bytes]) -> None:
    for file, content in files.items():
      self._put(file, [content])
    self._mark.remove()

  def _put(self, file: str, chunks: Iterable[bytes | memoryview]) -> None:
    try:
      (self._path / file).write_chunks(chunks)
    except OSError as error:
      kind = RunError if error.errno in (errno.ENOSPC, errno.EDQUOT) else UserError
      raise kind(f'Cannot write {file} to {self._path}: {error}') from None


def _blocks(tensors: Mapping[str, Tensor]) -> Iterator[np.ndarray]:
  for tensor in tensors.values():
    yield from tensor.blocks()
