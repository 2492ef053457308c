"""The tokenize-once format: a folder that opens at once, whatever the size of the corpus.

tokens.bin       For each document, its token ids, then one byte a token if it has a loss mask.
documents.bin    For each document, an `_ENTRY`.
tokenized.json   The manifest. It is written last, so a folder that has one is complete.
"""

import hashlib
import itertools
import json
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import files, folders, parsing, records
from paxml_moe.data.sources import base, read_ahead
from paxml_moe.storage import Path

_MANIFEST, _DOCUMENTS = folders.TOKENIZED_MANIFEST, folders.TOKENIZED_DOCUMENTS
_TOKENS = 'tokens.bin'
FILE_NAMES = (_MANIFEST, _DOCUMENTS, _TOKENS)
_FORMAT_VERSION = 1
# A document's offset, length, CRC-32, bytes per id, and flags for a loss mask and for running text.
_ENTRY = struct.Struct('<qIIB??')
_LENGTH_AND_MASK = np.dtype(
  {'names': ['length', 'has_mask'], 'formats': ['<u4', '?'], 'offsets': [8, 17], 'itemsize': 19}
)
_BYTES_AT_ONCE = _ENTRY.size << 16


def is_manifest(file: files.DataFile) -> bool:
  """Whether this file marks a tokenized folder."""
  return file.path.name == _MANIFEST and (file.path.parent / _DOCUMENTS).exists()


def write(source: base.Source, parser: parsing.Parser, output: str) -> dict[str, Any]:
  """Tokenizes a source into the folder `output`, and returns the manifest."""
  folder = Path.of(output)
  if folder.is_file() or {file.name for file in folder.children()} - {_TOKENS, _DOCUMENTS}:
    raise errors.UserError(f'{output} is not empty. Name a new folder for the tokenized corpus.')
  try:
    # Write an empty file first, so that an interrupted run can be detected: a cloud bucket does not
    # list a file that is still being written.
    (folder / _DOCUMENTS).write(b'')
    with (folder / _TOKENS).open('wb') as tokens, (folder / _DOCUMENTS).open('wb') as documents:
      manifest = _write_examples(source, parser, tokens, documents)
    (folder / _MANIFEST).write(json.dumps(manifest, indent=2))
  except OSError as error:
    raise errors.RunError(f'Cannot write to {output}: {error}') from None
  return manifest


def _write_examples(
  source: base.Source, parser: parsing.Parser, tokens: IO[bytes], documents: IO[bytes]
) -> dict[str, Any]:
  survey, digest = parsing.Survey(), hashlib.sha256()
  count = total = offset = largest_id = longest_masked = 0
  for example in source.scan(parser, survey):
    if any(getattr(example, name) is not None for name in records.BATCH_FIELDS.values()):
      raise errors.UserError(
        f'{source.name} holds rollouts, and a tokenized folder keeps only input_ids and loss_mask. '
        'Train on the rollouts as they are.'
      )
    ids, has_mask = example.input_ids, example.loss_mask is not None
    largest = int(ids.max(initial=0))
    width = 2 if largest < 1 << 16 else 4
    raw = ids.astype(f'<u{width}').tobytes()
    if example.loss_mask is not None:
      raw += example.loss_mask.astype(np.uint8).tobytes()
    entry = _ENTRY.pack(offset, len(ids), zlib.crc32(raw), width, has_mask, example.is_running_text)
    tokens.write(raw)
    documents.write(entry)
    digest.update(entry)
    count, total, offset = count + 1, total + len(ids), offset + len(raw)
    largest_id, longest_masked = max(largest_id, largest), max(longest_masked, len(ids) * has_mask)
  survey.conclude(source.name)
  survey.log(source.name)
  tokenizer = parser.tokenizer if 'tokenizer' in survey.used_options else None
  return {
    'format_version': _FORMAT_VERSION,
    'source': source.name,
    'documents': count,
    'tokens': total,
    'bytes': offset,
    'largest_token_id': largest_id,
    'longest_masked_document': longest_masked,
    'skipped_records': survey.skipped,
    'tokenizer': tokenizer and tokenizer.name,
    'vocabulary': tokenizer and tokenizer.vocabulary_digest,
    'has_chats': 'chat_template' in survey.used_options,
    'chat_template': tokenizer and tokenizer.template_digest,
    'digest': digest.hexdigest()[:16],
  }


class TokenizedSource(base.Source):
  """One or more folders that `write` made."""

  def __init__(self, name: str, found: Sequence[files.DataFile]) -> None:
    self.name = name
    self._manifests = {file.path.parent: _manifest_in(file) for file in found if is_manifest(file)}

  def fingerprint(self) -> str:
    manifests = self._manifests.values()
    digest = hashlib.sha256(''.join(each['digest'] for each in manifests).encode()).hexdigest()
    return f'{sum(each["tokens"] for each in manifests):,} tokens, digest {digest[:16]}'

  def open(self, parser: parsing.Parser) -> base.Corpus:
    base.check_ids_suffice(parser.limits, self.name)
    parts = [_Folder(path, manifest, parser) for path, manifest in self._manifests.items()]
    for part, read in zip(parts, read_ahead.index_readers([p.index for p in parts]), strict=True):
      part.read_entry = read
    corpus = base.JoinedCorpus(parts, self.fingerprint())
    if any(manifest.get('has_chats') for manifest in self._manifests.values()):
      corpus.used_options = frozenset({'chat_template'})
    if limit := parser.row_limit:
      each = (part.masked_longer_than(limit.seq_len + 1) for part in parts)
      if count := len(lengths := np.fromiter(itertools.chain(*each), int)):
        with errors.prefixed(f'{self.name}:'):
          limit.check(int(lengths.max()))
        records.notify(f'{self.name}: in {count:,} of {len(corpus):,} examples, {limit.fate}')
    return corpus


def _manifest_in(file: files.DataFile) -> dict[str, Any]:
  try:
    with file.open() as stream:
      manifest = json.load(stream)
    version = manifest['format_version']
  except (ValueError, KeyError, TypeError, RecursionError):
    raise errors.UserError(f'{file.name} is damaged. Tokenize the corpus again.') from None
  if version > _FORMAT_VERSION:
    raise errors.UserError(
      f'{file.name} has format version {version}, and this release reads up to '
      f'{_FORMAT_VERSION}. Upgrade paxml_moe.'
    )
  return manifest


class _Folder(base.IndexedCorpus):
  def __init__(self, path: Path, manifest: dict[str, Any], parser: parsing.Parser) -> None:
    self._path, self._manifest, self.is_remote = path, manifest, path.is_in_bucket
    if manifest['largest_token_id'] >= parser.limits.vocab_size:
      raise errors.UserError(
        f'{path} holds token id {manifest["largest_token_id"]}, outside the vocabulary of '
        f'{parser.limits.vocab_size} (VOCAB_SIZE).'
      )
    tokenizer = parser.tokenizer
    if tokenizer and manifest['vocabulary'] not in (None, tokenizer.vocabulary_digest):
      raise errors.UserError(
        f'{path} was tokenized with {manifest["tokenizer"]}, but TOKENIZER is '
        f'{tokenizer.name}. Set it to that tokenizer, or to None.'
      )
    template = manifest.get('chat_template')
    if tokenizer and manifest.get('has_chats') and template != tokenizer.template_digest:
      which = 'no' if template is None else 'another' if tokenizer.template_digest else 'a'
      raise errors.UserError(
        f'The chats in {path} were tokenized with {which} CHAT_TEMPLATE. Set it as it was then, '
        'or tokenize them again.'
      )
    self._read_tokens = self._file(_TOKENS, manifest['bytes']).read_range
    self.index = self._file(_DOCUMENTS, manifest['documents'] * _ENTRY.size)
    self.read_entry: read_ahead.ReadRange = self.index.read_range

  def __len__(self) -> int:
    return self._manifest['documents']

  def masked_longer_than(self, tokens: int) -> Iterator[int]:
    """The lengths of the documents that have a loss mask and more than this many tokens."""
    manifest = self._manifest
    may_have_masks = manifest['bytes'] not in (2 * manifest['tokens'], 4 * manifest['tokens'])
    if manifest.get('longest_masked_document', math.inf if may_have_masks else 0) > tokens:
      for start in range(0, self.index.size, _BYTES_AT_ONCE):
        entries = np.frombuffer(self.read_entry(start, _BYTES_AT_ONCE), _LENGTH_AND_MASK)
        yield from entries['length'][entries['has_mask'] & (entries['length'] > tokens)].tolist()

  def example(self, index: int) -> records.Example:
    entry = self.read_entry(index * _ENTRY.size, _ENTRY.size)
    offset, length, checksum, width, has_mask, is_running_text = _ENTRY.unpack(entry)
    size = length * (width + has_mask)
    is_inside = 0 <= offset <= self._manifest['bytes'] - size
    if not is_inside or zlib.crc32(raw := self._read_tokens(offset, size)) != checksum:
      raise errors.UserError(f'{self._path}: document {index + 1} is damaged. Tokenize it again.')
    ids = np.frombuffer(raw, f'<u{width}', length).astype(np.int32)
    mask = np.frombuffer(raw[length * width :], np.uint8).astype(np.float32) if has_mask else None
    return records.Example(ids, mask, is_running_text=is_running_text)

  def _file(self, name: str, size: int) -> files.DataFile:
    if (path := self._path / name).size() != size:
      raise errors.UserError(f'{path} is missing or damaged: expected {size:,} bytes.')
    return files.DataFile(path, size, self._manifest['digest'])
