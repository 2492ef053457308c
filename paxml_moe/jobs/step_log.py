"""The logs of a job folder that have a line for each step."""

import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from paxml_moe.jobs.write_errors import explaining_write_errors

_log = logging.getLogger(__name__)


class StepLog:
  """A JSON Lines file whose lines have rising `step`s."""

  def __init__(self, path: epath.Path, is_local: bool) -> None:
    self.path, self._is_local = path, is_local
    self._unsent: list[str] = []  # An object store cannot append, so it gets lines in batches.

  def read(self) -> Iterator[dict[str, Any]]:
    return (row for row, _ in self._rows())

  def rewind(self, step: int) -> None:
    """Drops the lines after `step`, which the run is about to repeat. At 0 it is a new run."""
    ends = {end: row['step'] for row, end in self._rows()}
    size = max((end for end, at in ends.items() if at <= step), default=0)
    with explaining_write_errors(self.path):
      if ends and not step:
        self._set_aside()
      if not self._is_local:
        self.path.write_bytes(self.path.read_bytes()[:size] if size else b'')
      else:
        self.path.touch()
        os.truncate(self.path, size)

  def append(self, row: Mapping[str, Any]) -> None:
    line = json.dumps(row, allow_nan=False) + '\n'
    if not self._is_local:
      self._unsent.append(line)
      return
    with explaining_write_errors(self.path), open(self.path, 'a') as file:
      file.write(line)

  def make_durable(self) -> None:
    with explaining_write_errors(self.path):
      if self._is_local:
        with open(self.path, 'a') as file:
          os.fsync(file.fileno())
      elif self._unsent:
        self.path.write_text(self.path.read_text() + ''.join(self._unsent))
        self._unsent.clear()

  def _set_aside(self) -> None:
    names = (self.path.with_suffix(f'.{number}.jsonl') for number in itertools.count(1))
    self.path.rename(target := next(name for name in names if not name.exists()))
    _log.warning('There is no checkpoint to go on from, so the old log is now %s.', target)

  def _rows(self) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row, and the offset at which it ends. A line cut short, or with no step, is none."""
    if not self.path.exists():
      return
    end = 0
    with self.path.open('rb') as file:
      for line in file:
        end += len(line)
        try:
          row = json.loads(line) if line.endswith(b'\n') else None
        except (ValueError, RecursionError):
          continue
        if isinstance(row, dict) and isinstance(row.get('step'), int):
          yield row, end
