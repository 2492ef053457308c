"""The input that experiments configure: any data, packed into rows."""

import dataclasses
import datetime
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from paxml_moe import errors
from paxml_moe.data import batch, orders, parsing, reader, records, tokenizers
from paxml_moe.data.long_examples import CHOICES, Choice, RowLimit
from paxml_moe.data.reader import Cursor, Reader, merge_cursors
from paxml_moe.data.sources import base, naming, split, synthetic, tokenized
from paxml_moe.data.tokenizers import chat_format
from paxml_moe.data.tokenizers.base import AddBos

__all__ = ['Cursor', 'PackedInput', 'Reader', 'merge_cursors', 'tokenize_corpus']

_ANY_TOKEN = batch.ModelLimits(vocab_size=2**31 - 1)
_MAX_EPOCHS = 10_000
_CHANGES_THE_DOCUMENTS = ('text_field', 'text_unit', 'text_encoding', 'rename_fields')
_OPTION_NEEDS = {
  'text_field': 'records that have fields',
  'text_unit': 'your own plain text files',
  'route_layers': 'records that have routed_experts',
  'text_encoding': 'files of text, JSON, CSV or TSV',
  'chat_template': 'chats, and prompts with their answers',
  'chat_date': 'chat templates that write the date',
  'parse_special_tokens': 'text and chats under a Hugging Face tokenizer',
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
    is_training: Whether this is the training input, with endless reshuffled epochs. Else it makes
      one pass over the held-out split.
    seed: Picks the order of training.
    num_epochs: Training ends after this many passes, in a batch that is padded. A fraction is that
      share of the tokens of one more pass.
    long_examples: What becomes of a chat or pair that is longer than a row. None is 'error', or
      'split' for a job that release 0.1.0 or 0.2.0 began.
    add_bos: Whether BOS starts a text. None is as the tokenizer.json has it, and 'config' also
      follows `add_bos_token` in the tokenizer's config.
    parse_special_tokens: Whether their spellings in text and messages become the tokens.
    chat_date: What a chat template takes for today, as YYYY-MM-DD. None is `first_day`.
    first_day: When the run began, which its cursor remembers. None is today.
    chat_template: A Jinja file or a model's name, whose template replaces the tokenizer's.
    kept_template: The copy of it that the run's cursor remembers, as JSON.
    learnt_template: Given the tokenizer, finds the template that the initial weights have learnt.
      A new run keeps the ids of its tokens, and uses it unless there is a `chat_template`.
    eval_split: The share of each corpus of the training data that is held out. The training input
      reads the rest, and the other input only that share.

  The fields of `ReadOptions` say how records are read.
  """

  data: Any
  batch_size: int
  seq_len: int
  tokenizer: str | None = None
  is_training: bool = True
  seed: int = 0
  num_epochs: float | None = None
  long_examples: Choice | None = None
  add_bos: AddBos = None
  parse_special_tokens: bool = False
  chat_date: str | None = None
  first_day: str | None = None
  chat_template: str | None = None
  kept_template: str | None = None
  learnt_template: Callable[[tokenizers.Tokenizer], chat_format.ChatFormat | None] | None = None
  eval_split: float | None = None

  def __post_init__(self) -> None:
    super().__post_init__()
    errors.check_choice('LONG_EXAMPLES', self.long_examples, (None, *CHOICES))
    errors.check_choice('ADD_BOS', self.add_bos, (None, True, False, 'config'))
    errors.check_range('NUM_EPOCHS', self.num_epochs, above=0, at_most=_MAX_EPOCHS)
    _date_of(self.chat_date)
    if self.eval_split is not None and not 0 < self.eval_split < 1:
      raise errors.UserError(f'EVAL_SPLIT is a share between 0 and 1, not {self.eval_split:g}.')
    if self.chat_template is not None and self.tokenizer is None:
      raise errors.UserError('CHAT_TEMPLATE needs a TOKENIZER.')

  def open(
    self, limits: batch.ModelLimits, rows: Sequence[int] | None = None, cursor: Cursor | None = None
  ) -> Reader:
    """A reader of the given rows of each global batch, by default all, from `cursor` on."""
    data = self.continuing(cursor)
    spec = data._order_spec(rows)
    parts = list(data._open_parts(limits).values())
    return Reader(parts, spec, limits, data.conventions, self._weights, cursor)

  def open_each_part(
    self, limits: batch.ModelLimits, rows: Sequence[int] | None = None
  ) -> dict[str, Reader]:
    """A reader for each entry of a dict or a short list, by name. Each makes one pass in order."""
    spec = self._order_spec(rows)._replace(seed=None, num_epochs=None)
    # A list is split as one corpus, so its files cannot be evaluated apart.
    data = self.data if self.eval_split else naming.listed_parts(self.data, self.is_training, self)
    parts = self._open_parts(limits, data)
    return {name: Reader([part], spec, limits, self.conventions) for name, part in parts.items()}

  @property
  def is_synthetic(self) -> bool:
    return self.data == synthetic.NAME or isinstance(self.data, synthetic.Synthetic)

  @property
  def has_epochs(self) -> bool:
    """Whether the data is one corpus with an end, as `num_epochs` needs."""
    source, *others = self._sources().values()
    return not others and source.is_finite

  def batch_fields(self, limits: batch.ModelLimits) -> frozenset[str]:
    """The optional fields of `Batch` that every batch will fill."""
    return reader.common_fields(self._open_parts(limits).values())

  def fingerprint(self) -> dict[str, str]:
    """Identifies the corpus and the tokenizer. A saved cursor is valid only for the same ones."""
    parts = [source.fingerprint() for source in self._sources().values()]
    corpus = '; '.join(map('{:g} of {}'.format, self._weights, parts)) if parts[1:] else parts[0]
    tokenizer = self._tokenizer.fingerprint if self._tokenizer else 'none'
    return {'corpus': corpus + self._document_options, 'tokenizer': tokenizer}

  def identity(self, limits: batch.ModelLimits) -> dict[str, str]:
    """The fingerprint, the batch size, and what decides which records are skipped."""
    sizes = [_size_of(part) for part in self._open_parts(limits).values()]
    found = {
      'global batch size': str(self.batch_size),
      'documents': '; '.join('a stream' if size is None else f'{size:,}' for size in sizes),
    }
    if None in sizes and self.skip_broken_records:
      found['largest record'] = f'{self.max_record_bytes:,} bytes'
    return self.fingerprint() | found

  def held_out_identity(self) -> dict[str, str]:
    """What must be equal for two evaluations' losses to be compared. Weights do not matter."""
    parts = '; '.join(source.fingerprint() for source in self._sources().values())
    own = {'corpus': parts + self._document_options, 'sequence length': str(self.seq_len)}
    return self.fingerprint() | own

  def in_file_order(
    self, limits: batch.ModelLimits
  ) -> dict[str, tuple[int | None, Iterator[records.Example]]]:
    """For each part by name, its number of examples if that is known, and those that are packed."""

    def packed(corpus: base.Corpus) -> Iterator[records.Example]:
      fitted = (self._row_limit.fit(example) for _, example in corpus.feed((0, 0), None))
      return (example for example in fitted if len(example.input_ids) > 1)

    parts = self._open_parts(limits).items()
    return {name: (_size_of(part), packed(part)) for name, part in parts}

  def continuing(self, cursor: Cursor | None) -> Self:
    """This input with the `conventions` of the job that saved `cursor`."""
    if cursor is None:
      return self
    version, day = cursor.get('reading_version', 1), cursor.get('first_day')
    kept = cursor.get('chat_template')
    own = self.reading_version, self._first_day, self.kept_template, self.learnt_template
    if (version, day, kept, None) == own:
      return self
    add_bos = None if version == 1 and self.add_bos == 'config' else self.add_bos
    begun = dataclasses.replace(self, reading_version=version, first_day=day, add_bos=add_bos)
    return dataclasses.replace(begun, kept_template=kept, learnt_template=None)

  def with_template_reread(self) -> Self:
    """This input with its chat template as that is now, and not as the job has kept it."""
    if self.kept_template is None:
      return self
    found = chat_format.resolve(self.chat_template, self.kept_template, rereads=True)
    return dataclasses.replace(self, kept_template=found.to_json() if found else None)

  def load_tokenizer(self) -> tokenizers.Tokenizer | None:
    """The tokenizer, with this input's settings."""
    return self._loaded_tokenizer

  @functools.cached_property
  def _loaded_tokenizer(self) -> tokenizers.Tokenizer | None:
    if self.tokenizer is None:
      return None
    day = self.chat_date or self._first_day
    loaded = tokenizers.load(self.tokenizer, self.reading_version > 2, self._chat_format)
    return loaded.configured(self.add_bos, self.parse_special_tokens, _date_of(day))

  @property
  def conventions(self) -> dict[str, Any]:
    """The reading version, the chat date and any CHAT_TEMPLATE, to save in cursors."""
    kept = {'chat_template': self._chat_format.to_json()} if self._chat_format else {}
    return {'reading_version': self.reading_version, 'first_day': self._first_day, **kept}

  @property
  def _first_day(self) -> str | None:
    """Release 0.1.0 had no date."""
    return self.first_day or (_today() if self.reading_version > 1 else None)

  @functools.cached_property
  def _chat_format(self) -> chat_format.ChatFormat | None:
    find = self.learnt_template if self.kept_template is None else None
    if not (find and self.tokenizer and (learnt := find(tokenizers.load(self.tokenizer)))):
      return chat_format.resolve(self.chat_template, self.kept_template)
    if self.chat_template is None:
      message = f'The initial weights have learnt CHAT_TEMPLATE={learnt.name}, so it is used.'
      records.notify(message, logging.INFO)
    return chat_format.resolve(self.chat_template, learnt.to_json(), rereads=True)

  @property
  def _document_options(self) -> str:
    # TEXT_UNIT=line is omitted, to match the fingerprints of releases 0.1.0 and 0.2.0. A changed
    # unit is still detected, by the number of documents.
    return ''.join(
      f', {name}={getattr(self, name)}'
      for name in _CHANGES_THE_DOCUMENTS
      if self._is_set(name) and (name, self.text_unit) != ('text_unit', 'line')
    )

  @property
  def _row_limit(self) -> RowLimit:
    default: Choice = 'error' if self.reading_version > 2 else 'split'
    return RowLimit(self.seq_len, self.long_examples or default, self.reading_version == 1)

  @property
  def _tokenizer(self) -> tokenizers.Tokenizer | None:
    return None if self.data == synthetic.NAME else self.load_tokenizer()

  def _is_set(self, name: str) -> bool:
    return bool(value := getattr(self, name)) and value != getattr(PackedInput, name, None)

  def _order_spec(self, rows: Sequence[int] | None) -> orders.OrderSpec:
    errors.check_range('The batch size', self.batch_size, at_least=1)
    errors.check_range('MAX_SEQ_LEN', self.seq_len, at_least=1)
    rows = range(self.batch_size) if rows is None else [int(row) for row in rows]
    if not all(0 <= row < self.batch_size for row in rows):
      raise ValueError(f'Rows {rows} are not all in a batch of {self.batch_size}.')
    seed, num_epochs = (self.seed, self.num_epochs) if self.is_training else (None, None)
    spec = orders.OrderSpec(self.batch_size, rows, self._row_limit, seed, num_epochs)
    # Synthetic data keeps its padding, so that the runs that test a model cover padding too.
    looks_ahead = self.reading_version > 3 and not self.is_synthetic
    return spec._replace(avoids_duplicates=self.reading_version > 1, looks_ahead=looks_ahead)

  def _parser(self, limits: batch.ModelLimits) -> parsing.Parser:
    names = [field.name for field in dataclasses.fields(records.ReadOptions)]
    options = records.ReadOptions(**{name: getattr(self, name) for name in names})
    return parsing.Parser(options, limits, self._tokenizer, row_limit=self._row_limit)

  def _open_parts(self, limits: batch.ModelLimits, data: Any = None) -> dict[str, base.Corpus]:
    sources, parser = self._sources(data), self._parser(limits)
    parts = {name: source.open(parser) for name, source in sources.items()}
    used = set[str]().union(*(part.used_options for part in parts.values()))
    if any(records.ROUTES_FIELD in part.batch_fields for part in parts.values()):
      used.add('route_layers')
    self._report_unused_options(used, ', '.join(source.name for source in sources.values()))
    return parts

  def _report_unused_options(self, used: set[str], where: str) -> None:
    idle = {name: needs for name, needs in _OPTION_NEEDS.items() if self._is_set(name)}
    if isinstance(self.add_bos, bool):
      idle['add_bos'] = 'text, and pairs of strings'
    for name in idle.keys() - used:
      records.notify(f'{name.upper()} has no effect on {where}: it is for {idle[name]}.')
    for name in self.rename_fields:
      if f'rename_fields.{records.field_key(name)}' not in used:
        records.notify(f'RENAME_FIELDS names {name!r}, which the first records of {where} lack.')
    if self.data == synthetic.NAME and self.tokenizer not in (None, 'bytes'):
      records.notify(
        f'TOKENIZER={self.tokenizer} has no effect on synthetic data, and is not checked.'
      )

  @property
  def _weights(self) -> list[float]:
    return list(filter(None, self.data.values())) if isinstance(self.data, Mapping) else [1]

  def _sources(self, data: Any = None) -> dict[str, base.Source]:
    """The sources by name: one, or the parts of a mixture that have a weight."""
    sources, shape = dict[str, base.Source](), (self.batch_size, self.seq_len)
    for part in naming.parts_of(self.data if data is None else data):
      source = naming.source(part, self.is_training or bool(self.eval_split), shape, self)
      if self.eval_split:
        source = split.Split(source, self.eval_split, self.is_training)
      name = part if isinstance(part, str) else source.name
      sources[f'{name} ({len(sources)})' if name in sources else name] = source
    if self.is_training and self.num_epochs is not None:
      _check_has_epochs(list(sources.values()))
    return sources


def _size_of(corpus: base.Corpus) -> int | None:
  return len(corpus) if isinstance(corpus, base.IndexedCorpus) else None


def _date_of(text: str | None) -> datetime.date | None:
  with errors.prefixed('CHAT_DATE must be a date such as 2025-07-31.', ValueError, TypeError):
    return None if text is None else datetime.date.fromisoformat(text)


@functools.cache
def _today() -> str:
  return datetime.datetime.now(datetime.UTC).date().isoformat()


def _check_has_epochs(sources: Sequence[base.Source]) -> None:
  if len(sources) > 1:
    raise errors.UserError(
      'NUM_EPOCHS is not for a mixture, whose parts are read at different rates. Set '
      'NUM_TRAIN_STEPS, or give a list of files, which is one corpus.'
    )
  if not sources[0].is_finite:
    raise errors.UserError(
      f'NUM_EPOCHS needs data with an end, and {sources[0].name} may be endless. Set '
      'NUM_TRAIN_STEPS. A StreamSource of your own that ends can say is_finite = True.'
    )


def tokenize_corpus(input: PackedInput, output: str) -> dict[str, Any]:
  """Writes the input's data, tokenized, to a folder that `data` can name. Returns its manifest."""
  if input.eval_split:
    records.notify('All of the data is tokenized. Set EVAL_SPLIT again when you train on it.')
  sources = list(dataclasses.replace(input, eval_split=None)._sources().values())
  if len(sources) > 1 or input.data == synthetic.NAME:
    raise errors.UserError(
      'Only one finite corpus can be tokenized. Tokenize each part of a mixture into its own '
      'folder, then mix the folders.'
    )
  parser = dataclasses.replace(input._parser(_ANY_TOKEN), row_limit=None)
  return tokenized.write(sources[0], parser, output)
