"""A private folder of bounded size, for the indexes and token counts of corpora."""

import contextlib
import fcntl
import hashlib
import json
import logging
import os
import pathlib
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from paxml_moe import errors
from paxml_moe.data import files, records
from paxml_moe.hardware import host

ENVIRONMENT_VARIABLE = 'PAXML_MOE_CACHE'
_FORMAT_VERSION = 5  # Increase this when a change to the file readers would alter a cached entry.
_SUMMARY = 'summary.json'
_KEEP_SECONDS = 30 * 24 * 3600
_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB = 'PAXML_MOE_CACHE_GB', 20
# A function that fills a cache entry's folder, and may return a summary of the entry.
_Build = Callable[[pathlib.Path], dict[str, Any] | None]
_used: set[pathlib.Path] = set()  # The entries that this process has asked for.


@contextlib.contextmanager
def entry(
  corpus: Sequence[files.DataFile],
  settings: object,
  build: _Build,
  still_holds: Callable[[dict[str, Any]], bool] = lambda summary: True,
) -> Iterator[tuple[pathlib.Path, dict[str, Any]]]:
  """Gives the folder that `build` filled and the summary it returned, and locks them meanwhile.

  `build` runs only if these files or settings are new, or the summary no longer holds. Of several
  processes, one runs it.
  """
  import filelock

  root = _root()
  folder = root / _hash([_FORMAT_VERSION, [file.name for file in corpus], settings])
  version = _hash([file.version for file in corpus])
  _used.add(folder)
  _limit_bytes()  # Reports a bad PAXML_MOE_CACHE_GB now, and not after a long build.
  try:
    with filelock.FileLock(folder.with_suffix('.lock')):
      summary = _read_summary(folder, version)
      if summary is None or not still_holds(summary):
        summary = _build(folder, version, build)
        _trim(root, keep=_used)
      os.utime(folder)
      yield folder, summary
  except OSError as error:
    raise errors.RunError(
      f'Cannot write the index of the data in {root}: {error}. Free some space there, or set '
      f'{ENVIRONMENT_VARIABLE} to another folder.'
    ) from None


def announce(folder: pathlib.Path, what: str) -> None:
  """Tells the user where an entry holds their data, and for how long."""
  size, limit = sum(_sizes(folder).values()), _limit_bytes()
  fate = 'It is removed when the run ends' if size > limit else 'The least recently used go first'
  records.notify(
    f'{what} ({size / 1e6:,.1f} MB) is cached in {folder}. {fate}, as the cache keeps '
    f'{limit / 1e9:g} GB ({_LIMIT_VARIABLE}).',
    logging.WARNING if size > limit else logging.INFO,
  )


class OpenFile:
  """A file of an entry. Its lock tells other processes not to evict the entry."""

  def __init__(self, path: pathlib.Path) -> None:
    self._descriptor = os.open(path, os.O_RDONLY)
    weakref.finalize(self, os.close, self._descriptor)
    with contextlib.suppress(OSError):  # Some network file systems have no locks.
      fcntl.flock(self._descriptor, fcntl.LOCK_SH)

  def read_range(self, offset: int, length: int) -> bytes:
    return os.pread(self._descriptor, length, offset)


def _root() -> pathlib.Path:
  """The cache folder, or a temporary one if this user cannot make the former private."""
  usual, own = host.cache_folder(), f'indexes-{os.getuid()}'
  temporary = pathlib.Path(tempfile.gettempdir(), f'paxml_moe-{own}')
  places = [usual / 'indexes', usual / own]
  for root in places if os.environ.get(ENVIRONMENT_VARIABLE) else [*places, temporary]:
    with contextlib.suppress(OSError):
      root.mkdir(mode=0o700, parents=True, exist_ok=True)
      if root != temporary or root.lstat().st_uid == os.getuid():
        root.chmod(0o700)
        return root
  raise errors.UserError(f'Cannot write to {usual}. Set {ENVIRONMENT_VARIABLE} elsewhere.')


def _limit_bytes() -> float:
  return 1e9 * host.number_in(_LIMIT_VARIABLE, _DEFAULT_LIMIT_GB, 'a number of GB')


def _hash(value: object) -> str:
  return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


def _sizes(folder: pathlib.Path) -> dict[str, int]:
  return {path.name: path.stat().st_size for path in folder.iterdir() if path.name != _SUMMARY}


def _read_summary(folder: pathlib.Path, version: str) -> dict[str, Any] | None:
  try:
    summary = json.loads((folder / _SUMMARY).read_text())
    return summary if summary['state'] == [version, _sizes(folder)] else None
  except (OSError, ValueError, KeyError):
    return None


def _build(folder: pathlib.Path, version: str, build: _Build) -> dict[str, Any]:
  shutil.rmtree(folder, ignore_errors=True)
  folder.mkdir()
  try:
    summary = build(folder) or {}
    for path in folder.iterdir():
      with path.open('rb') as stream:
        os.fsync(stream.fileno())
    # The summary is written last, so an entry whose build was interrupted is built again.
    summary['state'] = [version, _sizes(folder)]
    (folder / _SUMMARY).write_text(json.dumps(summary))
  except BaseException:
    shutil.rmtree(folder, ignore_errors=True)
    raise
  return summary


def _trim(root: pathlib.Path, keep: Collection[pathlib.Path] = ()) -> None:
  """Evicts the entries that are old, and the least recently used ones that exceed the limit."""
  import filelock

  entries = []
  for folder in root.glob('*/'):
    with contextlib.suppress(OSError):  # Another process may be evicting this entry.
      entries.append((folder.stat().st_mtime, sum(_sizes(folder).values()), folder))
  limit = _limit_bytes()
  # An entry that alone exceeds the limit is deleted when it is closed, and evicts no others.
  excess = sum(size for _, size, _ in entries if size <= limit) - limit
  for used, size, folder in sorted(entries):
    if folder not in keep and (excess > 0 or size > limit or used < time.time() - _KEEP_SECONDS):
      lock = folder.with_suffix('.lock')
      with contextlib.suppress(OSError), filelock.FileLock(lock, timeout=0):
        if not any(map(_is_open, folder.iterdir())):
          shutil.rmtree(folder)
          lock.unlink()
          excess -= size if size <= limit else 0


def _is_open(path: pathlib.Path) -> bool:
  with path.open('r+b') as stream:
    try:
      fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
      return isinstance(error, BlockingIOError)
  return False


def _trim_at_exit() -> None:
  for root in {folder.parent for folder in _used}:
    with contextlib.suppress(errors.UserError):
      _trim(root)


# Trims the cache at exit. Finalizers run newest first, so every `OpenFile` is closed by then.
weakref.finalize(_trim_at_exit, _trim_at_exit)
