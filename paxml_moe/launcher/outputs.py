"""Finds out before the work, not after it, whether its results can be written."""

import argparse
import glob
import itertools
import os
import tempfile

from paxml_moe.errors import UserError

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
    elif '://' not in path:
      folder = os.path.abspath(os.path.expanduser(path))
      _try_writing_in(folder if os.path.isdir(folder) else os.path.dirname(folder), path)


def make_room_for(file: str) -> None:
  if os.path.isdir(file):
    raise UserError(f'Cannot write {file}: it is a folder.')
  if not os.path.exists(file):
    _try_writing_in(os.path.dirname(file) or '.', file)
  elif not os.access(file, os.W_OK):
    raise UserError(f'Cannot write {file}: it is read-only.')


def _try_writing_in(folder: str, wanted: str) -> None:
  try:
    os.makedirs(folder, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
  except OSError as error:
    raise UserError(f'Cannot write {wanted}: {error.strerror}.') from error


def _is_one_file(path: str, other: str) -> bool:
  if os.path.exists(path) and os.path.exists(other):
    return os.path.isfile(path) and os.path.samefile(path, other)  # A terminal can take both.
  return os.path.realpath(path) == os.path.realpath(other)
