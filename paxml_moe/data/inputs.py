"""The input that experiments configure: any data, packed into rows."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from paxml_moe import errors
from paxml_moe.data import batch, files, parsing, reader, records, tokenizers
from paxml_moe.data.reader import Cursor, Reader, merge_cursors
from paxml_moe.data.sources import (
  base,
  indexed_files,
  python_stdlib,
  streams,
  synthetic,
  tokenized,
)

__all__ = ['Cursor', 'PackedInput', 'Reader', 'merge_cursors', 'tokenize_corpus']

_ANY_TOKEN = batch.ModelLimits(vocab_size=2**31 - 1)
_OPTION_NEEDS = {
  'text_field': 'records that have fields',
  'text_unit': 'your own plain text files',
  'route_layers': 'records that have routed_experts',
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class PackedInput(records.ReadOptions):
  """Batches of packed rows. Batch n is the same however many hosts read it.

  Attributes:
    data: A path, glob or folder, or a list of them; 'seqio:<task or mixture>'; 'hf:<dataset>';
      'python-stdlib'; 'synthetic'; a Source; or a dict of any of those to their shares of the rows.
    tokenizer: What `tokenizers.load` takes. Tokenized data needs none.
    batch_size: Rows in the global batch.
    seq_len: Tokens in a row.
    is_training: Reshuffled epochs without end, or else one pass over the held-out split.
    seed: Picks the order of training.

  The fields of `ReadOptions` say how records are read.
  """

  data: Any
  batch_size: int
  seq_len: int
  tokenizer: str | None = None
  is_training: bool = True
  seed: int = 0

  def open(
    self, limits: batch.ModelLimits, rows: Sequence[int] | None = None, cursor: Cursor | None = None
  ) -> Reader:
    """A reader of the given rows of each global batch, by default all, from `cursor` on."""
    if self.batch_size < 1 or self.seq_len < 1:
      raise errors.UserError(
        f'A batch of {self.batch_size} rows of {self.seq_len} tokens is empty.'
      )
    rows = range(self.batch_size) if rows is None else [int(row) for row in rows]
    if not all(0 <= row < self.batch_size for row in rows):
      raise ValueError(f'Rows {rows} are not all in a batch of {self.batch_size}.')
    layout = reader.Layout(self.batch_size, self.seq_len, rows, limits.routes, limits.extra_fields)
    return Reader(self._open_parts(limits), layout, self.seed if self.is_training else None, cursor)

  def batch_fields(self, limits: batch.ModelLimits) -> frozenset[str]:
    """The optional fields of `Batch` that every batch will fill."""
    return reader.common_fields(self._open_parts(limits))

  def fingerprint(self) -> dict[str, str]:
    """What must stay the same for a cursor to keep its meaning."""
    sources = self._sources()
    parts = [f'{weight:g} of {source.fingerprint()}' for source, weight in sources]
    corpus = '; '.join(parts) if len(sources) > 1 else sources[0][0].fingerprint()
    identity = {'corpus': corpus, 'tokenizer': 'none'}
    if self._tokenizer:
      identity['tokenizer'] = self._tokenizer.fingerprint
    for name in ('text_field', 'text_unit'):
      if getattr(self, name) != getattr(records.ReadOptions, name):
        identity['corpus'] += f', {name}={getattr(self, name)}'
    return identity

  @functools.cached_property
  def _tokenizer(self) -> tokenizers.Tokenizer | None:
    if self.tokenizer is None or self.data == synthetic.NAME:
      return None
    return tokenizers.load(self.tokenizer)

  def _parser(self, limits: batch.ModelLimits) -> parsing.Parser:
    names = [field.name for field in dataclasses.fields(records.ReadOptions)]
    options = records.ReadOptions(**{name: getattr(self, name) for name in names})
    return parsing.Parser(options, limits, self._tokenizer)

  def _open_parts(self, limits: batch.ModelLimits) -> list[reader.Part]:
    sources = self._sources()
    parts = [reader.Part(source.open(self._parser(limits)), weight) for source, weight in sources]
    heeded = set[str]().union(*(part.corpus.heeded_options for part in parts))
    if any(records.ROUTES_FIELD in part.corpus.batch_fields for part in parts):
      heeded.add('route_layers')
    where = ', '.join(source.name for source, _ in sources)
    for name, needs in _OPTION_NEEDS.items():
      if name not in heeded and getattr(self, name) != getattr(records.ReadOptions, name):
        records.notify(f'{name.upper()} has no effect on {where}: it is for {needs}.')
    if self.data == synthetic.NAME and self.tokenizer not in (None, 'bytes'):
      records.notify(
        f'TOKENIZER={self.tokenizer} has no effect on synthetic data, and is not checked.'
      )
    return parts

  def _sources(self) -> list[tuple[base.Source, float]]:
    if not isinstance(self.data, Mapping):
      return [(self._source(self.data), 1.0)]
    for name, weight in self.data.items():
      if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
        raise errors.UserError(f'The weight of {name} must be a number from 0 up, not {weight!r}.')
    if not any(self.data.values()):
      raise errors.UserError('The mixture is empty: no part has a weight above 0.')
    return [(self._source(data), weight) for data, weight in self.data.items() if weight]

  def _source(self, data: Any) -> base.Source:
    if isinstance(data, base.Source):
      return data
    names = list(data) if isinstance(data, list | tuple) else [data]
    if not names or not all(isinstance(name, str | os.PathLike) for name in names):
      raise errors.UserError(
        f'Data cannot be {data!r}. Give a path, a glob or a list of them, seqio:<task>, '
        'hf:<dataset>, python-stdlib, synthetic, or a dict of those to weights.'
      )
    names = [os.fspath(name) for name in names]
    for name in names:
      if source := self._named_source(name):
        if len(names) > 1:
          raise errors.UserError(
            f'A list holds only files. To mix in {name}, give a dict of weights.'
          )
        return source
    label, found = ', '.join(names), files.expand(names)
    if any(map(tokenized.is_manifest, found)):
      return tokenized.TokenizedSource(label, found)
    return indexed_files.FileSource(label, found)

  def _named_source(self, name: str) -> base.Source | None:
    if name == synthetic.NAME:
      return synthetic.Synthetic(self.is_training, self.batch_size, self.seq_len)
    if name == python_stdlib.NAME:
      return python_stdlib.PythonStdlib(self.is_training)
    prefix, _, rest = name.partition(':')
    if prefix == 'seqio' and rest:
      return streams.SeqioSource(rest, self.is_training, self.seq_len)
    if prefix == 'hf' and rest and not rest.startswith('//'):  # hf:// is a file system.
      return streams.HuggingFaceSource(rest, self.is_training)
    return None


def tokenize_corpus(input: PackedInput, output: str) -> dict[str, Any]:
  """Writes the input's data, tokenized, to a folder that `data` can name. Returns its manifest."""
  sources = input._sources()
  if len(sources) > 1 or input.data == synthetic.NAME:
    raise errors.UserError(
      'Only one finite corpus can be tokenized. Tokenize each part of a mixture into its own '
      'folder, then mix the folders.'
    )
  return tokenized.write(sources[0][0], input._parser(_ANY_TOKEN), output)
