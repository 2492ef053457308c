"""Reads and writes sharded safetensors files, one tensor at a time.

The safetensors library is not used. It cannot read a byte range from a bucket, its NumPy reader has
no fp8, and its writer needs all of a file's tensors in memory at once.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from paxml_moe.data import files
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.hf.folder import ModelFolder
from paxml_moe.hf.quantized import Quantization
from paxml_moe.storage import Path

_SINGLE_FILE = 'model.safetensors'
_INDEX = 'model.safetensors.index.json'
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
  'I8': np.int8,
  'U8': np.uint8,
}


class Tensor(NamedTuple):
  """A tensor to be written. Its values are not in memory until `fetch` is called."""

  shape: tuple[int, ...]
  dtype: np.dtype
  fetch: Callable[[], np.ndarray]

  @property
  def size(self) -> int:
    return math.prod(self.shape) * self.dtype.itemsize


class _Entry(NamedTuple):
  file: str
  start: int
  size: int
  dtype: str
  shape: tuple[int, ...]


class TensorReader:
  """Reads a folder's tensors, and dequantizes those that are quantized.

  Each file is downloaded and read by one process, which broadcasts its tensors to the others. So
  all processes must create the reader and call `read` in the same order. `files` restricts it to
  some of the folder's safetensors files.
  """

  def __init__(
    self, folder: ModelFolder, quantization: Quantization, files: Sequence[str] | None = None
  ) -> None:
    self._entries, self._files = dict[str, _Entry](), files
    self._own: dict[str, Path] = {}
    if len(set(processes.gather(folder.revision))) > 1:
      raise UserError(f'The processes see different revisions of {folder.name}. Start them again.')
    headers = processes.gather(processes.together(lambda: self._read_own_headers(folder)))
    for file, header in sorted(item for share in headers for item in share.items()):
      for name, (*facts, shape) in header.items():
        if name in self._entries:
          raise UserError(f'The tensor {name} is in both {self._entries[name].file} and {file}.')
        self._entries[name] = _Entry._make([*facts, tuple(shape)])
    kinds = {name: (entry.dtype, entry.shape) for name, entry in self._entries.items()}
    self._quantized = quantization.find(kinds)
    parts = {part for tensor in self._quantized.values() for part in tensor.parts}
    plain = [name for name in self._entries if name not in parts]
    if twice := self._quantized.keys() & plain:
      raise UserError(f'{folder.name} has the tensor {min(twice)} both plain and quantized.')
    self.names = [*plain, *self._quantized]

  def shape(self, name: str) -> tuple[int, ...]:
    return (self._quantized.get(name) or self._entries[name]).shape

  def dtype(self, name: str) -> np.dtype:
    """The dtype of `read(name)`."""
    return np.dtype(np.float32) if name in self._quantized else self._stored_dtype(name)

  def read(self, name: str) -> np.ndarray:
    if (quantized := self._quantized.get(name)) is None:
      return self._stored(name)
    if absent := [part for part in quantized.parts if part not in self._entries]:
      raise UserError(f'The quantized tensor {name} lacks {absent[0]}.')
    parts = list(map(self._stored, quantized.parts))
    try:
      return quantized.unpack(*parts)
    except UserError as error:
      raise UserError(f'Cannot unpack {" and ".join(quantized.parts)}: {error}.') from None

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
    for file in (self._files or weight_files(folder))[jax.process_index() :: jax.process_count()]:
      self._own[file] = _required(folder, file)
    return {file: _read_header(file, path) for file, path in self._own.items()}


def _read_header(file: str, path: Path) -> dict[str, _Entry]:
  """Parses a safetensors header: an 8-byte length, then JSON with each tensor's byte offsets."""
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


def weight_files(
  folder: ModelFolder, wanted: Callable[[str], bool] = lambda name: True
) -> list[str]:
  """The names of the safetensors files that hold `wanted` tensors. Shards are not downloaded."""
  if (files := indexed_files(folder)) is None:
    return [_SINGLE_FILE]
  names = sorted({str(file) for tensor, file in files.items() if wanted(tensor)})
  for file in () if folder.on_hub else names:
    _required(folder, file)
  return names


def indexed_files(folder: ModelFolder) -> dict[str, Any] | None:
  """Maps each tensor to its file, from the index. None if the model is a single file."""
  if folder.find(_SINGLE_FILE):
    return None
  if (index := folder.read_json(_INDEX)) is None:
    raise UserError(
      f'{folder.name} has no weights: it lacks {_SINGLE_FILE} and {_INDEX}, and pickled .bin files '
      'are never read. For fresh weights, name its config.json, or set HF_WEIGHTS=False.'
    )
  if not isinstance(index.get('weight_map'), dict):
    raise UserError(f'The {_INDEX} of {folder.name} has no weight_map.')
  return index['weight_map']


def _required(folder: ModelFolder, file: str) -> Path:
  if (path := folder.find(file)) is None:
    raise UserError(f'{folder.name} lacks {file}, which should hold some of its tensors.')
  return path


def split_into_files(
  tensors: dict[str, Tensor], max_file_bytes: int
) -> tuple[dict[str, dict[str, Tensor]], dict[str, bytes]]:
  """Returns each file's tensors in writing order, and the index file if there are several files."""
  from huggingface_hub import split_state_dict_into_shards_factory

  split = split_state_dict_into_shards_factory(
    tensors,
    get_storage_size=lambda tensor: tensor.size,
    filename_pattern='model{suffix}.safetensors',
    max_shard_size=max_file_bytes,
  )
  shards = {  # The widest dtypes come first, so that every tensor is aligned.
    file: {name: tensors[name] for name in sorted(names, key=lambda n: -tensors[n].dtype.itemsize)}
    for file, names in split.filename_to_tensors.items()
  }
  index = {'metadata': split.metadata, 'weight_map': split.tensor_to_filename}
  return shards, {_INDEX: json.dumps(index, indent=2).encode()} if split.is_sharded else {}


def serialize(tensors: Mapping[str, Tensor], values: Iterable[np.ndarray]) -> Iterator[Any]:
  """Yields the bytes of a safetensors file: the header, and then one tensor at a time."""
  codes = {np.dtype(dtype): code for code, dtype in _DTYPES.items()}
  header: dict[str, Any] = {'__metadata__': {'format': 'pt'}}
  end = 0
  for name, tensor in tensors.items():
    start, end = end, end + tensor.size
    header[name] = {
      'dtype': codes[tensor.dtype],
      'shape': tensor.shape,
      'data_offsets': [start, end],
    }
  text = json.dumps(header).encode()
  text += b' ' * (-len(text) % 8)
  yield len(text).to_bytes(8, 'little') + text
  for array in values:
    yield np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
