"""Files of any supported format, read through an index that is built while they are checked."""

import base64
import collections
import functools
import hashlib
import logging
import pathlib
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import orjson

from paxml_moe import errors
from paxml_moe.data import cache, files, formats, parsing, records
from paxml_moe.data.formats import json_records, text
from paxml_moe.data.sources import base, read_ahead
from paxml_moe.utils.formatting import first_few

_ENTRY = struct.Struct('<iqII')  # A record's file, offset, length and checksum.
# The file number of a record that cannot be read in place (compressed, remote, or in a table), and
# is therefore copied into the cache as JSON.
_IN_THE_COPY = -1
_ANNOUNCED_BYTES = 100 << 20


class FileSource(base.Source):
  """The records of some files, in order. Their format and encoding do not affect that order."""

  def __init__(self, name: str, corpus: Sequence[files.DataFile]) -> None:
    self.name, self.files = name, corpus

  def fingerprint(self) -> str:
    return fingerprint(self.files)

  def open(self, parser: parsing.Parser) -> base.Corpus:
    row_limit = parser.row_limit and list(parser.row_limit)
    with cache.entry(
      self.files,
      parser.settings,
      lambda folder: self._index(parser, folder) | {'row_limit': row_limit},
      lambda built: 'long_examples' not in built['used_options'] or built['row_limit'] == row_limit,
    ) as (folder, summary):
      for warning in summary['warnings']:
        records.notify(warning)
      records.notify(self._describe(summary, parser.options), logging.INFO)
      if (folder / 'copy').stat().st_size:
        cache.announce(folder, f'An uncompressed copy of {self.name}')
      return _FileCorpus(self, parser, folder, summary)

  def scan(self, parser: parsing.Parser, survey: parsing.Survey) -> Iterator[records.Example]:
    for file in self.files:
      for parsed in parser.parse_all(*formats.read(file, parser.options), survey):
        yield parser.encode(parsed.document)
    self.check_not_empty(survey)

  def _index(self, parser: parsing.Parser, folder: pathlib.Path) -> dict[str, Any]:
    if (size := sum(file.size for file in self.files)) > _ANNOUNCED_BYTES:
      records.notify(
        f'Checking and indexing {self.name} ({size / 1e6:,.0f} MB), once.', logging.INFO
      )
    survey, layouts = parsing.Survey(), []
    with open(folder / 'index', 'wb') as index, open(folder / 'copy', 'wb') as copy:
      for number, file in enumerate(self.files):
        file_format, text_field = formats.detect(file, parser.options), None
        for parsed in parser.parse_all(*formats.read(file, parser.options, file_format), survey):
          text_field = parsed.text_field
          if parsed.record.span and parsed.part is None:
            where, (offset, raw) = number, parsed.record.span
          else:
            where, offset, raw = _IN_THE_COPY, copy.tell(), _as_json(parsed)
            copy.write(raw)
          index.write(_ENTRY.pack(where, offset, len(raw), zlib.crc32(raw)))
        layouts.append((file_format, text_field))
        if file_format in formats.TEXT_FORMATS:
          survey.used_options |= {'text_encoding', *['text_unit'] * (file_format == 'text')}
    self.check_not_empty(survey)
    survey.conclude(self.name)
    return {
      'batch_fields': sorted(survey.batch_fields(self.name)),
      'documents': survey.documents,
      'skipped': survey.skipped,
      'warnings': survey.warnings,
      'layouts': layouts,
      'facts': survey.describe(),
      'used_options': sorted(survey.used_options),
    }

  def _describe(self, summary: dict[str, Any], options: records.ReadOptions) -> str:
    count = records.counted(summary['documents'], 'document')
    facts = [f'{count} in {records.counted(len(self.files), "file")}']
    kinds = collections.Counter(kind for kind, _ in summary['layouts'])
    if 'text' in kinds and options.document_unit == 'line':
      facts.append('each line of text is one (see TEXT_UNIT)')
    elif 'text' in kinds and options.text_unit is None:
      facts.append('read as running text (if each line is an example, set TEXT_UNIT=line)')
    pairs = zip(self.files, summary['layouts'], strict=True)
    odd = [file.path.name for file, (kind, _) in pairs if kind != kinds.most_common(1)[0][0]]
    if odd:
      facts.append(f'among them {first_few(odd)}, in another format')
    return f'{self.name}: {"; ".join(facts + summary["facts"])}'


def fingerprint(corpus: Sequence[files.DataFile]) -> str:
  """A digest of every byte of the files, and not of their names or dates."""

  def summarize(_: pathlib.Path) -> dict[str, Any]:
    digest = hashlib.sha256()
    for file in corpus:
      with file.open(decompress=False) as stream:
        while block := stream.read(1 << 20):
          digest.update(block)
    return {'digest': digest.hexdigest()[:16]}

  with cache.entry(corpus, 'digest', summarize) as (_, summary):
    size = sum(file.size for file in corpus)
    return f'{records.counted(len(corpus), "file")}, {size:,} bytes, sha256 {summary["digest"]}'


def _as_json(parsed: parsing.Parsed) -> bytes:
  content = parsed.document.content
  decoded = {'text': content} if isinstance(content, str) else {}  # The field may hold bytes.
  return orjson.dumps(parsed.fields | decoded, _binary_as_base64)


def _binary_as_base64(value: Any) -> str:
  return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


class _FileCorpus(base.IndexedCorpus):
  def __init__(
    self, source: FileSource, parser: parsing.Parser, folder: pathlib.Path, summary: dict[str, Any]
  ) -> None:
    self._files, self._parser, self._folder = source.files, parser, folder
    self.is_remote = any(file.path.is_in_bucket for file in self._files)
    self._layouts, self._size = summary['layouts'], summary['documents']
    self.batch_fields, self.skipped_records = frozenset(summary['batch_fields']), summary['skipped']
    self.used_options = frozenset(summary['used_options'])
    self.cache_key = ([(file.name, file.version) for file in self._files], parser.settings)
    self._index, self._copy = (cache.OpenFile(folder / name) for name in ('index', 'copy'))
    decoder = json_records.decoder_for(parser.options)
    self._decode_json = functools.partial(json_records.decode, decoder=decoder, is_checked=True)

  def __len__(self) -> int:
    return self._size

  def example(self, index: int) -> records.Example:
    return self.fetch(index)()

  def content_keys(self) -> np.ndarray:
    """Each record's length and checksum, as one number."""
    entries = self._index.read_range(0, self._size * _ENTRY.size)
    return np.frombuffer(entries, 'V12,<u8')['f1']

  def fetch(self, index: int) -> read_ahead.Fetched:
    entry = self._index.read_range(index * _ENTRY.size, _ENTRY.size)
    number, offset, length, checksum = _ENTRY.unpack(entry)
    if number == _IN_THE_COPY:
      raw = self._copy.read_range(offset, length)
      if zlib.crc32(raw) != checksum:
        raise errors.RunError(f'The cached copy of the data is damaged. Delete {self._folder}.')
      return lambda: self._parser.example_of(orjson.loads(raw))
    raw = self._files[number].read_range(offset, length)
    if zlib.crc32(raw) != checksum:
      raise errors.UserError(f'{self._files[number].name} changed while the run was reading it.')
    file_format, text_field = self._layouts[number]
    decode = text.decode if file_format == 'text' else self._decode_json
    return lambda: self._parser.example(decode(raw), text_field)
