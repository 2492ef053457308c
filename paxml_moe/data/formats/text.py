"""Plain text, and the decoding that every text format shares."""

import codecs
import contextlib
import io
import json
import math
from collections.abc import Iterator
from typing import IO

from paxml_moe import errors
from paxml_moe.data import files, records

_HEAD_CHARS = 1 << 16
_MAX_BLANK_LINES = 100_000  # A tiny compressed file can expand to billions of blank lines.
BOM = '\ufeff'
# A passage ends at the first blank line after TEXT_UNIT bytes, or at any line after twice that.
_PASSAGE_PATIENCE = 2


@contextlib.contextmanager
def open_text(
  file: files.DataFile, options: records.ReadOptions, newline: str | None = None
) -> Iterator[IO[str]]:
  """The file as text. An invalid byte becomes a surrogate, so that it breaks one record only."""
  with file.open() as stream:
    encoding: str = json.detect_encoding(stream.read(4))
  if encoding == 'utf-8' and options.text_encoding:
    encoding = codecs.lookup(options.text_encoding).name
  with file.open() as stream:
    # UTF-8's byte-order mark stays in the text, where it counts towards the offsets of lines.
    on_error = 'strict' if encoding.startswith(('utf-16', 'utf-32')) else 'surrogateescape'
    yield io.TextIOWrapper(stream, encoding.removesuffix('-sig'), on_error, newline)


def head(file: files.DataFile, options: records.ReadOptions, size: int = _HEAD_CHARS) -> str:
  with open_text(file, options) as stream:
    return stream.read(size).lstrip(BOM)


def lines(file: files.DataFile, options: records.ReadOptions) -> Iterator[records.RawRecord]:
  """Each line as a record of UTF-8 bytes, with its line break."""
  limit = options.max_record_bytes
  in_place = file.path.is_local and not file.is_compressed()
  with open_text(file, options, newline='') as stream:
    in_place = in_place and getattr(stream, 'encoding', None) == 'utf-8'
    number = offset = blank = 0
    while line := stream.readline(limit + 2):
      number, blank = number + 1, blank + 1 if line.isspace() else 0
      if blank > _MAX_BLANK_LINES:
        raise errors.UserError(
          f'{file.name}, line {number}: more than {_MAX_BLANK_LINES:,} lines in a row are blank.'
        )
      raw = line.encode('utf-8', 'surrogateescape')
      if len(raw) > limit:
        yield records.RawRecord(number, options.too_large())
        while not line.endswith(('\n', '\r')) and (line := stream.readline(_HEAD_CHARS)):
          offset += len(line.encode('utf-8', 'surrogateescape'))
      else:
        yield records.RawRecord(number, raw, (offset, raw) if in_place else None)
      offset += len(raw)


def decode(raw: bytes) -> str:
  """The text of some whole lines, the same whichever system saved them."""
  text = raw.decode('utf-8', 'surrogateescape').lstrip(BOM)
  if '\r' in text:
    text = text.replace('\r\n', '\n').replace('\r', '\n')
  return text.strip('\n')


def read(file: files.DataFile, options: records.ReadOptions) -> Iterator[records.RawRecord]:
  found = lines(file, options)
  if options.document_unit != 'line':
    found = _passages(found, options)
  for number, value, span in found:
    yield records.RawRecord(number, decode(value) if isinstance(value, bytes) else value, span)


def _passages(
  found: Iterator[records.RawRecord], options: records.ReadOptions
) -> Iterator[records.RawRecord]:
  wanted = options.document_unit if isinstance(options.document_unit, int) else math.inf
  first, content, size = None, bytearray(), 0

  def passage(start: records.RawRecord) -> records.RawRecord:
    if len(content) > options.max_record_bytes:
      return records.RawRecord(start.number, options.too_large())
    raw = bytes(content)
    return records.RawRecord(start.number, raw, start.span and (start.span[0], raw))

  for line in found:
    is_broken = not isinstance(line.value, bytes)
    words = b'' if is_broken else line.value.removeprefix(codecs.BOM_UTF8).strip()
    if not is_broken and (first or words):
      first = first or line
      content += line.value
      size += len(words)
    is_long_enough = size >= wanted * (_PASSAGE_PATIENCE if words else 1)
    if first and (is_broken or is_long_enough or len(content) > options.max_record_bytes):
      yield passage(first)
      first, content, size = None, bytearray(), 0
    if is_broken:
      yield line
  if first:
    yield passage(first)
