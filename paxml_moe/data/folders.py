"""Decides which of the files in a folder are the data."""

import posixpath
import re
from collections.abc import Collection, Iterable, Sequence

from paxml_moe import errors
from paxml_moe.data import files, records
from paxml_moe.storage import Path, locate
from paxml_moe.utils.formatting import first_few

HELD_OUT_SPLITS = ('validation', 'valid', 'val', 'dev', 'eval', 'test')
TOKENIZED_MANIFEST, TOKENIZED_DOCUMENTS = 'tokenized.json', 'documents.bin'

_ALWAYS_DESCRIBES = re.compile(
  r'(readme|licen[sc]e)(\.md|\.txt)?|(dataset_infos?|dataset_dict|features|state)\.json', re.I
)
_PROBABLY_DESCRIBES = re.compile(
  r'(meta(data)?|manifest|info|stats|statistics|config|schema|croissant)\.json'
  r'|(change(s|log)|notice|citation|authors|contributing|datasheet|requirements)\.(md|txt)',
  re.I,
)
# A split's name within a path: train/, train-00000-of-00002.parquet, wiki.valid.txt.
_SPLIT = re.compile(rf'(?:^|[-_.])(train|{"|".join(HELD_OUT_SPLITS)})(?:ing)?(?:$|[-_.\d])', re.I)


def find(
  patterns: Iterable[str], is_training: bool, options: records.ReadOptions
) -> list[files.DataFile]:
  """The data files that some paths, globs and folders name: each once, and in a fixed order."""
  found = (file for pattern in patterns for file in _find(pattern, is_training, options))
  return list({file.name: file for file in found}.values())


def is_megatron(file: files.DataFile) -> bool:
  stem, suffix = posixpath.splitext(file.path.key)
  pair = ('.bin', '.idx')
  return suffix in pair and all(Path(file.path.fs, stem + other).exists() for other in pair)


def _find(pattern: str, is_training: bool, options: records.ReadOptions) -> list[files.DataFile]:
  path = locate(pattern)
  # Megatron names a .bin and .idx pair by their shared prefix.
  is_prefix = not path.exists() and Path(path.fs, f'{path.key}.idx').exists()
  matches = files.match(f'{pattern}.idx' if is_prefix else pattern)
  names = [(match if isinstance(match, Path) else match.path).name for match in matches]
  listed, only_describes = [], all(map(_ALWAYS_DESCRIBES.fullmatch, names))
  for name, match in zip(names, matches, strict=True):
    if only_describes or not _ALWAYS_DESCRIBES.fullmatch(name):
      listed += _in_folder(match, is_training, options) if isinstance(match, Path) else [match]
  if not listed:
    suffixes = ', '.join(f'.{suffix}' for suffix in files.FORMAT_OF_SUFFIX)
    raise errors.UserError(
      f'{pattern} holds no data files ({suffixes}). Name files of other kinds with a glob.'
    )
  if is_training and (held_out := _held_out_beside_train(set(map(_split_of, names)))):
    records.notify(f'{pattern} names the {held_out} split too, so it is trained on.')
  return listed


def _in_folder(
  folder: Path, is_training: bool, options: records.ReadOptions
) -> list[files.DataFile]:
  present = [file for file in files.walk(folder) if not _ALWAYS_DESCRIBES.fullmatch(file.path.name)]
  _check_tokenizing_finished(present, options)
  # Arrow and Megatron files are usually converted copies, so they are read only if the folder has
  # no other data. The cache-*.arrow files of `datasets` are never read.
  arrow = [file for file in present if file.named_format == 'arrow']
  data = (
    [file for file in present if file.named_format not in (None, 'arrow')],
    [file for file in arrow if not file.path.name.startswith('cache-')],
    [file for file in present if is_megatron(file)],
  )
  sure = [
    [file for file in kind if not _PROBABLY_DESCRIBES.fullmatch(file.path.name)] for kind in data
  ]
  is_current = options.reading_version > 1
  chosen = next(filter(None, [*sure, *data] if is_current else data), [])
  kept = {file.path for file in chosen}
  # Do not report .bin files as ignored: a tokenized corpus reads them through its manifest.
  left_out = [f for f in present if f.size and f.path not in kept and not f.name.endswith('.bin')]
  _report(folder, left_out, 'that seem not to be the data')
  return _of_split(folder, chosen, is_training) if is_current else chosen


def _check_tokenizing_finished(
  present: Sequence[files.DataFile], options: records.ReadOptions
) -> None:
  paths = {file.path for file in present}
  for file in present:
    if file.path.name == TOKENIZED_DOCUMENTS and file.path.parent / TOKENIZED_MANIFEST not in paths:
      message = (
        f'{file.path.parent} has no {TOKENIZED_MANIFEST}, so its tokenizing did not '
        'finish. Run --mode=tokenize for it again, or remove it.'
      )
      if options.reading_version > 1:
        raise errors.UserError(message)
      records.notify(message)


def _of_split(folder: Path, data: list[files.DataFile], is_training: bool) -> list[files.DataFile]:
  """The files of the split that this input is for, if the folder has train and another."""
  splits = {file: _split_of(posixpath.relpath(file.path.key, folder.key)) for file in data}
  if not (held_out := _held_out_beside_train(splits.values())):
    return data
  wanted = ('train', None) if is_training else (held_out,)
  _report(folder, [f for f in data if splits[f] not in wanted], f'outside its {wanted[0]} split')
  return [file for file in data if splits[file] in wanted]


def _held_out_beside_train(splits: Collection[str | None]) -> str | None:
  return next((split for split in HELD_OUT_SPLITS if split in splits and 'train' in splits), None)


def _split_of(relative_path: str) -> str | None:
  """The split that the outermost part of a path names, if any does."""
  matches = filter(None, map(_SPLIT.search, relative_path.split('/')))
  return next((match[1].lower() for match in matches), None)


def _report(folder: Path, left_out: Sequence[files.DataFile], reason: str) -> None:
  if left_out:
    names = [posixpath.relpath(file.path.key, folder.key) for file in left_out]
    records.notify(
      f'{folder}: left out {records.counted(len(left_out), "file")} {reason}: '
      f'{first_few(names)}. A glob would include them.'
    )
