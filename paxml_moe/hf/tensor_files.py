"""Sharded safetensors files, read one tensor at a time and written one file at a time."""

import json
import math
import posixpath
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from paxml_moe.data import files
from paxml_moe.errors import UserError
from paxml_moe.hf.folder import ModelFolder
from paxml_moe.storage import Path
from paxml_moe.system import processes

_SINGLE_FILE = 'model.safetensors'
_INDEX = 'model.safetensors.index.json'
_SCALE_SUFFIX = '_scale_inv'
_MAX_HEADER_BYTES = 100 << 20
_DTYPES = {
  'F64': np.float64,
  'F32': np.float32,
  'F16': np.float16,
  'BF16': ml_dtypes.bfloat16,
  'F8_E4M3': ml_dtypes.float8_e4m3fn,
  'F8_E5M2': ml_dtypes.float8_e5m2,
  'F8_E8M0': ml_dtypes.float8_e8m0fnu,
  'I64': np.int64,
  'I32': np.int32,
}


class _Entry(NamedTuple):
  file: str
  start: int
  size: int
  dtype: str
  shape: tuple[int, ...]


class TensorReader:
  """The tensors of a folder, with block-scaled fp8 ones multiplied out.

  It maps the files itself, because the library's NumPy reader has no fp8, and copies a tensor whole
  where a host may need a slice of it.

  Each file is downloaded and read by one process, which hands its tensors to the others. So all
  must make a reader, and call `read`, alike.
  """

  def __init__(self, folder: ModelFolder, block_shape: Sequence[int] | None = None) -> None:
    self._block_shape, self._entries = block_shape, dict[str, _Entry]()
    self._own: dict[str, Path] = {}
    if len(set(processes.gather(folder.revision))) > 1:
      raise UserError(f'The processes see different revisions of {folder.name}. Start them again.')
    headers = processes.gather(processes.together(lambda: self._read_own_headers(folder)))
    for file, header in sorted(item for share in headers for item in share.items()):
      for name, (*facts, shape) in header.items():
        if name in self._entries:
          raise UserError(f'The tensor {name} is in both {self._entries[name].file} and {file}.')
        self._entries[name] = _Entry._make([*facts, tuple(shape)])
    scales = {name + _SCALE_SUFFIX for name in self._entries if self.is_quantized(name)}
    self.names = [name for name in self._entries if name not in scales]

  def shape(self, name: str) -> tuple[int, ...]:
    return self._entries[name].shape

  def dtype(self, name: str) -> np.dtype:
    """That of `read(name)`."""
    return np.dtype(np.float32) if self.is_quantized(name) else self._stored_dtype(name)

  def is_quantized(self, name: str) -> bool:
    return self._entries[name].dtype.startswith('F8')

  def read(self, name: str) -> np.ndarray:
    if not self.is_quantized(name):
      return self._stored(name)
    if name + _SCALE_SUFFIX not in self._entries:
      raise UserError(f'The fp8 tensor {name} lacks its scales, {name}{_SCALE_SUFFIX}.')
    values = self._stored(name).astype(np.float32)
    values *= self._scales(name + _SCALE_SUFFIX, values.shape)
    return values

  def _scales(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
    """One for each value of a tensor [..., rows, columns]. The last blocks may be cut short."""
    scales = self._stored(name).astype(np.float32)
    if self._block_shape is None and scales.size == 1:
      return scales.reshape(())
    blocks = (*[1] * (len(shape) - 2), *(self._block_shape or (128, 128)))[-len(shape) :]
    expected = tuple(-(-size // block) for size, block in zip(shape, blocks, strict=True))
    if scales.shape != expected:
      raise UserError(
        f'The tensor {name} has shape {list(scales.shape)}, but blocks of {list(blocks[-2:])} in '
        f'{list(shape)} need {list(expected)}.'
      )
    for axis, (size, block) in enumerate(zip(shape, blocks, strict=True)):
      scales = scales.take(np.arange(size) // block, axis)
    return scales

  def _stored_dtype(self, name: str) -> np.dtype:
    if (dtype := self._entries[name].dtype) not in _DTYPES:
      raise UserError(f'The tensor {name} is {dtype}. We read {", ".join(_DTYPES)}.')
    return np.dtype(_DTYPES[dtype])

  def _stored(self, name: str) -> np.ndarray:
    entry, dtype = self._entries[name], self._stored_dtype(name)
    if entry.size != math.prod(entry.shape) * dtype.itemsize:
      raise UserError(f'{entry.file} is damaged: the size of {name} does not fit its shape.')

    def read() -> Any:
      if (path := self._own.get(entry.file)) is None:
        return None
      if path.is_local:
        return np.memmap(path.key, np.uint8, 'r', entry.start, entry.size)
      return files.read_exactly(path, entry.start, entry.size)

    data = processes.together(read)
    if jax.process_count() > 1:
      data = processes.broadcast(data, entry.size)
    return np.frombuffer(data, dtype).reshape(entry.shape)

  def _read_own_headers(self, folder: ModelFolder) -> dict[str, dict[str, _Entry]]:
    for file in weight_files(folder)[jax.process_index() :: jax.process_count()]:
      self._own[file] = _required(folder, file)
    return {file: _read_header(file, path) for file, path in self._own.items()}


def _read_header(file: str, path: Path) -> dict[str, _Entry]:
  """A file is the header's length in 8 bytes, the header in JSON, and then the data."""
  entries, size = {}, path.size() or 0
  try:
    length = int.from_bytes(path.read_range(0, min(8, size)), 'little')
    header = json.loads(path.read_range(8, max(min(length, _MAX_HEADER_BYTES, size - 8), 0)))
    for name, item in header.items():
      if name != '__metadata__':
        start, end = (8 + length + offset for offset in item['data_offsets'])
        entries[name] = _Entry(file, start, end - start, item['dtype'], tuple(item['shape']))
  except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
    raise UserError(f'{path} is not a safetensors file. Is it a Git LFS pointer?') from None
  if max((entry.start + entry.size for entry in entries.values()), default=0) > size:
    raise UserError(f'{path} is cut short. Download it again.')
  return entries


def weight_files(folder: ModelFolder) -> list[str]:
  """The names of a model's safetensors files. None is downloaded, unless it is the only one."""
  if folder.find(_SINGLE_FILE):
    return [_SINGLE_FILE]
  if (index := folder.read_json(_INDEX)) is None:
    raise UserError(
      f'{folder.name} has no weights: it lacks {_SINGLE_FILE} and {_INDEX}, and pickled .bin files '
      'are never read. For fresh weights, name its config.json, or set HF_WEIGHTS=False.'
    )
  if not isinstance(index.get('weight_map'), dict):
    raise UserError(f'The {_INDEX} of {folder.name} has no weight_map.')
  names = sorted(set(map(str, index['weight_map'].values())))
  for file in () if folder.on_hub else names:
    _required(folder, file)
  return names


def _required(folder: ModelFolder, file: str) -> Path:
  if (path := folder.find(file)) is None:
    raise UserError(f'{folder.name} lacks {file}, which its {_INDEX} lists.')
  return path


def divide(
  sizes: Mapping[str, int], max_file_bytes: int
) -> tuple[dict[str, list[str]], dict[str, bytes]]:
  """For tensors of these sizes, in order: the names in each file, and the index if one is due."""
  groups = list(_group(sizes.items(), max_file_bytes))
  if len(groups) == 1:
    return {_SINGLE_FILE: groups[0]}, {}
  stem, suffix = posixpath.splitext(_SINGLE_FILE)
  shards = {f'{stem}-{n:05}-of-{len(groups):05}{suffix}': one for n, one in enumerate(groups, 1)}
  weight_map = {name: file for file, names in shards.items() for name in names}
  index = {'metadata': {'total_size': sum(sizes.values())}, 'weight_map': weight_map}
  return shards, {_INDEX: json.dumps(index, indent=2).encode()}


def serialize(tensors: dict[str, np.ndarray]) -> bytes:
  import safetensors.numpy

  return safetensors.numpy.save(tensors, {'format': 'pt'})


def _group(sizes: Iterable[tuple[str, int]], limit: int) -> Iterator[list[str]]:
  names: list[str] = []
  total = 0
  for name, size in sizes:
    if names and total + size > limit:
      yield names
      names, total = [], 0
    names.append(name)
    total += size
  yield names
