"""Readers that turn a file of each supported format into records, in bounded memory."""

import re
from collections.abc import Iterator

from paxml_moe import errors
from paxml_moe.data import files, records
from paxml_moe.data.formats import binary, json_records, tables, text

_READERS = {
  'text': (text.read, 'line'),
  'json': (json_records.read, 'line'),
  'csv': (tables.read, 'line'),
  'tsv': (tables.read, 'line'),
  'parquet': (binary.read_parquet, 'row'),
  'tfrecord': (binary.read_tfrecord, 'record'),
}
_OPENINGS = {
  'json': re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:'),
  'csv': re.compile(r'(?=.*[,;\t])("?\w*"?[,;\t])*"?text"?([,;\t]"?\w*"?)*\n', re.IGNORECASE),
}


def detect(file: files.File) -> str:
  """The format of a file: by its first bytes where they are certain, else by its name."""
  with file.open() as stream:
    head = stream.read(12)
  if head.startswith(b'PAR1\x15'):
    return 'parquet'
  if file.named_format in ('parquet', 'tfrecord'):
    return file.named_format
  if binary.is_tfrecord(head):
    return 'tfrecord'
  start = text.head(file)
  if start.count('\0') > 1 + len(start) // 1000 or head.startswith((b'PK\x03\x04', b'%PDF')):
    raise errors.UserError(
      f'{file.name} is binary, and not in a supported format: {", ".join(_READERS)}.'
    )
  looks_like = next((kind for kind, opening in _OPENINGS.items() if opening.match(start)), 'text')
  if file.named_format == 'text' != looks_like:
    records.notify(
      f'{file.name} is read as plain text, but looks like {looks_like.upper()}. If it is, give it '
      f'the suffix .{looks_like}.'
    )
  return file.named_format or looks_like


def read(
  file: files.File, options: records.ReadOptions, file_format: str | None = None
) -> tuple[str, Iterator[records.Record]]:
  """The words that come before a record's number in a message, and the records of a file."""
  reader, unit = _READERS[file_format or detect(file)]
  return f'{file.name}, {unit}', reader(file, options)
