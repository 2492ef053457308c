"""A Source says where data is. Opening it for a model gives a Corpus of checked examples."""

import abc
import array
import bisect
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, parsing, records, shuffling
from paxml_moe.data.sources.read_ahead import Fetched, ReadAhead

# An example's epoch, and its place in that epoch's order.
Position = tuple[int, int]
Feed = Iterator[tuple[Position, records.Example]]

_SURVEYED_RECORDS = 256


class Corpus(abc.ABC):
  """Examples that have been, or will be, checked against one model.

  Attributes:
    used_options: The options of PackedInput that had an effect, so that the rest are reported.
    cache_key: Identifies its examples in the cache of lengths. None if they cannot be cached.
  """

  batch_fields: frozenset[str] = frozenset()
  used_options: frozenset[str] = frozenset()
  skipped_records: int = 0
  cache_key: object = None

  @abc.abstractmethod
  def feed(self, start: Position, seed: int | None) -> Feed:
    """Examples from `start` on: one pass in order, or with a seed a stream's shuffled epochs."""

  def _adopt_survey(self, survey: parsing.Survey, name: str) -> None:
    survey.conclude(name)
    survey.log(name)
    self.batch_fields = survey.batch_fields(name)
    self.used_options = frozenset(survey.used_options)


class IndexedCorpus(Corpus):
  """A corpus that reads any example at the same cost, so that hosts can share the work."""

  is_remote = False  # `ReadAhead` calls a remote corpus's `fetch` from many threads at once.

  @abc.abstractmethod
  def __len__(self) -> int: ...

  @abc.abstractmethod
  def example(self, index: int) -> records.Example: ...

  def fetch(self, index: int) -> Fetched:
    """Does the thread-safe I/O for an example, and returns a function that parses it."""
    example = self.example(index)
    return lambda: example

  def content_keys(self) -> np.ndarray | None:
    """A hash [N] of each example, if the corpus knows them without reading the examples."""
    return None

  def feed(self, start: Position, seed: int | None) -> Feed:
    assert seed is None, 'orders.Shuffled shuffles an indexed corpus.'
    indexes = range(start[0] * len(self) + start[1], len(self))
    examples = ReadAhead(self.fetch, self.is_remote).examples(indexes)
    return (((0, index), example) for index, example in zip(indexes, examples, strict=True))


class JoinedCorpus(IndexedCorpus):
  """Several corpora, one after another."""

  def __init__(self, parts: Sequence[IndexedCorpus], cache_key: object) -> None:
    self.is_remote, self.cache_key = any(part.is_remote for part in parts), cache_key
    self._parts, self._starts = parts, [0, *itertools.accumulate(map(len, parts))]

  def __len__(self) -> int:
    return self._starts[-1]

  def example(self, index: int) -> records.Example:
    number = bisect.bisect(self._starts, index) - 1
    return self._parts[number].example(index - self._starts[number])


class Source(abc.ABC):
  """Some data. Constructing one reads no records."""

  is_finite = True  # Whether an epoch ends, as NUM_EPOCHS needs.

  @functools.cached_property
  def name(self) -> str:
    """What messages call the source. A subclass may assign another name."""
    return type(self).__name__

  def fingerprint(self) -> str:
    """A readable identity, which must change when the content does. Resuming compares it."""
    return self.name

  @abc.abstractmethod
  def open(self, parser: parsing.Parser) -> Corpus: ...

  def scan(self, parser: parsing.Parser, survey: parsing.Survey) -> Iterator[records.Example]:
    """Every example once and in order, for a caller that needs no index."""
    return (example for _, example in self.open(parser).feed((0, 0), None))

  def check_not_empty(self, survey: parsing.Survey) -> None:
    if not survey.documents:
      skipped = f' {survey.skipped} broken records were skipped.' if survey.skipped else ''
      raise errors.UserError(
        f'The corpus {self.name} is empty: no record holds text or at least two tokens.{skipped}'
      )
    if survey.dropped == survey.documents:
      raise errors.UserError(
        f'Every example of {self.name} is longer than a row, and is dropped. Raise MAX_SEQ_LEN.'
      )


class SequenceSource(Source):
  """Records that are read by index. Each is a string, or a dict like a line of JSON Lines.

  Opening it checks every record once.
  """

  @abc.abstractmethod
  def __len__(self) -> int: ...

  @abc.abstractmethod
  def __getitem__(self, index: int) -> Any: ...

  def fingerprint(self) -> str:
    return f'{self.name}, {len(self):,} records'

  def open(self, parser: parsing.Parser) -> Corpus:
    return _SequenceCorpus(self, parser)


class StreamSource(Source):
  """Records that can only be read in order. Every host reads all of them, and resuming replays."""

  @abc.abstractmethod
  def read(self, seed: int | None) -> Iterable[Any]:
    """One epoch: the same order for the same seed, and the natural order for None."""

  @functools.cached_property
  def is_finite(self) -> bool:  # type: ignore[override]
    """Whether an epoch ends. Set this to True if `read` is a generator that ends."""
    return isinstance(self.read(None), Sized)

  def open(self, parser: parsing.Parser) -> Corpus:
    return _StreamCorpus(self, parser)

  def scan(self, parser: parsing.Parser, survey: parsing.Survey) -> Iterator[records.Example]:
    return (parser.encode(p.document) for p in _parse(self, self.read(None), parser, survey))


def check_ids_suffice(limits: batch.ModelLimits, name: str) -> None:
  """Refuses a source that holds only token ids and loss masks, if the task needs other fields."""
  if wanted := ('rejected',) * limits.pairs + limits.extra_fields:
    raise errors.UserError(
      f'The task needs the field {wanted[0]!r}, and {name} keeps only token ids and loss masks. '
      'Train on the files that it was tokenized from.'
    )


class _SequenceCorpus(IndexedCorpus):
  def __init__(self, source: SequenceSource, parser: parsing.Parser) -> None:
    self._source, self._parser = source, parser
    self._kept, self._parts, survey = array.array('q'), {}, parsing.Survey()
    for parsed in _parse(source, (source[n] for n in range(len(source))), parser, survey):
      if parsed.part:
        self._parts[len(self._kept)] = parsed.part
      self._kept.append(parsed.record.number - 1)
      self._text_field = parsed.text_field
    self._adopt_survey(survey, source.name)
    self.skipped_records = survey.skipped

  def __len__(self) -> int:
    return len(self._kept)

  def example(self, index: int) -> records.Example:
    record = self._source[self._kept[index]]
    return self._parser.example(record, self._text_field, self._parts.get(index, 0))


class _StreamCorpus(Corpus):
  def __init__(self, source: StreamSource, parser: parsing.Parser) -> None:
    self._source, self._parser = source, parser
    survey = parsing.Survey(stream=source.name)
    for _ in itertools.islice(_parse(source, source.read(None), parser, survey), _SURVEYED_RECORDS):
      pass
    self._adopt_survey(survey, source.name)

  def feed(self, start: Position, seed: int | None) -> Feed:
    first_epoch, replayed = start
    if replayed:
      records.notify(
        f'{self._source.name} is a stream that cannot seek, so resuming replays {replayed:,} '
        'records. A tokenized copy (--mode=tokenize) resumes at once.'
      )
    for epoch in itertools.count(first_epoch) if seed is not None else [0]:
      survey, counted = parsing.Survey(stream=self._source.name, is_first=False), 0
      epoch_seed = None if seed is None else shuffling.mix(seed, epoch) % 2**30
      values, unit = self._source.read(epoch_seed), 'record' if seed is None else 'shuffled record'
      for place, parsed in enumerate(_parse(self._source, values, self._parser, survey, unit)):
        if not replayed or place > replayed:
          self.skipped_records += survey.skipped - counted
        counted = survey.skipped
        if place >= replayed:
          yield (epoch, place), self._parser.encode(parsed.document)
      self.skipped_records += survey.skipped - counted
      replayed = 0


def _parse(
  source: Source,
  values: Iterable[Any],
  parser: parsing.Parser,
  survey: parsing.Survey,
  unit: str = 'record',
) -> Iterator[parsing.Parsed]:
  numbered = itertools.starmap(records.RawRecord, enumerate(values, 1))
  yield from parser.parse_all(f'{source.name}, {unit}', numbered, survey)
  source.check_not_empty(survey)
