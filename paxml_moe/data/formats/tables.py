"""CSV and TSV, as spreadsheets and pandas save them. Every cell is text, but for token lists."""

import contextlib
import csv
import io
import itertools
import json
import logging
import re
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from paxml_moe import errors
from paxml_moe.data import fields, files, records, shapes
from paxml_moe.data.formats import text

_DELIMITERS = ',;\t|\x1f'  # No text holds \x1f, so that delimiter reads a file as one column.
_SAMPLE_CHARS, _SAMPLE_ROWS, _MAX_TITLE_ROWS = 1 << 20, 100, 20
_LONGEST_NAME = 60
_COLUMN_NAME = re.compile(r'\s*((?!.*[.!?]\s*$)(?=.*[^\W\d]|#)\S{1,40}( \S{1,20}){0,3})?\s*')
_ONE_WORD = re.compile(r'\s*[\w-]*\s*')
_NUMPY_SEPARATOR = re.compile(r'(?<=[\w\]])\s+(?=[-\w\[])')


class _Table(NamedTuple):
  """One way to read a file. Tables compare by their first three fields, in which more is better."""

  names_known_field: bool
  has_columns: bool
  share_that_fits: float
  dialect: dict[str, Any]  # The keyword arguments for `csv.reader`.
  header: records.RawRecord
  has_title: bool


def read(file: files.DataFile, options: records.ReadOptions) -> Iterator[records.RawRecord]:
  csv.field_size_limit(max(csv.field_size_limit(), options.max_record_bytes))
  if not (sample := text.head(file, options, _SAMPLE_CHARS)).strip():
    return
  is_certain, _, _, dialect, header, has_title = _find_table(file, sample, options)
  if has_title:
    message = f'{file.name}: the header is on line {header.number}; what is above it is not read.'
    records.notify(message, logging.INFO if is_certain else logging.WARNING)
  names = _column_names(file, header)
  renames = {records.field_key(old): new for old, new in options.rename_fields.items()}
  keys = [records.field_key(renames.get(key, key)) for key in map(records.field_key, names)]
  for row in _rows(_lines(file, options), dialect):
    if row.number <= header.number:
      continue
    if row.value == header.value:
      records.notify(f'{file.name}: a row repeats the header, as in joined files, and is not read.')
    elif problem := _problem(row.value, header.value, dialect['delimiter']):
      yield records.RawRecord(row.number, records.BrokenRecordError(problem))
    else:
      if dialect['delimiter'] == '\t' and len(keys) == 1 and '\n' in row.value[0]:
        records.notify(
          f'{file.name}: quote marks join several lines into one row. If each line is a document, '
          'remove the header, rename the file to .txt, and set TEXT_UNIT=line.'
        )
      yield records.RawRecord(
        row.number, dict(zip(names, map(_cell, keys, row.value), strict=False))
      )


def _lines(file: files.DataFile, options: records.ReadOptions) -> Iterator[str]:
  for line in text.lines(file, options):
    if not isinstance(line.value, bytes):
      raise errors.UserError(f'{file.name}, line {line.number}: {line.value}')
    yield text.decode(line.value) + '\n'


def _rows(lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[records.RawRecord]:
  """The cells of each row that is not blank, or its `csv.Error`, with its first line's number."""
  reader = csv.reader(lines, strict=True, **dialect)
  while True:
    number = reader.line_num + 1
    try:
      if any(map(str.strip, cells := next(reader))):
        yield records.RawRecord(number, cells)
    except csv.Error as error:
      yield records.RawRecord(number, error)
    except StopIteration:
      return


def _column_names(file: files.DataFile, header: records.RawRecord) -> list[str]:
  """The header's names, which differ. Unnamed columns after the first get those of pandas."""
  keys = list(map(records.field_key, header.value))
  if repeated := [key for key in keys if key and keys.count(key) > 1]:
    raise errors.UserError(
      f'{file.name}, line {header.number}: two columns are named {repeated[0]!r}. Rename one.'
    )
  named = enumerate(header.value)
  return [name if keys.index(keys[n]) == n else f'Unnamed: {n}' for n, name in named]


def _cell(key: str, cell: str) -> Any:
  """A cell's text, or the numbers of a per-token field as JSON, Python or NumPy prints them."""
  if key in ('input_ids', *fields.BESIDE_INPUT_IDS) and cell.lstrip().startswith('['):
    spelt = _NUMPY_SEPARATOR.sub(',', re.sub(r'(?<=\d)\.(?!\d)', '.0', cell.lower()))
    with contextlib.suppress(ValueError, RecursionError):
      return json.loads(re.sub(r'none|nan|-?inf\w*', 'null', spelt))
  is_list = key in ('input_ids', 'messages', 'tools', *fields.BESIDE_INPUT_IDS)
  return None if is_list and not cell else cell


def _problem(cells: list[str] | csv.Error, header: list[str], delimiter: str) -> str | None:
  """Why a row does not fit under the header, if it does not."""
  if isinstance(cells, csv.Error):
    return f'a quoted cell is not closed properly ({cells}).'
  if delimiter == '\t' and len(header) > 1:
    # Detect a stray quote that merged several TSV rows into one: each line then has as many tabs as
    # the header. Lines that start with a tab are taken for indented code instead.
    lines = [line for line in '\t'.join(cells).split('\n') if line.strip()]
    are_rows = len(lines) > 1 and all(line.count('\t') == len(header) - 1 for line in lines)
    if are_rows and not any(line.startswith('\t') for line in lines[1:]):
      return 'a quote mark joins lines that each look like a row. Double it, or remove it.'
  if len(cells) != len(header) and (len(cells) < _width(header) or _width(cells) > len(header)):
    return (
      f'the row has {len(cells)} cells, but the header has {len(header)}. A cell that holds '
      f'{delimiter!r} or a line break needs quotes.'
    )
  return None


def _width(cells: list[str]) -> int:
  return max((place for place, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _find_table(file: files.DataFile, sample: str, options: records.ReadOptions) -> _Table:
  """Tries each dialect. `csv.Sniffer` and CleverCSV misjudge prose, and a single column."""
  named = (
    [options.text_field] if options.text_field else [*shapes.KNOWN_NAMES, *options.rename_fields]
  )
  known = set(map(records.field_key, named))
  dialects: list[dict[str, Any]] = [{'delimiter': delimiter} for delimiter in _DELIMITERS]
  if file.named_format == 'tsv':  # TSV files often treat quotes as ordinary characters.
    dialects = [{'delimiter': '\t'}, {'delimiter': '\t', 'quoting': csv.QUOTE_NONE}, *dialects]
  tables = [table for dialect in dialects if (table := _read_as(sample, dialect, known))]
  if not tables:
    raise errors.UserError(
      f"{file.name}, line 1: found no header row. Add one that names a column 'text', or name its "
      'column with TEXT_FIELD. If each line is a document, rename the file to .txt and set '
      'TEXT_UNIT=line.'
    )
  return max(tables, key=lambda table: table[:3])


def _read_as(sample: str, dialect: dict[str, Any], known: set[str]) -> _Table | None:
  """How the sample reads in one dialect, or None if it has no header in that one."""
  rows = list(itertools.islice(_rows(io.StringIO(sample), dialect), _SAMPLE_ROWS))
  if len(sample) >= _SAMPLE_CHARS - 1 and len(rows) > 1:
    rows.pop()  # The sample may end in the middle of its last row.
  if not (header := _header([row for row in rows if isinstance(row.value, list)], known)):
    return None
  rest = header.value[1:]
  if rest and 'skipinitialspace' not in dialect and all(name.startswith(' ') for name in rest):
    return _read_as(sample, dialect | {'skipinitialspace': True}, known)
  body = [row.value for row in rows if row.number > header.number]
  fits = [not _problem(cells, header.value, dialect['delimiter']) for cells in body] or [True]
  is_known = bool(_known_columns(header, known))
  return _Table(is_known, bool(rest), statistics.fmean(fits), dialect, header, header != rows[0])


def _header(rows: list[records.RawRecord], known: set[str]) -> records.RawRecord | None:
  """The row that names a known field, or else the first that is as wide as the table."""
  usual = max(statistics.multimode(_width(row.value) for row in rows), default=0)
  wide = [row for row in rows[:_MAX_TITLE_ROWS] if _width(row.value) >= usual]
  # A title line above the header may have as many cells as the header, so prefer a row whose cells
  # are single words. The candidates are the first two full-width rows and, in a one-column file,
  # the first row near the top that follows a blank line.
  near_the_top = wide[:2]
  if usual == 1:
    pairs = itertools.pairwise(wide[:5])
    near_the_top += [row for above, row in pairs if row.number > above.number + 1][:1]
  plain = [row for row in near_the_top if _holds_names(row) and _are_single_words(row.value)]
  first = next((row for row in (plain + wide)[:1] if _holds_names(row)), None)
  for place, row in enumerate(rows[:_MAX_TITLE_ROWS]):
    follows_prose = any(above.value[0].endswith(('.', '!', '?')) for above in rows[1:place])
    for column in _known_columns(row, known):
      # Below the first row, a cell such as 'text' may be a class label and not a column's name.
      is_label = all(_are_single_words(later.value[column:][:1]) for later in rows[place + 1 :])
      is_label |= usual == 1 and follows_prose and row not in near_the_top
      if not (first and row.number > first.number and is_label):
        return row
  # A one-column file's first row is a header only if it is one word; otherwise it may be data.
  return first if usual > 1 or plain else None


def _known_columns(row: records.RawRecord, known: set[str]) -> list[int]:
  columns = [place for place, cell in enumerate(row.value) if records.field_key(cell) in known]
  has_prose = any(len(cell) > _LONGEST_NAME or cell.endswith('.') for cell in row.value)
  return [] if has_prose and row.number > 1 else columns


def _holds_names(row: records.RawRecord) -> bool:
  return all(map(_COLUMN_NAME.fullmatch, row.value))


def _are_single_words(cells: list[str]) -> bool:
  return all(map(_ONE_WORD.fullmatch, cells))
