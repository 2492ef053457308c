"""Results go to a path or a URL. Whether they can is found out before the work, not after it."""

import argparse
import glob
import itertools
import os
import tempfile
import uuid

from paxml_moe.errors import RunError, UserError
from paxml_moe.storage import Path

_WRITES_A_FOLDER = ('export', 'tokenize')


def check_flags(flags: argparse.Namespace) -> None:
  named = {name: path for name in ('output', 'json', 'junit') if (path := getattr(flags, name))}
  inputs = [flags.input, *glob.glob(flags.input, recursive=True)] if flags.input else []
  files = [*named.items(), *(('input', os.path.expanduser(path)) for path in inputs)]
  for (name, path), (other, theirs) in itertools.combinations(files, 2):
    if name != 'input' and _is_one_file(path, theirs):
      raise UserError(f'--{name} would overwrite --{other}: both are {path}. Name another file.')
  for name, path in named.items():
    if name != 'output' or flags.mode not in _WRITES_A_FOLDER:
      make_room_for(path)
    else:
      folder = Path.of(path)
      _try_writing_in(folder if folder.is_dir() else folder.parent, path)


def make_room_for(file: str) -> None:
  if (path := Path.of(file)).is_dir():
    raise UserError(f'Cannot write {file}: it is a folder.')
  if not (path.is_local and os.path.exists(path.key)):
    _try_writing_in(path.parent, file)
  elif not os.access(path.key, os.W_OK):
    raise UserError(f'Cannot write {file}: it is read-only.')


def write(file: str, content: bytes | str) -> None:
  try:
    Path.of(file).write(content)
  except OSError as error:
    raise RunError(f'Cannot write {file}: {error.strerror or error}.') from error


def _try_writing_in(folder: Path, wanted: str) -> None:
  try:
    folder.make_dir()
    if folder.is_local:
      tempfile.TemporaryFile(dir=folder.key).close()
    else:
      (trial := folder / f'.trial-{uuid.uuid4().hex}').write('')
      trial.remove()
  except (OSError, NotImplementedError) as error:
    reason = getattr(error, 'strerror', None) or str(error) or 'it is read-only'
    raise UserError(f'Cannot write {wanted}: {reason.rstrip(".")}.') from error


def _is_one_file(path: str, other: str) -> bool:
  first, second = Path.of(path), Path.of(other)
  if not (first.is_local and second.is_local):
    return first == second
  path, other = first.key, second.key
  if os.path.exists(path) and os.path.exists(other):
    return os.path.isfile(path) and os.path.samefile(path, other)  # A terminal can take both.
  return os.path.realpath(path) == os.path.realpath(other)
