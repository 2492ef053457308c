"""Values as text: aligned columns, sizes, a model's output and JSON."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any


def format_table(rows: Iterable[Sequence[object]], indent: str = '') -> str:
  cells = [list(map(str, row)) for row in rows]
  widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
  lines = ('  '.join(map(str.ljust, row, widths)).rstrip() for row in cells)
  return '\n'.join(indent + line for line in lines)


def first_few(items: Sequence[str], separator: str = ', ', most: int = 8) -> str:
  """Joins the first `most` items, and says how many more there are."""
  more = [f'and {len(items) - most} more'] if len(items) > most else []
  return separator.join([*items[:most], *more])


def format_bytes(count: float) -> str:
  for unit, size in (('GiB', 2**30), ('MiB', 2**20)):
    if count >= size:
      return f'{count / size:,.2f} {unit}'
  return f'{count / 2**10:.2f} KiB'


def format_duration(seconds: float) -> str:
  minutes, seconds = divmod(round(seconds), 60)
  if minutes >= 60:
    return f'{minutes // 60} h {minutes % 60} min'
  return f'{minutes} min {seconds} s' if minutes else f'{seconds} s'


def format_mesh(axis_sizes: Mapping[str, int]) -> str:
  """As in '8 devices (fsdp 4, expert 2)', or '1 device'."""
  axes = ', '.join(f'{axis} {size}' for axis, size in axis_sizes.items() if size > 1)
  return f'{math.prod(axis_sizes.values())} devices ({axes})' if axes else '1 device'


def printable(text: str) -> str:
  """Escapes control characters, so that a model's output cannot command a terminal."""
  return re.sub(r'[\x00-\x08\x0b-\x1f\x7f-\x9f]', lambda match: repr(match[0])[1:-1], text)


def finite_or_none(value: Any) -> Any:
  """The value with None for each NaN and infinity, which JSON cannot hold."""
  if isinstance(value, dict):
    return {key: finite_or_none(item) for key, item in value.items()}
  if isinstance(value, list):
    return list(map(finite_or_none, value))
  return None if isinstance(value, float) and not math.isfinite(value) else value
