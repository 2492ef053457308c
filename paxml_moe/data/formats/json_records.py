"""JSON Lines, JSON arrays, and objects that are printed over several lines."""

import contextlib
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import orjson

from paxml_moe import errors
from paxml_moe.data import files, records, shapes
from paxml_moe.data.formats import text

_SPANS_LINES = re.compile(r'\s*(\[\s*([{"\]]|$)|\{(.*[\[{])?[ \t]*\n)')
# These patterns match the text between two records: at a file's top level, and inside an array.
_AT_TOP = re.compile(rf'(?:[\s{text.BOM}]|\[\s*\])*+(?P<opens>\[\s*)?')
_IN_ARRAY = re.compile(rf'\s*(?:,?\s*\]{_AT_TOP.pattern}|(?P<comma>,\s*))')
_CHUNK_CHARS = 1 << 16
_LONGEST_LITERAL = 16


def read(file: files.DataFile, options: records.ReadOptions) -> Iterator[records.RawRecord]:
  decoder = decoder_for(options)
  if _SPANS_LINES.match(text.head(file, options)):
    with text.open_text(file, options) as stream:
      yield from _values(file.name, stream, options, decoder)
    return
  for line in text.lines(file, options):
    if not isinstance(line.value, bytes):
      yield line
    elif len(line.value) > _CHUNK_CHARS or text.decode(line.value).strip():
      yield records.RawRecord(line.number, decode(line.value, decoder), line.span)


def decode(raw: bytes, decoder: json.JSONDecoder, is_checked: bool = False) -> Any:
  """The value on one line, or the error that says why there is none. Most need only orjson."""
  with contextlib.suppress(orjson.JSONDecodeError, orjson.JSONEncodeError):
    value = orjson.loads(raw)
    # orjson silently drops a repeated key, so detect one by re-serializing and counting colons.
    if is_checked or orjson.dumps(value).count(b':') == raw.count(b':'):
      return value
  try:
    return decoder.decode(text.decode(raw))
  except (ValueError, RecursionError, records.BrokenRecordError) as error:
    return records.BrokenRecordError(_describe(error))


def decoder_for(options: records.ReadOptions) -> json.JSONDecoder:
  """Python's slower decoder, which shows repeated keys, and takes NaN and Infinity."""
  is_current = options.reading_version > 2  # False for a job of release 0.1.0 or 0.2.0.

  def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    for key, value in pairs if len(found) < len(pairs) else ():
      if value and isinstance(value, str | list | dict) and value != found[key]:
        if is_current:
          raise records.BrokenRecordError(f'an object has the key {key!r} twice. Rename one.')
        if key in (*shapes.KNOWN_NAMES, 'content', 'value', options.text_field):
          raise records.MisreadError.of(f'read only the last of two keys {key!r}')
    return found

  def constant(name: str) -> float | None:
    return None if name == 'NaN' and is_current else float(name)  # pandas writes NaN for null.

  return json.JSONDecoder(object_pairs_hook=as_dict, parse_constant=constant)


def _describe(error: Exception) -> str:
  if isinstance(error, records.BrokenRecordError):
    return str(error)
  return f'not valid JSON ({getattr(error, "msg", error)}).'.replace(' starting at)', ')')


def _values(
  name: str, stream: IO[str], options: records.ReadOptions, decoder: json.JSONDecoder
) -> Iterator[records.RawRecord]:
  """Gives the decoder a sliding window of the file, so that an array need not fit in memory.

  ijson would do so too, but it refuses NaN, and turns half a surrogate pair into '?'.
  """
  window, at, line, in_array, has_more = '', 0, 1, False, True
  while True:
    try:
      if not (gap := (_IN_ARRAY if in_array else _AT_TOP).match(window, at)):
        spaces = len(window) - at - len(window[at:].lstrip())
        raise json.JSONDecodeError("Expecting ',' or ']'", window, at + spaces)
      if gap.end() == len(window) and not (has_more or gap.lastgroup):
        return
      value, end = decoder.raw_decode(window, gap.end())
    except (ValueError, RecursionError, records.BrokenRecordError) as error:
      place, problem = getattr(error, 'pos', gap.end() if gap else at), _describe(error)
      if len(window) - at > options.max_record_bytes:
        problem = str(options.too_large())
      elif has_more and (place > len(window) - _LONGEST_LITERAL or 'Unterminated' in problem):
        more = stream.read(max(_CHUNK_CHARS, (len(window) - at) // 2))
        window, at, has_more = window[at:] + more, 0, bool(more)
        continue
      line += window.count('\n', at, place)
      # A broken record cannot be skipped here, because nothing marks where the next one starts.
      raise errors.UserError(f'{name}, line {line}: {problem}') from None
    yield records.RawRecord(line + window.count('\n', at, gap.end()), value)
    line, at, in_array = line + window.count('\n', at, end), end, bool(gap.lastgroup)
