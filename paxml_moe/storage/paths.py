"""A path on any file system that fsspec knows.

fsspec's `exists`, `isfile` and `isdir` can return False on any error, such as an outage. The
methods here raise instead.
"""

import contextlib
import dataclasses
import errno
import functools
import glob
import io
import os
import pathlib
import posixpath
import re
import shutil
import uuid
from collections.abc import Iterable
from typing import IO, Any, Self

from paxml_moe.errors import prefixed
from paxml_moe.storage import gcs
from paxml_moe.storage.retries import RefusedError


def locate(url: str) -> 'Path':
  """A path, glob or URL as fsspec resolves it. Unlike `Path.of`, it does not normalize `..`."""
  import fsspec

  with prefixed(f'Cannot open {url}:', ValueError, ImportError):
    if any(f'{protocol}://' in url for protocol in gcs.PROTOCOLS):
      gcs.register()
    return Path(*fsspec.core.url_to_fs(url))


@functools.cache
def bucket_mounts() -> set[str]:
  """The local folders that are mounts of a bucket. Callers add any others that they find."""
  return {folder for folder, kind in _mounts().items() if kind == 'fuse.gcsfuse'}


def file_system_type(path: 'Path') -> str | None:
  """The type of a local path's mount, such as 'ext4'. None where the system lists no mounts."""
  mounts, real = _mounts(), pathlib.Path(os.path.realpath(path.key))
  return next((mounts[str(up)] for up in (real, *real.parents) if str(up) in mounts), None)


def renames_folders(source: 'Path', target: 'Path') -> bool:
  """Tests whether a folder can be renamed from `source` into `target`. Raises if read-only."""
  before, after = (home / f'.trial-{uuid.uuid4().hex}' for home in (source, target))
  try:
    (before / 'file').write('')
    with contextlib.suppress(OSError):
      os.rename(before.key, after.key)
    return after.exists()
  finally:
    before.remove()
    after.remove()


def _mounts() -> dict[str, str]:
  """The type of file system at each mount point."""
  table = pathlib.Path('/proc/self/mounts')
  text = table.read_text(errors='replace') if table.exists() else ''
  found = re.findall(r'^\S+ (\S+) (\S+) ', text, re.MULTILINE)
  return {folder.replace(r'\040', ' '): kind for folder, kind in found}


@dataclasses.dataclass(frozen=True)
class Path:
  fs: Any
  key: str  # The path within `fs`, with no protocol.

  @classmethod
  def of(cls, place: 'str | os.PathLike[str] | Path') -> Self:
    if '://' in (text := os.fspath(place) if isinstance(place, os.PathLike) else str(place)):
      return cls((path := locate(text)).fs, path.key.rstrip('/'))
    return cls(locate('/').fs, os.path.abspath(os.path.expanduser(text)))

  def __str__(self) -> str:
    return self.key if self.is_local else self.fs.unstrip_protocol(self.key)

  def __truediv__(self, name: str) -> 'Path':
    return Path(self.fs, posixpath.join(self.key, name) if name else self.key)

  @property
  def name(self) -> str:
    return posixpath.basename(self.key)

  @property
  def parent(self) -> 'Path':
    return Path(self.fs, posixpath.dirname(self.key) or self.key)

  @property
  def is_local(self) -> bool:
    return 'file' in self.fs.protocol

  @property
  def is_in_bucket(self) -> bool:
    """Whether this is object storage: reads start slowly, and nothing is renamed or appended."""
    return not self.is_local or any(
      f'{os.path.realpath(self.key)}/'.startswith(f'{mount}/') for mount in bucket_mounts()
    )

  def exists(self) -> bool:
    return self._info() is not None

  def is_dir(self) -> bool:
    return (self._info() or {}).get('type') == 'directory'

  def is_file(self) -> bool:
    return (self._info() or {}).get('type') == 'file'

  def size(self) -> int | None:
    """The size in bytes, or None if the file does not exist."""
    return (self._info() or {}).get('size')

  def children(self) -> list['Path']:
    """The entries of a folder, in order of name. Anything else has none."""
    try:
      keys = {key.rstrip('/') for key in self.fs.ls(self.key, detail=False)}
    except (FileNotFoundError, NotADirectoryError):
      return []
    return [Path(self.fs, key) for key in sorted(keys - {self.key})]

  def glob(self) -> list['Path']:
    """What this path matches, taken as a pattern."""
    return [Path(self.fs, key.rstrip('/')) for key in sorted(self.fs.glob(self.as_pattern()))]

  def as_pattern(self) -> str:
    """The key as a glob. Leading folders that exist, such as `Thesis [2027]`, are literal."""
    folder = self.parent
    while glob.has_magic(folder.key) and folder != folder.parent and not folder.is_dir():
      folder = folder.parent
    return glob.escape(folder.key) + self.key.removeprefix(folder.key)

  def read_bytes(self) -> bytes:
    return self.fs.cat_file(self.key)

  def read_text(self) -> str:
    """The file's text, or '' if it does not exist."""
    try:
      return self.read_bytes().decode('utf-8-sig', 'replace')
    except (FileNotFoundError, NotADirectoryError):
      return ''

  def read_range(self, offset: int, length: int) -> bytes:
    """Reads `length` bytes from `offset`, or fewer if the file ends first."""
    if not self.is_local:
      return self.fs.cat_file(self.key, start=offset, end=offset + length) if length else b''
    descriptor = os.open(self.key, os.O_RDONLY)
    try:
      return os.pread(descriptor, length, offset)
    finally:
      os.close(descriptor)

  def open(self, mode: str) -> IO[bytes]:
    return open(self.key, mode) if self.is_local else self.fs.open(self.key, mode)

  def open_snapshot(self) -> IO[bytes]:
    """Opens one consistent version of a file that another process may be replacing."""
    return self.open('rb') if self.is_local else io.BytesIO(self.read_bytes())

  def make_dir(self) -> None:
    """Creates a local folder. A bucket needs no folders, and fsspec would create the bucket."""
    if self.is_local:
      os.makedirs(self.key, exist_ok=True)

  def write(self, content: bytes | str, only_if_new: bool = False) -> None:
    """Writes the file. With `only_if_new`, all but one racing writer get a `FileExistsError`."""
    data = content.encode('utf-8', 'backslashreplace') if isinstance(content, str) else content
    self.write_chunks([data], only_if_new)

  def write_chunks(self, chunks: Iterable[bytes | memoryview], only_if_new: bool = False) -> None:
    """Streams chunks to a local file. An upload joins them first, so that it can be retried."""
    self.parent.make_dir()
    if self.is_local:
      with open(self.key, 'xb' if only_if_new else 'wb') as file:
        file.writelines(chunks)
    else:
      self.fs.pipe_file(self.key, b''.join(chunks), **({'mode': 'create'} if only_if_new else {}))

  def replace(self, content: bytes | str) -> None:
    """Writes atomically: readers see the old content or the new, whenever this process ends."""
    if self.is_in_bucket:
      return self.write(content)
    (draft := self.parent / f'.{self.name}.draft').write(content)
    return os.replace(draft.key, self.key)

  def remove(self) -> None:
    """Removes a file, or a folder with all that is in it. It need not exist."""
    with contextlib.suppress(FileNotFoundError):
      if not self.is_local:
        self._remove_objects()
      elif os.path.islink(self.key):
        os.unlink(self.key)
      else:
        self.fs.rm(self.key, recursive=True)

  def copy_to(self, target: 'Path', may_link: bool = False) -> None:
    """Copies a file or a folder. Within a bucket the service copies, with no download.

    With `may_link`, for files that never change, it makes hard links where the disk allows them.
    """
    for key in self.fs.find(self.key):
      (copy := target / key.removeprefix(self.key).lstrip('/')).parent.make_dir()
      if may_link and self.is_local and target.is_local:
        with contextlib.suppress(OSError):
          os.link(key, copy.key)
          continue
      if self.fs is target.fs:
        self.fs.cp_file(key, copy.key)
      else:
        with Path(self.fs, key).open('rb') as source, copy.open('wb') as file:
          shutil.copyfileobj(source, file)

  def _remove_objects(self) -> None:
    """One by one, since fsspec would take the name for a glob."""
    for key in self.fs.find(self.key):
      with contextlib.suppress(FileNotFoundError):  # A retried request may have deleted the key.
        self.fs.rm_file(key)
    # In a bucket with a hierarchical namespace, folders outlive their objects.
    for key in sorted(self.fs.find(self.key, withdirs=True), reverse=True):
      with contextlib.suppress(FileNotFoundError):
        self.fs.rmdir(key)

  def _info(self) -> dict[str, Any] | None:
    try:
      return self.fs.info(os.path.realpath(self.key) if self.is_local else self.key)
    except (FileNotFoundError, NotADirectoryError):
      return None
    except OSError as error:
      if error.errno == errno.ENAMETOOLONG:
        return None
      raise RefusedError(f'Cannot look at {self}: {error.strerror or error}') from None
