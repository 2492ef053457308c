"""Reads and writes sharded safetensors files, one tensor at a time.

The safetensors library is not used. It cannot read a byte range from a bucket, its NumPy reader has
no fp8, and its writer needs all of a file's tensors in memory at once.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import ml_dtypes
import numpy as np

from paxml_moe.data.files import read_exactly
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.hf.folder import ModelFolder
from paxml_moe.kernels.block_formats import BlockFormat, Codes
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


class Coding(NamedTuple):
  """How a quantized tensor is stored.

  Attributes:
    format: Its format, whose blocks run along the tensor's last axis.
    is_transposed: Whether they run along the last axis but one instead.
    read: `read(rows, block)` gives `Codes` [..., outputs, n] for those `Tensor.rows`, with a scale
      for each `block` inputs. That must divide the format's own block.
  """

  format: BlockFormat
  is_transposed: bool
  read: Callable[[range | None, int], Codes]


class Tensor(NamedTuple):
  """A tensor to read or to write. Its values are not in memory until `fetch` is called."""

  shape: tuple[int, ...]
  dtype: np.dtype
  fetch: Callable[[], np.ndarray]
  stored_as: str = ''  # The tensor's name in the folder that it is read from.
  stream: Callable[[], Iterable[np.ndarray]] | None = None  # `fetch`, a block at a time.
  fetch_rows: Callable[[range], np.ndarray] | None = None  # Reads no more than `rows` returns.
  coding: Coding | None = None  # If it is stored quantized. `fetch` still gives its values.

  @classmethod
  def in_blocks(
    cls, shape: tuple[int, ...], dtype: np.dtype, stream: Callable[[], Iterable[np.ndarray]]
  ) -> 'Tensor':
    """A tensor whose elements `stream` yields in order, so that writing it never holds them all."""
    return cls(shape, dtype, lambda: np.concatenate([*stream()], None).reshape(shape), '', stream)

  def rows(self, rows: range | None) -> np.ndarray:
    """A stretch of the tensor's first axis. None is all of it."""
    if rows is None or len(rows) == self.shape[0]:
      return self.fetch()
    return self.fetch_rows(rows) if self.fetch_rows else self.fetch()[rows.start : rows.stop]

  def blocks(self) -> Iterable[np.ndarray]:
    return self.stream() if self.stream else [self.fetch()]

  @property
  def size(self) -> int:
    return math.prod(self.shape) * self.dtype.itemsize


class _Entry(NamedTuple):
  file: str
  name: str
  start: int
  size: int
  dtype: str
  shape: list[int]


def read_tensors(folder: ModelFolder, files: Collection[str] = ()) -> dict[str, Tensor]:
  """The tensors in these safetensors files of a folder, or by default in all of its model's files.

  Each file is downloaded and read by one process, which broadcasts its tensors to the others. So
  all processes must call this function, and then fetch the same tensors in the same order.
  """
  own_paths: dict[str, Path] = {}

  def read_own_headers() -> list[_Entry]:
    wanted = sorted(set(files or indexed_files(folder).values() or [_SINGLE_FILE]))
    for file in wanted[jax.process_index() :: jax.process_count()]:
      if (path := folder.find(file)) is None:
        raise UserError(f'{folder.name} lacks {file}, which should hold some of its tensors.')
      own_paths[file] = path
    return [entry for file, path in own_paths.items() for entry in _read_header(file, path)]

  if len(set(processes.gather(folder.revision))) > 1:
    raise UserError(f'The processes see different revisions of {folder.name}. Start them again.')
  shares = processes.gather(processes.together(read_own_headers))
  return _as_tensors(map(_Entry._make, itertools.chain(*shares)), own_paths)


def peek_at_tensors(folder: ModelFolder) -> dict[str, Tensor]:
  """The tensors whose headers this process can read alone, with no download. Do not fetch them."""
  if folder.on_hub:
    return {}
  files = sorted({*listed_files(folder).values()} or [_SINGLE_FILE])
  paths = {file: path for file in files if (path := folder.find(file))}
  return _as_tensors((one for file in paths for one in _read_header(file, paths[file])), {})


def _as_tensors(entries: Iterable[_Entry], own_paths: Mapping[str, Path]) -> dict[str, Tensor]:
  tensors, file_of = {}, dict[str, str]()
  for entry in sorted(entries, key=lambda entry: entry.file):
    if file_of.setdefault(name := entry.name, entry.file) != entry.file:
      raise UserError(f'The tensor {name} is in both {file_of[name]} and {entry.file}.')
    dtype = np.dtype(_DTYPES.get(entry.dtype, np.float32))  # `_read` refuses an unknown dtype.
    fetch = functools.partial(_read, entry, own_paths.get(entry.file))
    tensors[name] = Tensor(tuple(entry.shape), dtype, fetch, name, fetch_rows=fetch)
  return tensors


def map_file(path: Path) -> dict[str, np.ndarray]:
  """The tensors of one file, read by this process alone. A local file is mapped, not copied."""
  entries = _read_header(path.name, path)
  data = np.memmap(path.key, np.uint8, 'r') if path.is_local else path.read_bytes()
  return {
    one.name: np.frombuffer(data, _dtype_of(one), math.prod(one.shape), one.start).reshape(
      one.shape
    )
    for one in entries
  }


def _dtype_of(entry: _Entry) -> np.dtype:
  if entry.dtype not in _DTYPES:
    raise UserError(f'The tensor {entry.name} is {entry.dtype}. We read {", ".join(_DTYPES)}.')
  dtype = np.dtype(_DTYPES[entry.dtype])
  if entry.size != math.prod(entry.shape) * dtype.itemsize:
    raise UserError(f'{entry.file} is damaged: the size of {entry.name} does not fit its shape.')
  return dtype


def _read(entry: _Entry, path: Path | None, rows: range | None = None) -> np.ndarray:
  """Reads a tensor in the one process that has its file's `path`, and returns it in all."""
  dtype = _dtype_of(entry)
  if rows is not None:
    row = entry.size // entry.shape[0]
    entry = entry._replace(
      start=entry.start + rows.start * row,
      size=len(rows) * row,
      shape=[len(rows), *entry.shape[1:]],
    )

  def read() -> Any:
    if path is None:
      return None
    if path.is_local:
      return np.memmap(path.key, np.uint8, 'r', entry.start, entry.size)
    return read_exactly(path, entry.start, entry.size)

  data = processes.together(read)
  if jax.process_count() > 1:
    data = processes.broadcast(data, entry.size)
  return np.frombuffer(data, dtype).reshape(entry.shape)


def _read_header(file: str, path: Path) -> list[_Entry]:
  """Parses a safetensors header: an 8-byte length, then JSON with each tensor's byte offsets."""
  entries, size = [], path.size() or 0
  try:
    length = int.from_bytes(path.read_range(0, min(8, size)), 'little')
    header = json.loads(path.read_range(8, max(min(length, _MAX_HEADER_BYTES, size - 8), 0)))
    for name, item in header.items():
      if name != '__metadata__':
        start, end = (8 + length + offset for offset in item['data_offsets'])
        entries.append(_Entry(file, name, start, end - start, item['dtype'], list(item['shape'])))
  except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
    raise UserError(f'{path} is not a safetensors file. Is it a Git LFS pointer?') from None
  if max((entry.start + entry.size for entry in entries), default=0) > size:
    raise UserError(f'{path} is cut short. Download it again.')
  return entries


def indexed_files(folder: ModelFolder) -> dict[str, str]:
  """Maps each tensor to its file, from the index. Empty if the model is a single file."""
  if folder.find(_SINGLE_FILE):
    return {}
  if (files := _weight_map(folder)) is None:
    raise UserError(
      f'{folder.name} has no weights: it lacks {_SINGLE_FILE} and {_INDEX}, and pickled .bin files '
      'are never read. For fresh weights, name its config.json, or set HF_WEIGHTS=False.'
    )
  return files


def listed_files(folder: ModelFolder) -> dict[str, str]:
  """`indexed_files` that downloads no weights, and is empty if there are none."""
  return _weight_map(folder) or {} if folder.on_hub or not folder.find(_SINGLE_FILE) else {}


def _weight_map(folder: ModelFolder) -> dict[str, str] | None:
  if (index := folder.read_json(_INDEX)) is None:
    return None
  if not isinstance(index.get('weight_map'), dict):
    raise UserError(f'The {_INDEX} of {folder.name} has no weight_map.')
  return {name: str(file) for name, file in index['weight_map'].items()}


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
  """Yields the bytes of a safetensors file: the header, and then each block of `values`."""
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
