"""Turns what TRAIN_DATA or EVAL_DATA says into a `Source`."""

import math
import os
import re
import reprlib
from collections.abc import Mapping
from typing import Any

from paxml_moe import errors
from paxml_moe.data import files, folders, records
from paxml_moe.data.sources import (
  base,
  indexed_files,
  megatron,
  python_stdlib,
  streams,
  synthetic,
  tokenized,
)

_MAX_LISTED_PARTS = 16  # Up to this many listed files are evaluated separately; more, together.
_NOT_FILES = re.compile(rf'{synthetic.NAME}|{python_stdlib.NAME}|seqio:.+|hf:(?!//).+')


def parts_of(data: Any) -> list[Any]:
  """The parts of a mixture that have a weight. Other data is one part."""
  if not isinstance(data, Mapping):
    return [data]
  for name, weight in data.items():
    if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
      raise errors.UserError(f'The weight of {name} must be a number from 0 up, not {weight!r}.')
  if not any(data.values()):
    raise errors.UserError('The mixture is empty: no part has a weight above 0.')
  return list(filter(data.get, data))


def source(
  data: Any, is_training: bool, shape: tuple[int, int], options: records.ReadOptions
) -> base.Source:
  """The source that TRAIN_DATA or EVAL_DATA names. `shape` is that of a batch."""
  if isinstance(data, base.Source):
    return data
  names = _names(data)
  label = ', '.join(names)
  if not (named := next(filter(_NOT_FILES.fullmatch, names), None)):
    return _of_files(label, folders.find(names, is_training, options))
  if len(names) > 1:
    raise errors.UserError(f'A list holds only files. To mix in {named}, give a dict of weights.')
  if label == synthetic.NAME:
    return synthetic.Synthetic(is_training, *shape)
  if label == python_stdlib.NAME:
    return python_stdlib.PythonStdlib(is_training)
  if label.startswith('seqio:'):
    return streams.SeqioSource(label, is_training, shape[1])
  return streams.HuggingFaceSource(label, is_training)


def listed_parts(data: Any, is_training: bool, options: records.ReadOptions) -> Any:
  """A short list as a dict of parts, unless one is empty or two share a file."""
  if not isinstance(data, list | tuple) or not 1 < len(data) <= _MAX_LISTED_PARTS:
    return data
  each = [folders.find([name], is_training, options) for name in _names(data)]
  paths = [file.name for found in each for file in found]
  are_apart = len(set(paths)) == len(paths) and all(any(f.size for f in found) for found in each)
  return dict.fromkeys(data, 1) if are_apart else data


def _names(data: Any) -> list[str]:
  names = list(data) if isinstance(data, list | tuple) else [data]
  if not names or not all(isinstance(name, str | os.PathLike) for name in names):
    raise errors.UserError(
      f'Data cannot be {reprlib.repr(data)}. Give a path, a glob or a list of them, seqio:<task>, '
      'hf:<dataset>, python-stdlib, synthetic, or a dict of those to weights. Records in memory '
      'can only be an argument of paxml_moe.train.'
    )
  return [os.fspath(name) for name in names]


def _of_files(label: str, found: list[files.DataFile]) -> base.Source:
  if is_tokenized := any(map(tokenized.is_manifest, found)):
    others = [file for file in found if file.path.name not in tokenized.FILE_NAMES]
  elif len(others := [file for file in found if not folders.is_megatron(file)]) == len(found):
    return indexed_files.FileSource(label, found)
  if others:
    kind = 'a tokenized folder' if is_tokenized else "Megatron's files"
    raise errors.UserError(
      f'{label} names both {kind} and other files, such as {others[0].name}. Name one kind, or '
      'mix them with a dict of weights.'
    )
  return (tokenized.TokenizedSource if is_tokenized else megatron.MegatronSource)(label, found)
