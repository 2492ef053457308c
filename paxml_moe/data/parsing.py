"""Turns the records of any source into checked documents, and those into examples."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, documents, fields, records, shapes, tokenizers, unread
from paxml_moe.data.long_examples import RowLimit
from paxml_moe.data.survey import Survey

__all__ = ['Parsed', 'Parser', 'Survey']

_SAMPLE_RECORDS = 20
_UNDECODED_BYTE = re.compile('[\udc80-\udcff]')


class Parsed(NamedTuple):
  record: records.Record
  text_field: str | None
  part: int | None  # Which document of a packed row this is.
  fields: dict[str, Any]  # In one of the four shapes.
  document: documents.Document


@dataclasses.dataclass(frozen=True)
class Parser:
  """Reads records for one model and tokenizer.

  Attributes:
    purpose: To `learn` from, to `score` as they stand, or as a `prompt` to continue.
    row_limit: The limit that examples must fit. None where they are not packed.
  """

  options: records.ReadOptions
  limits: batch.ModelLimits
  tokenizer: tokenizers.Tokenizer | None
  purpose: Literal['learn', 'score', 'prompt'] = 'learn'
  row_limit: RowLimit | None = None

  @property
  def settings(self) -> object:
    """All that decides which records are documents, and their tokens."""
    tokenizer = self.tokenizer
    date = tokenizer.chat_date if tokenizer and tokenizer.reads_date else None
    tokens = tokenizer and (tokenizer.fingerprint, tokenizer.parses_special_tokens, date)
    return dataclasses.astuple(self.options), self.limits, tokens

  def parse_all(
    self, place: str, source: Iterable[records.Record], survey: Survey
  ) -> Iterator[Parsed]:
    """The documents in some records. `place` and a record's number locate it in a message."""
    source = iter(source)
    sample = self._sample(source)
    text_field = self._text_field(place, sample, survey)
    holds_objects = any(isinstance(record.value, Mapping) for record in sample)
    known, is_harmless = None, False  # Kept from the last record, since most have its fields.
    for count, record in enumerate(itertools.chain(sample, source)):
      value, survey.place = record.value, (place, record.number)
      try:
        if isinstance(value, records.BrokenRecordError):
          raise value
        if isinstance(value, str):
          if holds_objects:
            raise records.BrokenRecordError('expected an object with fields, not a bare string.')
          if not value or value.isspace():
            continue
        reading, read = self._selector.select(value, text_field)
        if reading is not known:
          known, is_harmless = reading, unread.is_harmless(reading, text_field is not None)
          self._describe(reading, text_field, survey)
        is_early = count < _SAMPLE_RECORDS and survey.is_first and bool(reading.unread)
        if is_early or not is_harmless:
          self._check_unread(reading, value, text_field, is_early, survey)
        parts, found = self._parts(reading.shape, read), []
        for number, part in enumerate(parts):
          if (document := self._document(part)) is not None:
            documents.review(document, self.tokenizer, self.row_limit, survey)
            found.append(Parsed(record, text_field, number if parts[1:] else None, part, document))
      except errors.UserError as error:
        self._skip_or_raise(error, survey)
        continue
      yield from found

  def example(self, value: Any, text_field: str | None, part: int = 0) -> records.Example:
    """An example in a record that `parse_all` has passed."""
    reading, read = self._selector.select(value, text_field)
    return self.example_of(self._parts(reading.shape, read)[part])

  def example_of(self, parsed_fields: Mapping[str, Any]) -> records.Example:
    document = self._document(parsed_fields)
    assert document is not None
    return self.encode(document)

  def encode(self, document: documents.Document) -> records.Example:
    return documents.encode(document, self.tokenizer, is_complete=self.purpose == 'learn')

  @functools.cached_property
  def _selector(self) -> shapes.Selector:
    return shapes.Selector(self.options, self.limits.extra_fields, self.limits.pairs)

  def _parts(self, shape: shapes.Shape, read: dict[str, Any]) -> list[dict[str, Any]]:
    if self.limits.pairs:
      if shape is not shapes.PREFERENCE:
        raise records.BrokenRecordError("the task needs both a 'chosen' and a 'rejected' answer.")
      return [shapes.both_answers(read, self._usable_tokenizer.has_chat_template)]
    if shape is shapes.TEXT:
      return [read]
    if shape is shapes.TOKENS:
      return fields.unpacked(read) if len(read) > 1 and self.options.reading_version > 1 else [read]
    has_template = self._usable_tokenizer.has_chat_template
    return [shapes.normalized(shape, read, has_template, self.purpose == 'prompt')]

  def _document(self, found: Mapping[str, Any]) -> documents.Document | None:
    """The checked document in these fields, or None if it has nothing to predict."""
    content: documents.Content
    is_learnt = self.purpose == 'learn'
    if shapes.BOTH_ANSWERS in found:
      chosen, rejected = map(self._document, found[shapes.BOTH_ANSWERS])
      if chosen is None or rejected is None:
        raise records.BrokenRecordError('one of its answers is empty, and so is its prompt.')
      content, is_empty = documents.Preference(chosen, rejected), False
    elif 'input_ids' in found:
      content = fields.tokenized_example(found, self.limits, self.options.route_layers)
      is_empty = len(content.input_ids) < (2 if is_learnt else 1)
    elif 'text' in found:
      adds_bos = self._usable_tokenizer.adds_bos
      content = self._checked_text(found['text'])
      is_empty = not content or content.isspace() if is_learnt else not (content or adds_bos)
    elif 'messages' in found:
      content = documents.chat_of(found, self._usable_tokenizer, self.purpose)
      is_empty = not self._checked_text(content.rendering.text)
    else:
      content = documents.Pair(*map(self._checked_text, (found['prompt'], found['completion'])))
      is_empty = not ''.join(content).strip()
    if is_empty and not is_learnt:
      raise records.BrokenRecordError('the record is empty. It needs at least one token.')
    if is_empty:
      return None
    extras: dict[str, np.ndarray] | None = None
    if names := self.limits.extra_fields:
      tokenized = content if isinstance(content, records.Example) else None
      extras = fields.extras(found, names, tokenized)
    return documents.Document(content, extras)

  def _describe(self, reading: shapes.Reading, text_field: str | None, survey: Survey) -> None:
    survey.unread.update(reading.unread)
    if text_field:
      survey.shapes.add(f'the field {text_field}')
    elif reading.shape not in (shapes.TEXT, shapes.TOKENS) or len(reading.read) > 1:
      survey.shapes.add(', '.join(reading.read))

  def _check_unread(
    self,
    reading: shapes.Reading,
    record: Mapping[str, Any],
    text_field: str | None,
    is_early: bool,
    survey: Survey,
  ) -> None:
    if self.purpose == 'prompt' or self.options.text_field:
      return
    shape = reading.shape
    if lost := unread.lost_fields(reading, record, text_field is not None, is_early):
      problem = unread.refusal(lost, [text_field] if text_field else shape.needs, record)
      if self.options.reading_version > 1 and self.purpose == 'learn':
        raise errors.UserError(problem)
      survey.note(problem)
    elif shape is shapes.PREFERENCE:
      if not self.limits.pairs:
        survey.note("the answer in 'chosen' is learnt, and that in 'rejected' is not.")
    elif shape not in (shapes.TEXT, shapes.TOKENS):
      for name in filter(unread.is_answer, reading.unread):
        survey.note(f'the reply in {shape.needs[-1]!r} is learnt, not {name!r}.')

  def _sample(self, source: Iterator[records.Record]) -> list[records.Record]:
    """As few of the first records as show which field holds the text."""
    sample = []
    for record in itertools.islice(source, _SAMPLE_RECORDS):
      sample.append(record)
      if isinstance(record.value, records.BrokenRecordError):
        if not self.options.skip_broken_records:
          break
      elif not self.options.text_field and self._has_known_shape(record.value):
        break
    return sample

  def _has_known_shape(self, value: Any) -> bool:
    is_object = isinstance(value, Mapping)
    return not is_object or bool(shapes.shape_of(set(map(self._selector.key, value))))

  def _text_field(self, place: str, sample: list[records.Record], survey: Survey) -> str | None:
    objects = [record for record in sample if isinstance(record.value, Mapping)]
    if not objects:
      return None
    where = f'{place} {objects[0].number}'
    given = {records.field_key(name) for record in objects for name in record.value}
    renamed = given.intersection(map(records.field_key, self.options.rename_fields))
    survey.heeded_options.update(f'rename_fields.{name}' for name in renamed)
    key = self._selector.key
    keyed = ({key(name): item for name, item in one.value.items()} for one in objects)
    values = [{name: item for name, item in one.items() if name is not None} for one in keyed]
    for warning in fields.misspellings(values[-1]):
      survey.warn('misspelling', f'{where}: {warning}')
    if named := self.options.text_field:
      keys = {name for value in values for name in value}
      if records.field_key(named) not in keys:
        raise errors.UserError(
          f'{where}: there is no field {named!r}. {errors.suggest(named, keys)}'
        )
      survey.heeded_options.add('text_field')
      return records.field_key(named)
    if shapes.shape_of(values[-1]):
      return None
    if self.purpose == 'prompt' and values[-1].get('prompt') is not None:
      return 'prompt'
    with errors.prefixed(f'{where}:'):
      return unread.find_text_field(values)

  def _skip_or_raise(self, error: errors.UserError, survey: Survey) -> None:
    where = survey.where
    if not isinstance(error, records.BrokenRecordError) or self.purpose != 'learn':
      raise errors.UserError(f'{where}: {error}') from None
    if not self.options.skip_broken_records:
      hint = ' To count such records and go on, set SKIP_BROKEN_RECORDS=True.'
      is_mendable = isinstance(error, records.MisencodedError)
      raise errors.UserError(f'{where}: {error}{"" if is_mendable else hint}') from None
    survey.skipped += 1
    survey.warn('skipped', f'Skipped {where}: {error}')

  def _checked_text(self, text: Any) -> str:
    if type(text) is str and text.isascii() and len(text) <= self.options.max_record_bytes:
      return text
    if not isinstance(text, str | bytes):
      raise records.BrokenRecordError(f'the text must be a string, not {text!r:.40}.')
    try:
      encoded = text.encode() if isinstance(text, str) else text
      text = text if isinstance(text, str) else text.decode()
    except UnicodeError:
      if isinstance(text, str) and not _UNDECODED_BYTE.search(text):
        raise records.BrokenRecordError(
          'the text has half a character, so it is not UTF-8.'
        ) from None
      raise records.MisencodedError from None
    if len(encoded) > self.options.max_record_bytes:
      raise self.options.too_large()
    return text

  @functools.cached_property
  def _usable_tokenizer(self) -> tokenizers.Tokenizer:
    if self.tokenizer is None:
      raise errors.UserError('this is text, which needs a tokenizer. Set TOKENIZER.')
    if self.tokenizer.vocab_size > self.limits.vocab_size:
      raise errors.UserError(
        f'the tokenizer {self.tokenizer.name} has {self.tokenizer.vocab_size} tokens, more than '
        f"the model's vocabulary of {self.limits.vocab_size}. Change VOCAB_SIZE or TOKENIZER."
      )
    return self.tokenizer
