"""Sharded safetensors files, read one tensor at a time and written one file at a time."""

import dataclasses
import json
import math
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.hf.folder import ModelFolder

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


@dataclasses.dataclass(frozen=True)
class _Entry:
  path: str
  start: int
  size: int
  dtype: str
  shape: tuple[int, ...]


class TensorReader:
  """The tensors of a folder, with block-scaled fp8 ones multiplied out.

  It maps the files itself, because the library's NumPy reader has no fp8, and copies a tensor whole
  where a host may need a slice of it.
  """

  def __init__(self, folder: ModelFolder, block_shape: Sequence[int] | None = None) -> None:
    self._fs, self._block_shape = folder.fs, block_shape
    self._entries: dict[str, _Entry] = {}
    for path in weight_files(folder):
      for name, entry in self._read_header(path).items():
        if name in self._entries:
          raise UserError(f'The tensor {name} is in both {self._entries[name].path} and {path}.')
        self._entries[name] = entry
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
    """Where it can, a view of the file, so that only the parts that are used are read."""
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
      raise UserError(f'{entry.path} is damaged: the size of {name} does not fit its shape.')
    if 'file' in self._fs.protocol:
      data: Any = np.memmap(entry.path, np.uint8, 'r', entry.start, entry.size)
    else:
      data = self._fs.cat_file(entry.path, entry.start, entry.start + entry.size)
    return np.frombuffer(data, dtype).reshape(entry.shape)

  def _read_header(self, path: str) -> dict[str, _Entry]:
    """A file is the header's length in 8 bytes, the header in JSON, and then the data."""
    entries = {}
    try:
      length = int.from_bytes(self._fs.cat_file(path, 0, 8), 'little')
      header = json.loads(self._fs.cat_file(path, 8, 8 + min(length, _MAX_HEADER_BYTES)))
      for name, item in header.items():
        if name != '__metadata__':
          start, end = (8 + length + offset for offset in item['data_offsets'])
          entries[name] = _Entry(path, start, end - start, item['dtype'], tuple(item['shape']))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
      raise UserError(f'{path} is not a safetensors file. Is it a Git LFS pointer?') from None
    if max((entry.start + entry.size for entry in entries.values()), default=0) > self._fs.size(
      path
    ):
      raise UserError(f'{path} is cut short. Download it again.')
    return entries


def weight_files(folder: ModelFolder) -> list[str]:
  """The paths of a model's safetensors files."""
  if path := folder.find(_SINGLE_FILE):
    return [path]
  if (index := folder.read_json(_INDEX)) is None:
    raise UserError(
      f'{folder.name} has no weights: it lacks {_SINGLE_FILE} and {_INDEX}, and pickled .bin files '
      'are never read. For fresh weights, name its config.json, or set HF_WEIGHTS=False.'
    )
  if not isinstance(index.get('weight_map'), dict):
    raise UserError(f'The {_INDEX} of {folder.name} has no weight_map.')
  paths = []
  for file in sorted(set(map(str, index['weight_map'].values()))):
    if (path := folder.find(file)) is None:
      raise UserError(f'{folder.name} lacks {file}, which its {_INDEX} lists.')
    paths.append(path)
  return paths


def serialize(
  sizes: Mapping[str, int], fetch: Callable[[str], np.ndarray], max_file_bytes: int
) -> Iterator[tuple[str, bytes]]:
  """The name and content of each file for tensors of these sizes, fetched in order."""
  import safetensors.numpy

  shards = list(_group(sizes.items(), max_file_bytes))
  stem, suffix = posixpath.splitext(_SINGLE_FILE)
  weight_map: dict[str, str] = {}
  for number, names in enumerate(shards, 1):
    file = f'{stem}-{number:05}-of-{len(shards):05}{suffix}' if len(shards) > 1 else _SINGLE_FILE
    yield file, safetensors.numpy.save({name: fetch(name) for name in names}, {'format': 'pt'})
    weight_map |= dict.fromkeys(names, file)
  if len(shards) > 1:
    index = {'metadata': {'total_size': sum(sizes.values())}, 'weight_map': weight_map}
    yield _INDEX, json.dumps(index, indent=2).encode()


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
