"""Writes results to a path or a URL, and checks before the work begins that it is writable."""

import argparse
import os
import tempfile
import uuid

from paxml_moe.errors import RunError, UserError
from paxml_moe.storage import Path

_WRITES_A_FOLDER = ('export', 'tokenize')


def named_by(flags: argparse.Namespace) -> dict[str, str]:
  """The path given to each output flag, by the flag's name."""
  return {name: path for name in ('output', 'json', 'junit') if (path := getattr(flags, name))}


def check_writable(flags: argparse.Namespace) -> None:
  for name, given in named_by(flags).items():
    path = Path.of(given)
    if name == 'output' and flags.mode in _WRITES_A_FOLDER:
      _try_writing_in(path if path.is_dir() else path.parent, given)
    elif path.is_dir():
      raise UserError(f'Cannot write {given}: it is a folder.')
    elif not (path.is_local and os.path.exists(path.key)):
      _try_writing_in(path.parent, given)
    elif not os.access(path.key, os.W_OK):
      raise UserError(f'Cannot write {given}: it is read-only.')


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
