"""Turns the records of any source into checked documents, and those into examples."""

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, chat, fields, records, routes, tokenizers


class _WithExtras(NamedTuple):
  """Text, and the numbers that the task wants beside it."""

  document: str | chat.Conversation
  extras: dict[str, np.ndarray]


# Checking a document is cheap and tokenizing it is not, so they are separate steps.
Document = str | chat.Conversation | _WithExtras | records.Example

_SAMPLE_RECORDS = 20
_MAX_WARNINGS_OF_A_KIND = 3


class Parsed(NamedTuple):
  record: records.Record
  text_field: str | None
  fields: dict[str, Any]
  document: Document


@dataclasses.dataclass
class Survey:
  """What a pass over some records has met so far."""

  documents: int = 0
  untokenized: int = 0
  skipped: int = 0
  heeded_options: frozenset[str] = frozenset()
  warnings: list[str] = dataclasses.field(default_factory=list)
  _counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

  def count(self, document: Document) -> None:
    self.documents += 1
    if isinstance(document, records.Example):
      for batch_field, name in records.BATCH_FIELDS.items():
        self._counts[batch_field] += getattr(document, name) is not None
    else:
      self.untokenized += 1

  def warn(self, kind: str, message: str) -> None:
    self._counts[kind] += 1
    if self._counts[kind] <= _MAX_WARNINGS_OF_A_KIND:
      self.warnings.append(message)
      records.notify(message)

  def batch_fields(self, corpus: str) -> frozenset[str]:
    """The optional Batch fields that these documents can fill."""
    filled = {field for field in records.BATCH_FIELDS if self._counts[field]}
    for field in sorted(filled - {records.ROUTES_FIELD}):
      if self._counts[field] < self.documents:
        filled.remove(field)
        self.warn(
          'partial',
          f'{corpus}: only {self._counts[field]} of {self.documents} examples have '
          f'{records.BATCH_FIELDS[field]}, so that field is left out of every batch.',
        )
    return frozenset(filled)


@dataclasses.dataclass(frozen=True)
class Parser:
  """Reads records for one model and tokenizer, as documents to learn or as prompts to continue."""

  options: records.ReadOptions
  limits: batch.ModelLimits
  tokenizer: tokenizers.Tokenizer | None
  as_prompts: bool = False

  def parse_all(
    self, place: str, source: Iterable[records.Record], survey: Survey
  ) -> Iterator[Parsed]:
    """The records that hold a document. `place` and a record's number locate it in a message."""
    source = iter(source)
    sample = self._sample(source)
    text_field = self._text_field(place, sample, survey)
    survey.heeded_options |= {'text_field'} if text_field else set()
    holds_objects = any(isinstance(record.value, Mapping) for record in sample)
    for record in itertools.chain(sample, source):
      try:
        if isinstance(record.value, records.BrokenRecordError):
          raise record.value
        if holds_objects and isinstance(record.value, str):
          raise records.BrokenRecordError('expected an object with fields, not a bare string.')
        selected = self.select(record.value, text_field)
        document = self._parse(selected)
      except errors.UserError as error:
        self._skip_or_raise(f'{place} {record.number}', error, survey)
        continue
      if document is None:
        continue
      forced = getattr(document, 'routed_experts', None)
      if forced is not None and routes.looks_uncaptured(forced):
        survey.warn('uncaptured', f'{place} {record.number}: {routes.UNCAPTURED_WARNING}')
      survey.count(document)
      yield Parsed(record, text_field, selected, document)

  def select(self, value: Any, text_field: str | None) -> dict[str, Any]:
    return fields.select(value, text_field, self.limits.extra_fields)

  def _parse(self, selected: Mapping[str, Any]) -> Document | None:
    """The document in the result of `select`, or None if it has nothing to predict."""
    document: str | chat.Conversation | records.Example
    if 'input_ids' in selected:
      document = fields.tokenized_example(selected, self.limits, self.options.route_layers)
      is_empty = len(document.input_ids) < (1 if self.as_prompts else 2)
    elif 'messages' in selected:
      template = self._usable_tokenizer().chat_template()
      render = template.prompt if self.as_prompts else template.conversation
      document = render(selected['messages'], selected.get('tools'))
      is_empty = not self._checked_text(document.text)
    else:
      tokenizer = self._usable_tokenizer()
      document = self._checked_text(selected['text'])
      is_empty = not (document or tokenizer.adds_bos) if self.as_prompts else not document.strip()
    if is_empty and self.as_prompts:
      raise records.BrokenRecordError('the record is empty. It needs at least one token.')
    if is_empty or not (names := self.limits.extra_fields):
      return None if is_empty else document
    if isinstance(document, records.Example):
      return document._replace(extras=fields.extras(selected, names, document))
    return _WithExtras(document, fields.extras(selected, names, None))

  def example(self, selected: Mapping[str, Any]) -> records.Example:
    """The example in a record that `parse_all` has already passed."""
    document = self._parse(selected)
    assert document is not None
    return self.encode(document)

  def encode(self, document: Document) -> records.Example:
    if isinstance(document, records.Example):
      return document
    if isinstance(document, _WithExtras):
      return self.encode(document.document)._replace(extras=document.extras)
    tokenizer = self._usable_tokenizer()
    if isinstance(document, chat.Conversation):
      ids, in_reply = tokenizer.encode_conversation(document)
      return records.Example(ids, None if self.as_prompts else in_reply.astype(np.float32))
    encode = tokenizer.encode_prompt if self.as_prompts else tokenizer.encode_document
    return records.Example(encode(document), is_running_text=True)

  def _sample(self, source: Iterator[records.Record]) -> list[records.Record]:
    """As few of the first records as show which field holds the text."""
    sample = []
    for record in itertools.islice(source, _SAMPLE_RECORDS):
      sample.append(record)
      if isinstance(record.value, records.BrokenRecordError):
        if not self.options.skip_broken_records:
          break
      elif not self.options.text_field and fields.has_known_kind(record.value):
        break
    return sample

  def _text_field(self, place: str, sample: list[records.Record], survey: Survey) -> str | None:
    objects = [record for record in sample if isinstance(record.value, Mapping)]
    if not objects:
      return None
    where = f'{place} {objects[0].number}'
    values = [record.value for record in objects]
    for warning in fields.misspellings(values[-1]):
      survey.warn('misspelling', f'{where}: {warning}')
    if named := self.options.text_field:
      keys = {records.field_key(name) for value in values for name in value}
      if records.field_key(named) not in keys:
        raise errors.UserError(
          f'{where}: there is no field {named!r}. {errors.suggest(named, keys)}'
        )
      return records.field_key(named)
    if fields.has_known_kind(values[-1]):
      return None
    try:
      return fields.find_text_field(values)
    except errors.UserError as error:
      raise errors.UserError(f'{where}: {error}') from None

  def _skip_or_raise(self, where: str, error: errors.UserError, survey: Survey) -> None:
    if not isinstance(error, records.BrokenRecordError) or self.as_prompts:
      raise errors.UserError(f'{where}: {error}') from None
    if not self.options.skip_broken_records:
      hint = 'To count such records and go on, set SKIP_BROKEN_RECORDS=True.'
      raise errors.UserError(f'{where}: {error} {hint}') from None
    survey.skipped += 1
    survey.warn('skipped', f'Skipped {where}: {error}')

  def _checked_text(self, text: Any) -> str:
    if not isinstance(text, str | bytes):
      raise records.BrokenRecordError(f'the text must be a string, not {text!r:.40}.')
    try:
      encoded = text.encode() if isinstance(text, str) else text
      text = text if isinstance(text, str) else text.decode()
    except UnicodeError:
      raise records.BrokenRecordError('the text is not valid UTF-8. Save it as UTF-8.') from None
    if len(encoded) > self.options.max_record_bytes:
      raise self.options.too_large()
    return text

  def _usable_tokenizer(self) -> tokenizers.Tokenizer:
    if self.tokenizer is None:
      raise errors.UserError('this is text, which needs a tokenizer. Set TOKENIZER.')
    if self.tokenizer.vocab_size > self.limits.vocab_size:
      raise errors.UserError(
        f'the tokenizer {self.tokenizer.name} has {self.tokenizer.vocab_size} tokens, more than '
        f"the model's vocabulary of {self.limits.vocab_size}. Change VOCAB_SIZE or TOKENIZER."
      )
    return self.tokenizer
