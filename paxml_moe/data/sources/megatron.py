"""Megatron's indexed data sets: token ids in a .bin file, and where they lie in an .idx file."""

import hashlib
import posixpath
import struct
from collections.abc import Sequence

import numpy as np

from paxml_moe import errors
from paxml_moe.data import files, parsing, records
from paxml_moe.data.files import DataFile
from paxml_moe.data.sources import base, indexed_files, read_ahead

# An .idx file's header: magic, version, dtype code, number of sequences, number of documents + 1.
# Arrays follow: the sequences' int32 lengths, their int64 offsets, the int64 document boundaries.
_HEADER = struct.Struct('<9sQBQQ')
_MAGIC = b'MMIDIDX\0\0'
_DTYPES = {1: 'u1', 2: 'i1', 3: '<i2', 4: '<i4', 5: '<i8', 8: '<u2'}
_CHECKED_DOCUMENTS = 256
_HASHED_BYTES = 1 << 20


class MegatronSource(base.Source):
  """The documents of one or more pairs of files, as running text."""

  def __init__(self, name: str, found: Sequence[DataFile]) -> None:
    self.name = name
    stems = dict.fromkeys(posixpath.splitext(file.name)[0] for file in found)
    self._pairs = [(files.one(f'{stem}.idx'), files.one(f'{stem}.bin')) for stem in stems]

  def fingerprint(self) -> str:
    """A digest of each whole index, and of both ends of the ids, which may be terabytes."""
    digest = hashlib.sha256()
    for _, ids in self._pairs:
      for offset in (0, max(ids.size - _HASHED_BYTES, 0)):
        digest.update(ids.read_range(offset, min(_HASHED_BYTES, ids.size)))
    indexes = indexed_files.fingerprint([index for index, _ in self._pairs])
    return f'Megatron ids with the ends {digest.hexdigest()[:16]}, indexed by {indexes}'

  def open(self, parser: parsing.Parser) -> base.Corpus:
    base.check_ids_suffice(parser.limits, self.name)
    readers = read_ahead.index_readers([index for index, _ in self._pairs])
    pairs = zip(self._pairs, readers, strict=True)
    versions = [(file.name, file.version) for pair in self._pairs for file in pair]
    corpus = base.JoinedCorpus([_Pair(*pair, read, parser) for pair, read in pairs], versions)
    if not len(corpus):
      raise errors.UserError(f'The corpus {self.name} is empty.')
    checked = range(0, len(corpus), len(corpus) // _CHECKED_DOCUMENTS + 1)
    for _ in read_ahead.ReadAhead(corpus.fetch, corpus.is_remote).examples(checked):
      pass
    return corpus


class _Pair(base.IndexedCorpus):
  def __init__(
    self, index: DataFile, ids: DataFile, read_index: read_ahead.ReadRange, parser: parsing.Parser
  ) -> None:
    self._index, self._ids, self._read_index = index, ids, read_index
    self._vocab_size, self.is_remote = parser.limits.vocab_size, ids.path.is_in_bucket
    header = read_index(0, _HEADER.size).ljust(_HEADER.size)
    magic, version, code, self._sequences, edges = _HEADER.unpack(header)
    if (magic, version) != (_MAGIC, 1) or code not in _DTYPES:
      raise errors.UserError(f'{index.name} is not a Megatron index of version 1, of integer ids.')
    self._dtype, self._closed_documents = np.dtype(_DTYPES[code]), max(edges - 1, 0)
    self._offsets_at = _HEADER.size + 4 * self._sequences
    self._documents_at = self._offsets_at + 8 * self._sequences
    if index.size < self._documents_at + 8 * edges:
      raise errors.UserError(f'{index.name} is cut short.')
    if index.size > self._documents_at + 8 * edges:
      raise errors.UserError(f'{index.name} is multimodal, and only text is supported.')
    if ids.size != (size := self._span(0, self._sequences)[1]):
      raise errors.UserError(f'{ids.name} has {ids.size:,} bytes, but its index expects {size:,}.')
    self._last_edge = self._number(index.size - 8) if edges else 0

  def __len__(self) -> int:
    return self._closed_documents + max(self._sequences - self._last_edge, 0)

  def example(self, index: int) -> records.Example:
    if index < self._closed_documents:
      first, last = struct.unpack('<qq', self._read_index(self._documents_at + 8 * index, 16))
    else:  # Megatron also trains on the sequences after the last boundary, each as a document.
      first = self._last_edge + index - self._closed_documents
      last = first + 1
    start, end = self._span(first, last) if 0 <= first <= last <= self._sequences else (0, -1)
    if not 0 <= start <= end <= self._ids.size or (end - start) % self._dtype.itemsize:
      raise errors.UserError(f'{self._index.name}: document {index + 1} is damaged.')
    ids = np.frombuffer(self._ids.read_range(start, end - start), self._dtype)
    for extreme in (ids.max(initial=0), ids.min(initial=0)):
      if not 0 <= extreme < self._vocab_size:
        raise errors.UserError(
          f'{self._ids.name}, document {index + 1}: token id {extreme} is outside the vocabulary '
          f'of {self._vocab_size} (VOCAB_SIZE).'
        )
    return records.Example(ids.astype(np.int32), is_running_text=True)

  def _span(self, first: int, last: int) -> tuple[int, int]:
    """The bytes of the sequences [first, last), which lie one after another."""
    if first == last:
      return 0, 0
    start, last_start = (self._number(self._offsets_at + 8 * n) for n in (first, last - 1))
    return start, last_start + self._number(_HEADER.size + 4 * (last - 1), 4) * self._dtype.itemsize

  def _number(self, offset: int, size: int = 8) -> int:
    return int.from_bytes(self._read_index(offset, size), 'little', signed=True)
