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
from collections.abc import Callable, Iterator
from typing import IO, Any

from paxml_moe import errors
from paxml_moe.storage import Path, locate

FORMAT_OF_SUFFIX = {
  **dict.fromkeys(('txt', 'text', 'md'), 'text'),
  **dict.fromkeys(('jsonl', 'ndjson', 'json'), 'json'),
  **dict.fromkeys(('tfrecord', 'tfrecords', 'tfrec'), 'tfrecord'),
  **dict.fromkeys(('parquet', 'pq'), 'parquet'),
  'arrow': 'arrow',
  'csv': 'csv',
  'tsv': 'tsv',
}
# A format's suffix may be followed by a shard number and a compression suffix: .json-00001.gz.
_SUFFIX = re.compile(r'\.([a-z]+)(?:[-.]\d+(?:-of-\d+)?)?$')
_COMPRESSION_SUFFIX = re.compile(r'\.(gz|gzip|zst|zstd|bz2|xz)$')
_VERSION_KEYS = ('size', 'mtime', 'created', 'updated', 'generation', 'etag', 'ETag', 'ino')


@dataclasses.dataclass(frozen=True)
class DataFile:
  """A file as it was when it was listed."""

  path: Path
  size: int
  version: str  # Changes whenever the file is written.

  @property
  def name(self) -> str:
    return str(self.path)

  @property
  def named_format(self) -> str | None:
    """The format that its suffix promises."""
    match = _SUFFIX.search(_COMPRESSION_SUFFIX.sub('', self.path.key.lower()))
    return FORMAT_OF_SUFFIX.get(match[1]) if match else None

  @contextlib.contextmanager
  def open(self, decompress: bool = True) -> Iterator[IO[bytes]]:
    """Opens the file. Its content shows whether it is compressed, whatever its name says."""
    try:
      with self.path.open('rb') as stream:
        decompressor = _decompressor(stream.read(10)) if decompress else None
        stream.seek(0)
        yield decompressor(stream) if decompressor else stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, UnicodeError) as error:
      raise errors.UserError(f'{self.name} is damaged or cannot be read: {error}') from None

  def read_range(self, offset: int, length: int) -> bytes:
    """Reads a range. It reopens the file, since a corpus may have too many to keep open."""
    return read_exactly(self.path, offset, max(min(length, self.size - offset), 0))

  def is_compressed(self) -> bool:
    with self.open(decompress=False) as stream:
      return _decompressor(stream.read(10)) is not None


def read_exactly(path: Path, offset: int, length: int) -> bytes:
  """Reads a range that the file had when the run began, and raises if it has shrunk."""
  try:
    content = path.read_range(offset, length)
  except OSError as error:
    raise errors.UserError(
      f'{path} can no longer be read: {error.strerror or "it is gone"}.'
    ) from None
  if len(content) != length:
    raise errors.UserError(f'{path} has changed since it was opened: it is shorter.')
  return content


def match(pattern: str) -> list[DataFile | Path]:
  """The files and the folders' paths that a path or a glob names, by name. Raises for none."""
  path = locate(pattern)
  with errors.prefixed(f'Cannot list {pattern}:', OSError):
    if pattern.strip() and path.exists():
      matches = [path.fs.info(path.key)]
    else:
      found = path.fs.glob(path.as_pattern(), detail=True) if glob.has_magic(path.key) else {}
      matches = [found[name] for name in sorted(found) if not _is_hidden(name, path)]
    if not matches:
      raise errors.UserError(f'No file matches {pattern!r}. {_nearest(path)}'.strip())
    return [_listed(path.fs, info) for info in matches]


def one(path: str) -> DataFile:
  if not isinstance(found := match(path)[0], DataFile):
    raise errors.UserError(f'{path} is a folder, not a file.')
  return found


def walk(folder: Path) -> Iterator[DataFile]:
  """Every file below a folder that is not hidden, in order of name."""
  with errors.prefixed(f'Cannot list {folder}:', OSError):
    for info in sorted(folder.fs.ls(folder.key, detail=True), key=lambda info: info['name']):
      path = Path(folder.fs, info['name'].rstrip('/'))
      is_skipped = path.key == folder.key.rstrip('/') or path.name.startswith(('.', '__MACOSX'))
      if not (is_skipped or (info.get('islink') and _leads_back(path, folder))):
        found = _listed(folder.fs, info)
        yield from walk(found) if isinstance(found, Path) else [found]


def _listed(fs: Any, info: dict[str, Any]) -> DataFile | Path:
  """An entry of an fsspec listing. A link is followed, but keeps its own name."""
  path = Path(fs, info['name'])
  if info.get('islink'):
    info = fs.info(os.path.realpath(path.key))
  if info['type'] == 'directory':
    return Path(fs, path.key.rstrip('/') or '/')
  return DataFile(path, info['size'], str([info.get(key) for key in _VERSION_KEYS]))


def _is_hidden(name: str, pattern: Path) -> bool:
  """Whether a glob must skip this name. As in a shell, a wildcard matches no leading dot."""
  return posixpath.basename(name).startswith('.') and not pattern.name.startswith('.')


def _leads_back(link: Path, folder: Path) -> bool:
  return f'{os.path.realpath(folder.key)}/'.startswith(f'{os.path.realpath(link.key)}/')


def _nearest(path: Path) -> str:
  siblings = (child.name for child in path.parent.children())
  nearest = difflib.get_close_matches(path.name, [*siblings, 'python-stdlib', 'synthetic'], n=1)
  return f'Did you mean {nearest[0]}?' if nearest else ''


def _decompressor(head: bytes) -> Callable[[Any], Any] | None:
  openers: dict[bytes, Callable[[Any], Any]] = {
    rb'\x1f\x8b\x08': gzip.open,
    rb'\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18': _open_zstd,
    rb'\xfd7zXZ\x00': lzma.open,
    rb'BZh.1AY&SY': bz2.open,
  }
  return next((opener for magic, opener in openers.items() if re.match(magic, head)), None)


def _open_zstd(stream: IO[bytes]) -> IO[bytes]:
  # Arrow reports a truncated file, where the zstandard package would just end early.
  import pyarrow

  return io.BufferedReader(pyarrow.CompressedInputStream(stream, 'zstd'))
