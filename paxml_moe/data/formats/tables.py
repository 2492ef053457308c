"""CSV and TSV, as spreadsheets save them: with any delimiter, and maybe a title on top."""

import csv
import io
import itertools
import logging
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from paxml_moe import errors
from paxml_moe.data import fields, files, records, shapes
from paxml_moe.data.formats import json_records, text

_DELIMITERS = ',;\t|\x1f'  # Text does not hold the last, so with it a row is one cell.
_SAMPLE_CHARS = 1 << 20
_SAMPLE_ROWS = 100
_LONGEST_NAME = 60
_MAX_TITLE_ROWS = 20
_MAX_TITLE_ROWS_OF_ONE_COLUMN = 4
_COLUMN_NAME = re.compile(r'(?!.*[.!?]$)(?=.*[^\W\d]|#)\S{1,40}( \S{1,20}){0,3}|')
_ONE_WORD = re.compile(r'\s*[\w-]*\s*')
_LIST_FIELDS = {'input_ids', 'messages', 'tools', *fields.BESIDE_INPUT_IDS}


class _Dialect(NamedTuple):
  delimiter: str
  quoted: bool = True
  padded: bool = False  # A space follows each delimiter.


class _Table(NamedTuple):
  dialect: _Dialect
  header: records.Record
  has_title: bool
  # Whether the header names a known field, whether it has columns, and the share of rows that fit.
  likelihood: tuple[bool, bool, float]


def read(file: files.File, options: records.ReadOptions) -> Iterator[records.Record]:
  csv.field_size_limit(max(csv.field_size_limit(), options.max_record_bytes))
  sample = text.head(file, options, _SAMPLE_CHARS)
  if not sample.strip():
    return
  dialect, header, has_title, (is_certain, _, _) = _find_table(file, sample, options)
  if has_title:
    message = f'{file.name}: the header is on line {header.number}; what is above it is not read.'
    records.notify(message, logging.INFO if is_certain else logging.WARNING)
  keys = [records.field_key(name) for name in header.value]
  for row in _rows(_lines(file, options), dialect):
    if row.number <= header.number:
      continue
    if row.value == header.value:
      records.notify(f'{file.name}: a row repeats the header, as in joined files, and is not read.')
    elif not isinstance(row.value, list):
      yield row
    elif _are_merged_rows(row.value, header.value, dialect):
      problem = 'a quote mark joins lines that each look like a row. Double it, or remove it.'
      yield records.Record(row.number, records.BrokenRecordError(problem))
    elif _fits(row.value, header.value):
      if dialect.delimiter == '\t' and len(keys) == 1 and '\n' in row.value[0]:
        records.notify(
          f'{file.name}: quote marks join several lines into one row. If each line is a document, '
          'remove the header and rename the file to .txt.'
        )
      cells = zip(header.value, map(_cell, keys, row.value), strict=False)
      yield records.Record(row.number, dict(cells))
    else:
      problem = (
        f'the row has {len(row.value)} cells, but the header has {len(header.value)}. A cell that '
        f'holds {dialect.delimiter!r} or a line break needs quotes.'
      )
      yield records.Record(row.number, records.BrokenRecordError(problem))


def _lines(file: files.File, options: records.ReadOptions) -> Iterator[str]:
  for line in text.lines(file, options):
    if not isinstance(line.value, bytes):
      raise errors.UserError(f'{file.name}, line {line.number}: {line.value}')
    yield text.decode(line.value) + '\n'


def _rows(lines: Iterable[str], dialect: _Dialect) -> Iterator[records.Record]:
  """The rows that are not blank, each with its first line's number."""
  reader = csv.reader(
    lines,
    delimiter=dialect.delimiter,
    quoting=csv.QUOTE_MINIMAL if dialect.quoted else csv.QUOTE_NONE,
    skipinitialspace=dialect.padded,
    strict=True,
  )
  while True:
    number = reader.line_num + 1
    try:
      cells = next(reader)
    except StopIteration:
      return
    except csv.Error as error:
      problem = f'a quoted cell is not closed properly ({error}).'
      yield records.Record(number, records.BrokenRecordError(problem))
    else:
      if any(map(str.strip, cells)):
        yield records.Record(number, cells)


def _cell(key: str, cell: str) -> Any:
  if key not in _LIST_FIELDS:
    return cell
  value = json_records.decode(cell)
  return value if isinstance(value, list) else cell or None


def _fits(cells: list[str], header: list[str]) -> bool:
  return len(cells) >= _width(header) and _width(cells) <= len(header)


def _are_merged_rows(cells: list[str], header: list[str], dialect: _Dialect) -> bool:
  """Whether each line of a quoted cell would be a row. Text seldom holds tabs in just that way."""
  if dialect.delimiter != '\t' or len(header) < 2:
    return False
  lines = [line for line in '\t'.join(cells).split('\n') if line.strip()]
  return len(lines) > 1 and all(line.count('\t') == len(header) - 1 for line in lines)


def _width(cells: list[str]) -> int:
  return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _find_table(file: files.File, sample: str, options: records.ReadOptions) -> _Table:
  named = (
    [options.text_field] if options.text_field else [*shapes.KNOWN_NAMES, *options.rename_fields]
  )
  known = set(map(records.field_key, named))
  dialects = [_Dialect(delimiter) for delimiter in _DELIMITERS]
  if file.named_format == 'tsv':  # Such files often leave quotes as ordinary characters.
    dialects = [_Dialect('\t'), _Dialect('\t', quoted=False), *dialects]
  tables = [table for dialect in dialects if (table := _read_as(sample, dialect, known))]
  if not tables:
    raise errors.UserError(
      f"{file.name}, line 1: found no header row. Add one that names a column 'text', name "
      'its column with TEXT_FIELD, or rename the file to .txt if each line is a document.'
    )
  table = max(tables, key=lambda table: table.likelihood)
  names = [name for name in map(records.field_key, table.header.value) if name]
  if repeated := [name for name in names if names.count(name) > 1]:
    raise errors.UserError(
      f'{file.name}, line {table.header.number}: two columns are named {repeated[0]!r}. Rename one.'
    )
  return table


def _read_as(sample: str, dialect: _Dialect, known: set[str]) -> _Table | None:
  """How the sample reads in one dialect, or None if it has no header in that one."""
  rows = list(itertools.islice(_rows(io.StringIO(sample), dialect), _SAMPLE_ROWS))
  if len(sample) >= _SAMPLE_CHARS - 1 and len(rows) > 1:
    rows.pop()  # The sample may end inside it.
  header = _header([row for row in rows if isinstance(row.value, list)], known)
  if header is None:
    return None
  has_columns = len(header.value) > 1
  if has_columns and not dialect.padded and all(name[:1] == ' ' for name in header.value[1:]):
    return _read_as(sample, dialect._replace(padded=True), known)
  body = [row.value for row in rows if row.number > header.number]
  fitting = [
    isinstance(cells, list)
    and _fits(cells, header.value)
    and not _are_merged_rows(cells, header.value, dialect)
    for cells in body
  ] or [True]
  likelihood = (bool(_columns_named(header, known)), has_columns, sum(fitting) / len(fitting))
  return _Table(dialect, header, header is not rows[0], likelihood)


def _header(rows: list[records.Record], known: set[str]) -> records.Record | None:
  """The row that names a known field, or else the first that is as wide as the table."""
  widths = [_width(row.value) for row in rows]
  usual = max(set(widths), key=lambda width: (widths.count(width), width), default=0)
  top = rows[:_MAX_TITLE_ROWS]
  wide = [row for row in top if _width(row.value) >= usual]
  # Where a title is as wide as the table, plain one-word names tell the header from it. A title of
  # several lines has to end with a blank one, or any short row could pass for the header.
  near_the_top = wide[:2]
  if usual == 1 and all(b.number == a.number + 1 for a, b in itertools.pairwise(wide[:2])):
    pairs = itertools.pairwise(wide[: _MAX_TITLE_ROWS_OF_ONE_COLUMN + 1])
    near_the_top += [row for above, row in pairs if row.number > above.number + 1][:1]
  plain = [row for row in near_the_top if _holds_names(row) and _are_single_words(row.value)]
  first = next(iter(plain + wide), None)
  for place, row in enumerate(top):
    ends_a_sentence = any(above.value[0].endswith(('.', '!', '?')) for above in top[1:place])
    for column in _columns_named(row, known):
      # Further down, 'text' may be a label in a column of labels.
      is_label = all(_are_single_words(later.value[column:][:1]) for later in rows[place + 1 :])
      is_label |= usual == 1 and place > 1 and row not in near_the_top and ends_a_sentence
      if not (first and row.number > first.number and is_label and _holds_names(first)):
        return row
  # Several words above one column may as well be its first document.
  return first if first and _holds_names(first) and (usual > 1 or plain) else None


def _columns_named(row: records.Record, known: set[str]) -> list[int]:
  columns = [place for place, cell in enumerate(row.value) if records.field_key(cell) in known]
  has_prose = any(len(cell) > _LONGEST_NAME or cell.endswith('.') for cell in row.value)
  return [] if has_prose and row.number > 1 else columns


def _holds_names(row: records.Record) -> bool:
  return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in row.value)


def _are_single_words(cells: list[str]) -> bool:
  return all(map(_ONE_WORD.fullmatch, cells))
