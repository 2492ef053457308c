"""Readers that turn a file of each supported format into records, in bounded memory."""

import dataclasses
import re
from collections.abc import Callable, Iterator

from paxml_moe import errors
from paxml_moe.data import files, records, shapes
from paxml_moe.data.formats import binary, json_records, tables, text

_READERS: dict[str, tuple[Callable[..., Iterator[records.RawRecord]], str]] = {
  'text': (text.read, 'line'),
  'json': (json_records.read, 'line'),
  'csv': (tables.read, 'line'),
  'tsv': (tables.read, 'line'),
  'parquet': (binary.read_columns, 'row'),
  'arrow': (binary.read_columns, 'row'),
  'tfrecord': (binary.read_tfrecord, 'record'),
}
TEXT_FORMATS = ('text', 'json', 'csv', 'tsv')
_KNOWN_NAME = '|'.join(sorted(shapes.KNOWN_NAMES))
_OPENINGS = {
  'json': r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:',
  'csv': rf'(?i)(?=.*[,;\t])("?\w*"?[,;\t])*"?({_KNOWN_NAME})"?([,;\t]"?\w*"?)*\n',
}


def detect(file: files.DataFile, options: records.ReadOptions) -> str:
  """The format of a file: by its first bytes where they are certain, else by its name."""
  if file.named_format and file.named_format not in TEXT_FORMATS:
    return file.named_format
  if kind := binary.recognize(file):
    return kind
  start = text.head(file, options)
  if start.count('\0') > 1 + len(start) // 1000 or start.startswith(('PK\x03\x04', '%PDF')):
    raise errors.UserError(
      f'{file.name} is binary, and not in a supported format: {", ".join(_READERS)}.'
    )
  looks_like = next((kind for kind, start_of in _OPENINGS.items() if re.match(start_of, start)), '')
  if file.named_format == 'text' and looks_like:
    doubt = (
      f'{file.name} is named as plain text, but looks like {looks_like.upper()}. If it is, give it '
      f'the suffix .{looks_like}.'
    )
    if options.text_unit is None and options.reading_version > 2:
      raise errors.UserError(f'{doubt} To learn it as plain text, set TEXT_UNIT to line or file.')
    records.notify(doubt)
  return file.named_format or looks_like or 'text'


def read(
  file: files.DataFile, options: records.ReadOptions, file_format: str | None = None
) -> tuple[str, Iterator[records.RawRecord]]:
  """The words that come before a record's number in a message, and the records of a file."""
  reader, unit = _READERS[file_format or detect(file, options)]
  return f'{file.name}, {unit}', reader(file, options)


def read_prompts(
  file: files.DataFile, options: records.ReadOptions
) -> tuple[str, Iterator[records.RawRecord]]:
  """As `read`, for records to continue or score. In plain text, each line is one by default."""
  return read(file, dataclasses.replace(options, text_unit=options.text_unit or 'line'))
