"""A Source names some data. Opened for a model, it is a Corpus, which yields examples."""

import abc
import array
import dataclasses
import functools
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from paxml_moe import errors
from paxml_moe.data import parsing, records, shuffling

# An example's epoch, and its place in that epoch's order.
Position = tuple[int, int]
Feed = Iterator[tuple[Position, records.Example]]

_SURVEYED_RECORDS = 256


class Corpus(abc.ABC):
  """Examples that have been, or will be, checked against one model."""

  batch_fields: frozenset[str] = frozenset()
  heeded_options: frozenset[str] = frozenset()  # Of text_field and text_unit, those that mattered.
  skipped_records: int = 0

  @abc.abstractmethod
  def feed(self, start: Position, seed: int | None) -> Feed:
    """Examples from `start` on: reshuffled epochs without end, or with no seed one plain pass."""


@dataclasses.dataclass
class _Held:
  """An example that a feed stands at. A tuple itself cannot be referred to weakly."""

  example: records.Example


class IndexedCorpus(Corpus):
  """A corpus that reads any example at the same cost, so that hosts can share the work."""

  @abc.abstractmethod
  def __len__(self) -> int: ...

  @abc.abstractmethod
  def example(self, index: int) -> records.Example: ...

  def feed(self, start: Position, seed: int | None, stride: int = 1) -> Feed:
    size = len(self)
    if seed is None:
      yield from (((0, place), self.example(place)) for place in range(start[1], size, stride))
      return
    for count in itertools.count(start[0] * size + start[1], stride):
      epoch, place = divmod(count, size)
      index = shuffling.permute(place, size, shuffling.mix(seed, epoch))
      held = self._in_use[index] = self._in_use.get(index) or _Held(self.example(index))
      yield (epoch, place), held.example

  @functools.cached_property
  def _in_use(self) -> weakref.WeakValueDictionary[int, _Held]:
    """Every lane ends up inside the few longest documents, so lanes share one copy of each."""
    return weakref.WeakValueDictionary()


class Source(abc.ABC):
  """Some data. Constructing one reads nothing."""

  @property
  def name(self) -> str:
    """What messages call it."""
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

  def open(self, parser: parsing.Parser) -> Corpus:
    return _StreamCorpus(self, parser)

  def scan(self, parser: parsing.Parser, survey: parsing.Survey) -> Iterator[records.Example]:
    return map(parser.encode, _stream_documents(self, parser, None, survey))


class _SequenceCorpus(IndexedCorpus):
  def __init__(self, source: SequenceSource, parser: parsing.Parser) -> None:
    self._source, self._parser = source, parser
    survey = parsing.Survey()
    numbered = (records.Record(index + 1, source[index]) for index in range(len(source)))
    self._kept = array.array('q')
    for parsed in parser.parse_all(f'{source.name}, record', numbered, survey):
      self._kept.append(parsed.record.number - 1)
      self._text_field = parsed.text_field
    source.check_not_empty(survey)
    self.heeded_options = survey.heeded_options
    self.batch_fields, self.skipped_records = survey.batch_fields(source.name), survey.skipped

  def __len__(self) -> int:
    return len(self._kept)

  def example(self, index: int) -> records.Example:
    return self._parser.example(
      self._parser.select(self._source[self._kept[index]], self._text_field)
    )


class _StreamCorpus(Corpus):
  def __init__(self, source: StreamSource, parser: parsing.Parser) -> None:
    self._source, self._parser = source, parser
    survey = parsing.Survey()
    for _ in itertools.islice(_stream_documents(source, parser, None, survey), _SURVEYED_RECORDS):
      pass
    self.batch_fields, self.heeded_options = survey.batch_fields(source.name), survey.heeded_options

  def feed(self, start: Position, seed: int | None) -> Feed:
    first_epoch, replayed = start
    if replayed:
      records.notify(
        f'{self._source.name} is a stream that cannot seek, so resuming replays {replayed:,} '
        'records. A tokenized copy (--mode=tokenize) resumes at once.'
      )
    for epoch in itertools.count(first_epoch) if seed is not None else [0]:
      survey, counted = parsing.Survey(), 0
      epoch_seed = None if seed is None else shuffling.mix(seed, epoch) % 2**30
      documents = _stream_documents(self._source, self._parser, epoch_seed, survey)
      for place, document in enumerate(documents):
        if not replayed or place > replayed:
          self.skipped_records += survey.skipped - counted
        counted = survey.skipped
        if place >= replayed:
          yield (epoch, place), self._parser.encode(document)
      self.skipped_records += survey.skipped - counted
      replayed = 0


def _stream_documents(
  source: StreamSource, parser: parsing.Parser, seed: int | None, survey: parsing.Survey
) -> Iterator[parsing.Document]:
  numbered = itertools.starmap(records.Record, enumerate(source.read(seed), 1))
  place = f'{source.name}, {"record" if seed is None else "shuffled record"}'
  yield from (parsed.document for parsed in parser.parse_all(place, numbered, survey))
  source.check_not_empty(survey)
