"""The default corpus: the source of the installed Python's own library."""

import dataclasses
import os
import pathlib
import sysconfig
import zlib
from collections.abc import Iterator

from paxml_moe import errors
from paxml_moe.data import files, formats, parsing, records
from paxml_moe.data.sources import base, indexed_files

NAME = 'python-stdlib'
# Name prefixes to skip: third-party packages, test data, generated tables, machine-specific files.
_LEFT_OUT = (
  *('site-packages', 'dist-packages', 'test', 'idle_test', 'lib2to3', 'encodings', 'pydoc_data'),
  *('__', 'config-', '_sysconfig', 'sitecustomize', 'this.py'),
)
_IN_PASSAGES = records.ReadOptions(text_unit=1024)  # Short passages mix many files in every batch.
_HELD_OUT_BYTES = 200_000
_HELD_OUT_FILE_SIZES = range(2_000, 12_000)


class PythonStdlib(indexed_files.FileSource):
  """Passages of the library's training files, or of the few dozen that are held out."""

  def __init__(self, is_training: bool) -> None:
    super().__init__(NAME if is_training else f'{NAME} (held out)', _split(is_training))

  def open(self, parser: parsing.Parser) -> base.Corpus:
    corpus = super().open(dataclasses.replace(parser, options=_IN_PASSAGES))
    corpus.used_options &= {'add_bos'}  # The user's other read options do not apply here.
    return corpus

  def scan(self, parser: parsing.Parser, survey: parsing.Survey) -> Iterator[records.Example]:
    return super().scan(dataclasses.replace(parser, options=_IN_PASSAGES), survey)

  def passages(self) -> Iterator[str]:
    for file in self.files:
      yield from (record.value for record in formats.read(file, _IN_PASSAGES)[1])


def _split(is_training: bool) -> list[files.DataFile]:
  root = pathlib.Path(sysconfig.get_path('stdlib'))
  paths = []
  for folder, subfolders, names in os.walk(root):
    subfolders[:] = [name for name in subfolders if not name.startswith(_LEFT_OUT)]
    kept = [name for name in names if name == '__init__.py' or not name.startswith(_LEFT_OUT)]
    paths += [pathlib.Path(folder, name) for name in kept if name.endswith('.py')]
  if not paths:
    raise errors.UserError(f'This Python has no library source in {root}. Set TRAIN_DATA.')
  paths.sort(key=lambda path: (zlib.crc32(path.relative_to(root).as_posix().encode()), path))
  training, held_out, held_out_bytes = [], [], 0
  for file in map(files.one, map(str, paths)):
    if held_out_bytes < _HELD_OUT_BYTES and file.size in _HELD_OUT_FILE_SIZES:
      held_out.append(file)
      held_out_bytes += file.size
    else:
      training.append(file)
  return training if is_training else held_out
