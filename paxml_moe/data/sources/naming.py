"""Turns what TRAIN_DATA or EVAL_DATA says into a `Source`."""

import os
from typing import Any

from paxml_moe import errors
from paxml_moe.data import folders, records
from paxml_moe.data.sources import (
  base,
  indexed_files,
  megatron,
  python_stdlib,
  streams,
  synthetic,
  tokenized,
)

_MAX_LISTED_PARTS = 16  # A longer list of files is evaluated as the shards of one corpus.


def source(
  data: Any, is_training: bool, shape: tuple[int, int], options: records.ReadOptions
) -> base.Source:
  """The source that TRAIN_DATA or EVAL_DATA names. `shape` is that of a batch."""
  if isinstance(data, base.Source):
    return data
  names = _names(data)
  for name in names:
    if named := _named_source(name, is_training, shape):
      if len(names) > 1:
        raise errors.UserError(
          f'A list holds only files. To mix in {name}, give a dict of weights.'
        )
      return named
  label, found = ', '.join(names), folders.find(names, is_training, options)
  if any(map(tokenized.is_manifest, found)):
    return tokenized.TokenizedSource(label, found)
  others = [file for file in found if not folders.is_megatron(file)]
  if not others:
    return megatron.MegatronSource(label, found)
  if len(others) < len(found):
    raise errors.UserError(
      f"{label} names both Megatron's files and others, such as {others[0].name}. Name one kind, "
      'or mix them with a dict of weights.'
    )
  return indexed_files.FileSource(label, found)


def name_of(data: Any) -> str:
  return data.name if isinstance(data, base.Source) else ', '.join(_names(data))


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
      f'Data cannot be {data!r}. Give a path, a glob or a list of them, seqio:<task>, '
      'hf:<dataset>, python-stdlib, synthetic, or a dict of those to weights.'
    )
  return [os.fspath(name) for name in names]


def _named_source(name: str, is_training: bool, shape: tuple[int, int]) -> base.Source | None:
  if name == synthetic.NAME:
    return synthetic.Synthetic(is_training, *shape)
  if name == python_stdlib.NAME:
    return python_stdlib.PythonStdlib(is_training)
  prefix, _, rest = name.partition(':')
  if prefix == 'seqio' and rest:
    return streams.SeqioSource(rest, is_training, shape[1])
  if prefix == 'hf' and rest and not rest.startswith('//'):  # hf:// URLs name plain files.
    return streams.HuggingFaceSource(rest, is_training)
  return None
