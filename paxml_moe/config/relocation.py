"""Finds a project's files again after the project was moved or copied with its job folders."""

import dataclasses
import glob
import os
import pathlib
from typing import Any

from paxml_moe.storage import Path

_BUILT_IN_NAMES = ('bytes', 'synthetic', 'python-stdlib')


@dataclasses.dataclass(frozen=True)
class Move:
  """A job folder's path when its config was written, and its path now. Either may be unknown."""

  old: str | None = None
  new: str | None = None

  @classmethod
  def of(cls, folder: Path, recorded: Any) -> 'Move':
    if not folder.is_local:
      return cls()
    old = recorded if isinstance(recorded, str) else _place_in_checkpoint(folder)
    # A rollback copies the job's config into rolled_back/N, where it still names the job's folder.
    if folder.parent.name == 'rolled_back' and f'{os.sep}rolled_back{os.sep}' not in (old or ''):
      folder = folder.parent.parent
    return cls(old, folder.key)

  def __call__(self, name: str) -> str:
    """Moves an absolute path as the job folder moved, if a file exists there. Else returns it."""
    if not (self.old and self.new and os.path.isabs(self.old) and os.path.isabs(name)):
      return name
    root = os.path.commonpath([_file_of(name), self.old])
    if root == os.sep or self.old == self.new:
      return name
    depth = len(pathlib.PurePath(self.old).relative_to(root).parts)
    new_root = os.path.normpath(os.path.join(self.new, *[os.pardir] * depth))
    rest = os.path.relpath(name, root)
    return os.path.normpath(os.path.join(new_root, rest)) if _exists(new_root, rest) else name

  def from_directory(self, directory: str, name: str) -> str:
    """Resolves `name` against an earlier working directory. A name of no file is unchanged."""
    if name in _BUILT_IN_NAMES or not name:
      return name
    joined = os.path.normpath(os.path.join(directory, name))
    moved = self(joined)
    return moved if moved != joined or _exists(directory, name) else name


def absolute(name: str) -> str:
  """The absolute path of a local file, folder, glob or `file.py:name`. Others are unchanged."""
  return Move().from_directory(os.getcwd(), name)


def is_own_file(name: str) -> bool:
  file = _file_of(name)
  return os.path.exists(file) and os.stat(file).st_uid == os.getuid()


def _file_of(name: str) -> str:
  file, colon, _ = name.partition('.py:')
  return f'{file}.py' if colon else name


def _exists(root: str, name: str) -> bool:
  # A Megatron data set is named by the common prefix of its .bin and .idx files.
  if any(os.path.exists(os.path.join(root, _file_of(name) + end)) for end in ('', '.idx')):
    return True
  return any(glob.iglob(name, root_dir=root, recursive=True))


def _place_in_checkpoint(folder: Path) -> str | None:
  """The folder's old path, from Orbax's commit file. Releases up to 0.2.0 record it only there."""
  marks = pathlib.Path(folder.key).glob('checkpoints/checkpoint_*/commit_success.txt')
  if (newest := max(marks, default=None)) is None:
    return None
  text = newest.read_text(errors='replace').strip()
  return text.partition(' to ')[2].rpartition('/checkpoints/')[0] or None
