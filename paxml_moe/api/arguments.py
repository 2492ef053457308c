"""Turns Python's values into those that a config holds. Data in memory becomes a file.

From there on it is read like any other data, and a job that was trained on it resumes from its
folder alone.
"""

import glob
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import fiddle as fdl
import numpy as np
import orjson

from paxml_moe.data import records
from paxml_moe.data.sources import Source
from paxml_moe.errors import UserError, explaining_write_errors, prefixed
from paxml_moe.jobs import given_data
from paxml_moe.storage import Path

_SAMPLE_STRINGS, _BATCH_ROWS = 100, 1000
# One line that has a suffix, a slash or a star, or a single word of ASCII.
_LIKE_A_PATH = re.compile(r'[^\n]*(\.[A-Za-z]\w{0,7}|[/*]\S*)|[!-~]+')
_IS_NO_FILE = re.compile(r'\w+://|hf:|seqio:|(synthetic|python-stdlib)$')


def plain(value: Any) -> Any:
  """The value with paths, runs and NumPy's numbers as strings and Python's numbers."""
  if hasattr(value, 'as_place'):  # A model, which refuses if no folder has its weights.
    return value.as_place()
  if isinstance(value, os.PathLike):
    return os.fspath(value)
  if isinstance(value, np.generic):
    return value.item()
  if type(value) in (list, tuple):
    return type(value)(map(plain, value))
  return {plain(key): plain(item) for key, item in value.items()} if type(value) is dict else value


def knobs_of(given: Mapping[str, Any], home: Callable[[], Path]) -> dict[str, Any]:
  """Plain knobs, with any data in memory written to the job folder that `home` returns."""
  return {
    name: as_named_data(name, value, home) if name in given_data.KNOBS else plain(value)
    for name, value in given.items()
  }


def as_named_data(knob: str, data: Any, home: Callable[[], Path]) -> Any:
  """What TRAIN_DATA takes on the command line, for data that may be in memory."""
  if is_in_memory(data):
    return _written(knob, records_in(knob, data), home())
  if isinstance(data, list | tuple) and not any(map(_may_exist, plain(data[:_SAMPLE_STRINGS]))):
    raise UserError(
      f'{knob}: no file matches {plain(data[0])!r}. If these are texts, write each as '
      "{'text': ...}."
    )
  if not isinstance(data, Mapping):
    return plain(data)
  if not is_mixture(data):
    raise UserError(
      f'{knob} is a dict, and so a mixture, whose values are weights. Give one split, as in '
      f'data[{next(iter(data))!r}], or a list of records.'
    )
  parts = {as_named_data(knob, part, home): plain(weight) for part, weight in data.items()}
  if len(parts) < len(data):
    raise UserError(f'Two parts of {knob} are the same data. Give it once, with both weights.')
  return parts


def is_in_memory(data: Any) -> bool:
  is_named = data is None or isinstance(data, str | os.PathLike | Source | fdl.Buildable | Mapping)
  return not (is_named or _is_list_of_paths(data))


def is_mixture(data: Mapping[Any, Any]) -> bool:
  return all(isinstance(weight, int | float | np.number) for weight in data.values())


def records_in(what: str, data: Any) -> Iterator[Any]:
  """The records of a list, an array, a `datasets.Dataset`, or a data frame."""
  if not hasattr(data, '__len__') or isinstance(data, set | frozenset):
    raise UserError(
      f'{what} cannot be a {type(data).__name__}, which has no length or no order. Give a path, '
      'a list of records or a datasets.Dataset, or subclass paxml_moe.data.sources.StreamSource.'
    )
  if hasattr(data, 'column_names') and hasattr(data, 'iter'):  # A Dataset is far faster in batches.
    for batch in data.iter(_BATCH_ROWS):
      yield from map(records.without_nested_nulls, _rows_of(batch))
  else:
    yield from _rows_of(data)


def _rows_of(table: Any) -> Iterable[Any]:
  """The rows of a dict of columns, or of a table of pandas, Polars or Arrow. Else the items."""
  if isinstance(table, Mapping):
    return (dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True))
  if hasattr(table, 'iterrows'):  # pandas has NaN for a field that a record lacks.
    return table.astype(object).where(table.notna(), None).to_dict('records')
  if hasattr(table, 'iter_rows'):
    return table.iter_rows(named=True)
  return table.to_pylist() if hasattr(table, 'to_pylist') else table


def as_record(item: Any) -> Any:
  """A text, a chat or a list of token ids as the record that holds it."""
  item = item.tolist() if hasattr(item, 'tolist') else item
  if isinstance(item, str):
    return {'text': item}
  if isinstance(item, Sequence) and item:
    return {'messages' if isinstance(item[0], Mapping) else 'input_ids': list(item)}
  return item


def _is_list_of_paths(data: Any) -> bool:
  """Strings are texts only if most could not be paths, so that a mistyped path stays an error."""
  sample = data[:_SAMPLE_STRINGS] if isinstance(data, list | tuple) else ()
  if not (sample and all(isinstance(item, str | os.PathLike) for item in sample)):
    return False
  names = map(os.fspath, sample)
  paths = sum(bool(_LIKE_A_PATH.fullmatch(name)) or os.path.exists(name) for name in names)
  return 2 * paths >= len(sample)


def _may_exist(name: str) -> bool:
  if _IS_NO_FILE.match(name) or os.path.exists(name):
    return True
  return any(glob.iglob(os.path.expanduser(name) + '*', recursive=True))


def _written(knob: str, items: Iterable[Any], home: Path) -> str:
  """Writes JSON Lines, named for their content. A file that a job has read is never changed."""
  digest, options = hashlib.sha256(), orjson.OPT_APPEND_NEWLINE | orjson.OPT_SERIALIZE_NUMPY
  with tempfile.TemporaryFile() as lines, explaining_write_errors(home):
    for number, item in enumerate(items, 1):
      with prefixed(f'{knob}, record {number}, cannot be written as JSON:', TypeError):
        line = orjson.dumps(as_record(item), _as_json, options)
      digest.update(line)
      lines.write(line)
    if not lines.tell():
      raise UserError(f'{knob} is empty.')
    path = given_data.file_in(home, digest.hexdigest())
    if path.size() != lines.tell():
      lines.seek(0)
      path.write_chunks(iter(lambda: lines.read(1 << 24), b''))
  return str(path)


def _as_json(value: Any) -> Any:
  if hasattr(value, 'isoformat'):
    return value.isoformat()
  if not hasattr(value, 'tolist'):
    raise TypeError(type(value).__name__)
  return value.tolist()
