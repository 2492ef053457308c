"""The logs of a job folder that have a line for each step."""

import itertools
import json
import logging
import os
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from paxml_moe.errors import explaining_write_errors
from paxml_moe.storage import Path

_log = logging.getLogger(__name__)


class StepLog:
  """A JSON Lines file whose lines have rising `step`s."""

  def __init__(self, path: Path) -> None:
    self.path, self._local = path, path.key

  def read(self) -> Iterator[dict[str, Any]]:
    return (row for row, _ in self._rows())

  def rewind(self, step: int, local_folder: pathlib.Path) -> None:
    """Drops the lines after `step`, which the run is about to repeat. At 0 it is a new run.

    Later writes go to `local_folder`: the job folder, or for a bucket its local mirror.
    """
    size, self._local = self._size_until(step), str(local := local_folder / self.path.name)
    with explaining_write_errors(self.path):
      if not step and any(self.read()):
        self._set_aside()
      if self._local != self.path.key:
        local.write_bytes(self.path.read_range(0, size) if size else b'')
      local.touch()
      os.truncate(local, size)

  def copy_until(self, step: int, target: Path) -> None:
    """Writes the lines up to `step` to `target`, if there are any."""
    if size := self._size_until(step):
      target.write(self.path.read_range(0, size))

  def append(self, row: Mapping[str, Any]) -> None:
    with explaining_write_errors(self.path), open(self._local, 'a') as file:
      file.write(json.dumps(row, allow_nan=False) + '\n')

  def extend_last(self, fields: Mapping[str, Any]) -> None:
    """Adds fields to the last line, atomically. Call it after `rewind`."""
    local = Path.of(self._local)
    *earlier, last = pathlib.Path(self._local).read_bytes().splitlines(keepends=True)
    line = json.dumps(json.loads(last) | dict(fields), allow_nan=False) + '\n'
    with explaining_write_errors(self.path):
      local.replace(b''.join([*earlier, line.encode()]))

  def flush_to_disk(self) -> None:
    with explaining_write_errors(self.path), open(self._local, 'a') as file:
      os.fsync(file.fileno())

  def _size_until(self, step: int) -> int:
    return max((end for row, end in self._rows() if row['step'] <= step), default=0)

  def _set_aside(self) -> None:
    stem = self.path.name.removesuffix('.jsonl')
    names = (self.path.parent / f'{stem}.{number}.jsonl' for number in itertools.count(1))
    self.path.copy_to(target := next(name for name in names if not name.exists()))
    self.path.remove()
    _log.warning('There is no checkpoint to resume from, so the old log is now %s.', target)

  def _rows(self) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row with its end offset. Skips lines that are cut short or have no step."""
    if not self.path.exists():
      return
    end = 0
    with self.path.open_snapshot() as file:
      for line in file:
        end += len(line)
        try:
          row = _parsed(line) if line.endswith(b'\n') else None
        except (ValueError, RecursionError):
          continue
        if isinstance(row, dict) and isinstance(row.get('step'), int):
          yield row, end


def _parsed(line: bytes) -> Any:
  """orjson halves the time of a report on a long run, but refuses NaN and lone surrogates."""
  try:
    return orjson.loads(line)
  except ValueError:
    return json.loads(line)
