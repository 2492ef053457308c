"""JSON Lines, JSON arrays, and objects that are printed over several lines."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

import orjson

from paxml_moe import errors
from paxml_moe.data import files, records
from paxml_moe.data.formats import text

_SPANS_LINES = re.compile(r'\s*(\[\s*([{"\]]|$)|\{[ \t]*\n)')
_SPACE = re.compile(f'[\\s{text.BOM}]*')
_CHUNK_CHARS = 1 << 16
_LONGEST_LITERAL = 16


def read(file: files.File, options: records.ReadOptions) -> Iterator[records.Record]:
  if _SPANS_LINES.match(text.head(file, options)):
    with text.open_text(file, options) as stream:
      yield from _Scanner(file.name, stream, options).values()
    return
  for line in text.lines(file, options):
    if not isinstance(line.value, bytes):
      yield line
    elif len(line.value) > _CHUNK_CHARS or text.decode(line.value).strip():
      yield records.Record(line.number, decode(line.value), line.span)


def decode(raw: bytes | str) -> Any:
  """The value on one line, or the error that says why there is none."""
  try:
    return orjson.loads(raw)
  except orjson.JSONDecodeError:
    pass
  # Python's slower parser also takes the NaN and Infinity that Python writes.
  try:
    return json.loads(text.decode(raw) if isinstance(raw, bytes) else raw)
  except (ValueError, RecursionError) as error:
    return records.BrokenRecordError(_describe(error))


def _describe(error: Exception) -> str:
  return f'not valid JSON ({getattr(error, "msg", error)}).'.replace(' starting at)', ')')


class _Scanner:
  """Reads JSON values one at a time from a sliding window over a file."""

  def __init__(self, name: str, stream: IO[str], options: records.ReadOptions) -> None:
    self._name, self._stream, self._options = name, stream, options
    self._decoder = json.JSONDecoder()
    self._window, self._at, self._line = '', 0, 1

  def values(self) -> Iterator[records.Record]:
    while next_char := self._peek():
      if next_char == '[':
        yield from self._array()
      else:
        yield self._value()

  def _array(self) -> Iterator[records.Record]:
    self._advance(self._at + 1)
    while self._peek() != ']':
      yield self._value()
      if self._peek() == ',':
        self._advance(self._at + 1)
      elif self._peek() != ']':
        raise self._error("not valid JSON (expected ',' or ']').")
    self._advance(self._at + 1)

  def _value(self) -> records.Record:
    while True:
      try:
        value, end = self._decoder.raw_decode(self._window, self._at)
        break
      except json.JSONDecodeError as error:
        is_cut_off = error.pos > len(self._window) - _LONGEST_LITERAL or 'Unterm' in error.msg
        if len(self._window) - self._at > self._options.max_record_bytes:
          raise self._error(str(self._options.too_large())) from None
        if not (is_cut_off and self._read_more()):
          self._advance(error.pos)
          raise self._error(_describe(error)) from None
      except (ValueError, RecursionError) as error:
        raise self._error(_describe(error)) from None
    record = records.Record(self._line, value)
    self._advance(end)
    return record

  def _peek(self) -> str:
    """The next character that is not a space, or '' at the end."""
    while True:
      space = _SPACE.match(self._window, self._at)
      self._advance(space.end() if space else self._at)
      if self._at < len(self._window) or not self._read_more():
        return self._window[self._at : self._at + 1]

  def _advance(self, to: int) -> None:
    self._line += self._window.count('\n', self._at, to)
    self._at = to

  def _read_more(self) -> bool:
    more = self._stream.read(max(_CHUNK_CHARS, (len(self._window) - self._at) // 2))
    if more:
      self._window, self._at = self._window[self._at :] + more, 0
    return bool(more)

  def _error(self, problem: str) -> errors.UserError:
    # Nothing marks where the next record starts, so this cannot be skipped.
    return errors.UserError(f'{self._name}, line {self._line}: {problem}')
