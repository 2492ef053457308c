"""Finds and opens data files, on any file system that fsspec knows."""

import bz2
import contextlib
import dataclasses
import difflib
import glob
import gzip
import io
import lzma
import os
import posixpath
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from paxml_moe import errors
from paxml_moe.data import records

FORMAT_OF_SUFFIX = {
  **dict.fromkeys(('txt', 'text', 'md'), 'text'),
  **dict.fromkeys(('jsonl', 'ndjson', 'json'), 'json'),
  **dict.fromkeys(('tfrecord', 'tfrecords', 'tfrec'), 'tfrecord'),
  **dict.fromkeys(('parquet', 'pq'), 'parquet'),
  'csv': 'csv',
  'tsv': 'tsv',
}
# A suffix may be followed by a shard's number and by a compressor's suffix.
_SUFFIX = re.compile(r'\.([a-z]+)(?:[-.]\d+(?:-of-\d+)?)?$')
_COMPRESSION_SUFFIX = re.compile(r'\.(gz|gzip|zst|zstd|bz2|xz)$')
_DESCRIPTION_FILE = re.compile(
  r'(readme|licen[sc]e)(\.md|\.txt)?|(dataset_infos?|dataset_dict|features|state)\.json', re.I
)
_VERSION_KEYS = ('size', 'mtime', 'created', 'updated', 'generation', 'etag', 'ETag', 'ino')


@dataclasses.dataclass(frozen=True)
class File:
  """A file as it was when it was listed."""

  fs: Any
  path: str
  size: int
  version: str  # Changes whenever the file is written.

  @property
  def is_local(self) -> bool:
    return 'file' in self.fs.protocol

  @property
  def name(self) -> str:
    return self.path if self.is_local else self.fs.unstrip_protocol(self.path)

  @property
  def named_format(self) -> str | None:
    """The format that its suffix promises."""
    match = _SUFFIX.search(_COMPRESSION_SUFFIX.sub('', self.path.lower()))
    return FORMAT_OF_SUFFIX.get(match[1]) if match else None

  @contextlib.contextmanager
  def open(self, decompress: bool = True) -> Iterator[IO[bytes]]:
    """Its bytes. The content shows whether it is compressed, whatever the name says."""
    try:
      with open(self.path, 'rb') if self.is_local else self.fs.open(self.path, 'rb') as stream:
        decompressor = _decompressor(stream.read(10)) if decompress else None
        stream.seek(0)
        yield decompressor(stream) if decompressor else stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
      raise errors.UserError(f'{self.name} is damaged or cannot be read: {error}') from None

  def is_compressed(self) -> bool:
    with self.open(decompress=False) as stream:
      return _decompressor(stream.read(10)) is not None


def locate(url: str) -> tuple[Any, str]:
  """The file system of a path or URL, and the path within it."""
  import fsspec

  try:
    return fsspec.core.url_to_fs(url)
  except (ValueError, ImportError) as error:
    raise errors.UserError(f'Cannot open {url}: {error}') from None


def expand(patterns: Iterable[str]) -> list[File]:
  """The files that some paths, globs and folders name: each once, and in a fixed order."""
  found: dict[str, File] = {}
  for pattern in patterns:
    try:
      found |= {file.name: file for file in _expand(pattern)}
    except OSError as error:
      raise errors.UserError(f'Cannot list {pattern}: {error}') from None
  return list(found.values())


def walk(fs: Any, folder: str) -> Iterator[File]:
  """Every file below a folder that is not hidden, in order of name."""
  for info in sorted(fs.ls(folder, detail=True), key=lambda info: info['name']):
    path = info['name'].rstrip('/')
    if path == folder.rstrip('/') or posixpath.basename(path).startswith(('.', '__MACOSX')):
      continue
    info = _followed(fs, info)
    if info['type'] != 'directory':
      yield _file(fs, info)
    elif not _leads_back(info, folder):
      yield from walk(fs, path)


def _expand(pattern: str) -> list[File]:
  fs, path = locate(pattern)
  if not pattern.strip():
    matches = []
  elif fs.exists(path):
    matches = [fs.info(path)]
  else:
    found = fs.glob(path, detail=True) if glob.has_magic(path) else {}
    matches = [found[name] for name in sorted(found) if not _is_hidden(name, path)]
    matches = [info for info in matches if not _describes_a_dataset(info['name'])] or matches
  if not matches:
    raise errors.UserError(f'No file matches {pattern!r}. {_nearest(fs, path)}'.strip())
  listed = []
  for info in (_followed(fs, match) for match in matches):
    is_folder = info['type'] == 'directory'
    listed += _data_files(fs, info['name']) if is_folder else [_file(fs, info)]
  if not listed:
    suffixes = ', '.join(f'.{suffix}' for suffix in FORMAT_OF_SUFFIX)
    raise errors.UserError(
      f'{pattern} holds no data files ({suffixes}). Name files of other kinds with a glob.'
    )
  return listed


def _is_hidden(name: str, pattern: str) -> bool:
  """As in a shell, a wildcard does not match a leading dot."""
  return posixpath.basename(name).startswith('.') > posixpath.basename(pattern).startswith('.')


def _describes_a_dataset(path: str) -> bool:
  return bool(_DESCRIPTION_FILE.fullmatch(posixpath.basename(path)))


def _data_files(fs: Any, folder: str) -> list[File]:
  found = [file for file in walk(fs, folder) if not _describes_a_dataset(file.path)]
  # A tokenized folder's manifest stands for the .bin files beside it.
  left_out = [f.path for f in found if f.size and not (f.named_format or f.path.endswith('.bin'))]
  if left_out:
    records.notify(
      f'{folder}: left out {records.counted(len(left_out), "file")} with no known data suffix, '
      f'such as {posixpath.basename(left_out[0])}. A glob would include them.'
    )
  return [file for file in found if file.named_format]


def _followed(fs: Any, info: dict[str, Any]) -> dict[str, Any]:
  """The details of what a link points to, under the link's own name."""
  if not info.get('islink'):
    return info
  target = os.path.realpath(info['name'])
  return fs.info(target) | {'name': info['name'], 'target': target}


def _leads_back(info: dict[str, Any], folder: str) -> bool:
  return 'target' in info and f'{os.path.realpath(folder)}/'.startswith(f'{info["target"]}/')


def _file(fs: Any, info: dict[str, Any]) -> File:
  return File(fs, info['name'], info['size'], str([info.get(key) for key in _VERSION_KEYS]))


def _nearest(fs: Any, path: str) -> str:
  folder, name = posixpath.split(path)
  siblings = map(posixpath.basename, fs.ls(folder, detail=False)) if fs.isdir(folder) else ()
  nearest = difflib.get_close_matches(name, [*siblings, 'python-stdlib', 'synthetic'], n=1)
  return f'Did you mean {nearest[0]}?' if nearest else ''


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
  if head.startswith(b'\x1f\x8b\x08'):
    return gzip.open
  if head.startswith((b'\x28\xb5\x2f\xfd', b'\x50\x2a\x4d\x18')):
    return _open_zstd
  if head.startswith(b'\xfd7zXZ\x00'):
    return lzma.open
  return bz2.open if head.startswith(b'BZh') and head[4:] == b'1AY&SY' else None


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
  # Arrow reports a truncated file, where the zstandard package would just end early.
  import pyarrow

  return io.BufferedReader(pyarrow.CompressedInputStream(stream, 'zstd'))
