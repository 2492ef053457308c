"""CSV and TSV, as spreadsheets save them: with any delimiter, and maybe a title on top."""

import csv
import io
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from paxml_moe import errors
from paxml_moe.data import fields, files, records
from paxml_moe.data.formats import json_records, text

_DELIMITERS = {'csv': ',;\t|', 'tsv': '\t,;|'}
_ONE_COLUMN = '\x1f'  # A delimiter that text does not hold.
_SAMPLE_CHARS = 1 << 20
_SAMPLE_ROWS = 100
_MAX_TITLE_ROWS = 20
_COLUMN_NAME = re.compile(r'(?!.*[.!?]$)(?=.*[^\W\d]|#)\S{1,40}( \S{1,20}){0,3}|')
_LIST_FIELDS = {'input_ids', 'messages', *fields.KINDS['input_ids'], *fields.KINDS['messages']}


class _Layout(NamedTuple):
  # Layouts compare by their first three entries; the greatest is the likeliest.
  names_a_known_field: bool
  has_columns: bool
  share_of_fitting_rows: float
  delimiter: str
  quoted: bool
  header_line: int
  header: list[str]


def read(file: files.File, options: records.ReadOptions) -> Iterator[records.Record]:
  csv.field_size_limit(max(csv.field_size_limit(), options.max_record_bytes))
  sample = text.head(file, _SAMPLE_CHARS)
  if not sample.strip():
    return
  layout = _find_layout(file, sample, options)
  keys = [records.field_key(name) for name in layout.header]
  for row in _rows(_lines(file, options), layout.delimiter, layout.quoted):
    if row.number <= layout.header_line:
      continue
    if not isinstance(row.value, list):
      yield row
    elif not _fits(row.value, layout.header):
      problem = (
        f'the row has {len(row.value)} cells, but the header on line {layout.header_line} has '
        f'{len(layout.header)}. A cell that holds {layout.delimiter!r} needs quotes.'
      )
      yield records.Record(row.number, records.BrokenRecordError(problem))
    elif row.value != layout.header:  # Joined files repeat it.
      cells = zip(layout.header, map(_cell, keys, row.value), strict=False)
      yield records.Record(row.number, dict(cells))


def _lines(file: files.File, options: records.ReadOptions) -> Iterator[str]:
  for line in text.lines(file, options):
    if not isinstance(line.value, bytes):
      raise errors.UserError(f'{file.name}, line {line.number}: {line.value}')
    yield text.decode(line.value) + '\n'


def _rows(lines: Iterable[str], delimiter: str, quoted: bool) -> Iterator[records.Record]:
  """The rows that are not blank, each with its first line's number."""
  quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
  reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)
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


def _width(cells: list[str]) -> int:
  return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _find_layout(file: files.File, sample: str, options: records.ReadOptions) -> _Layout:
  known = {records.field_key(options.text_field)} if options.text_field else set(fields.KINDS)
  delimiters = _DELIMITERS.get(file.named_format or '', _DELIMITERS['csv']) + _ONE_COLUMN
  # Tab-separated files often leave quotes unescaped, as ordinary characters.
  dialects = [(delimiter, True) for delimiter in delimiters] + [('\t', False)] * (
    file.named_format == 'tsv'
  )
  layouts = [layout for dialect in dialects if (layout := _layout(sample, known, *dialect))]
  if not layouts:
    raise errors.UserError(
      f"{file.name}, line 1: found no header row. Add one that names a column 'text', or rename "
      'the file to .txt if each line is a document.'
    )
  layout = max(layouts, key=lambda layout: layout[:3])
  names = [name for name in map(records.field_key, layout.header) if name]
  for name in names:
    if names.count(name) > 1:
      raise errors.UserError(
        f'{file.name}, line {layout.header_line}: two columns are named {name!r}. Rename one.'
      )
  return layout


def _layout(sample: str, known: set[str], delimiter: str, quoted: bool) -> _Layout | None:
  """How the sample reads in one dialect, or None if it has no header in that one."""
  rows = list(itertools.islice(_rows(io.StringIO(sample), delimiter, quoted), _SAMPLE_ROWS))
  if len(sample) >= _SAMPLE_CHARS - 1 and len(rows) > 1:
    rows.pop()  # The sample may end inside it.
  whole = [row for row in rows if isinstance(row.value, list)]
  if not whole:
    return None
  widths = [_width(row.value) for row in whole]
  usual_width = max(set(widths), key=lambda width: (widths.count(width), width))
  top = whole[:_MAX_TITLE_ROWS]
  # A title is narrower than the table, and data may hold the word 'text' too.
  first_wide = next((row for row in top if _width(row.value) >= usual_width), top[0])
  naming = [
    row
    for row in top
    if known & set(map(records.field_key, row.value)) and _looks_like_header(row.value)
    if row.number <= first_wide.number
    or not _looks_like_header(first_wide.value)
    or usual_width == 1
  ]
  header = naming[0] if naming else first_wide
  if not _looks_like_header(header.value):
    return None
  body = [row.value for row in rows if row.number > header.number]
  fitting = sum(isinstance(cells, list) and _fits(cells, header.value) for cells in body)
  share = fitting / len(body) if body else 1
  has_columns = len(header.value) > 1
  return _Layout(bool(naming), has_columns, share, delimiter, quoted, header.number, header.value)


def _looks_like_header(cells: list[str]) -> bool:
  return all(_COLUMN_NAME.fullmatch(cell.strip()) for cell in cells)
