"""The folder of an export. Where the processes share it, they take turns with its tensor files."""

import concurrent.futures
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.hf import tensor_files
from paxml_moe.storage import Path, sharing
from paxml_moe.system import processes

_UNFINISHED = 'EXPORT_UNFINISHED'  # Lists the files of an export that is being written.


class ExportFolder:
  """All processes must make one, and write to it."""

  def __init__(self, name: str) -> None:
    self._path = Path.of(name)
    self._mark = self._path / _UNFINISHED
    if processes.from_leader(self._is_taken):
      raise UserError(f'{name} already exists and is not empty. Choose another --output.')

  def write(
    self,
    shards: Mapping[str, Sequence[str]],
    fetch: Callable[[str], np.ndarray],
    others: Mapping[str, bytes],
  ) -> None:
    """First the files of `shards`, with the tensors that they name, and then `others`, in order."""
    processes.from_leader(lambda: self._begin([*shards, *others]))
    writers = jax.process_count() if sharing.first_outsider(self._path) is None else 1
    with concurrent.futures.ThreadPoolExecutor(1, 'export') as thread:
      writing = thread.submit(lambda: None)
      for number, (file, names) in enumerate(shards.items()):
        is_own = number % writers == jax.process_index()
        tensors = {name: tensor for name in names for tensor in [fetch(name)] if is_own}
        processes.together(writing.result if is_own else lambda: None)
        if is_own:
          writing = thread.submit(self._put_tensors, file, tensors)
      processes.together(writing.result)
    processes.from_leader(lambda: self._finish(others))

  def _is_taken(self) -> bool:
    return self._path.is_file() or (bool(self._path.children()) and not self._mark.exists())

  def _begin(self, files: Sequence[str]) -> None:
    listed = self._mark.read_text().split()
    for key in self._path.fs.find(self._path.key):
      if key.removeprefix(f'{self._path.key}/') in listed:
        Path(self._path.fs, key).remove()
    self._put(_UNFINISHED, '\n'.join(files).encode())

  def _finish(self, files: Mapping[str, bytes]) -> None:
    for file, content in files.items():
      self._put(file, content)
    self._mark.remove()

  def _put_tensors(self, file: str, tensors: dict[str, np.ndarray]) -> None:
    self._put(file, tensor_files.serialize(tensors))

  def _put(self, file: str, content: bytes) -> None:
    try:
      (self._path / file).write(content)
    except OSError as error:
      raise UserError(f'Cannot write {file} to {self._path}: {error}') from None
