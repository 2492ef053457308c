"""Turns the records of any source into checked documents, and those into examples."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from paxml_moe import errors
from paxml_moe.data import batch, documents, fields, records, tokenizers
from paxml_moe.data.long_examples import RowLimit
from paxml_moe.data.review import Reviewer
from paxml_moe.data.shapes import matching, pairs, releases, table
from paxml_moe.data.shapes.table import Kind
from paxml_moe.data.survey import Survey

__all__ = ['Parsed', 'Parser', 'Survey']

_SAMPLE_RECORDS = 20
_UNDECODED_BYTE = re.compile('[\udc80-\udcff]')


class Parsed(NamedTuple):
  record: records.RawRecord
  text_field: str | None
  part: int | None  # The document's index in its record, if that is a packed row of several.
  fields: dict[str, Any]  # The document's fields, under the standard names of `shapes.pairs`.
  document: documents.Document
  match: matching.Match


@dataclasses.dataclass(frozen=True)
class Parser:
  """Reads records for one model and tokenizer.

  Attributes:
    purpose: What the records are for.
    row_limit: The limit that examples must fit. None where they are not packed.
  """

  options: records.ReadOptions
  limits: batch.ModelLimits
  tokenizer: tokenizers.Tokenizer | None
  purpose: table.Purpose = 'learn'
  row_limit: RowLimit | None = None

  @property
  def settings(self) -> object:
    """All that decides which records are documents, and their tokens."""
    tokenizer = self.tokenizer
    date = tokenizer.chat_date if tokenizer and tokenizer.reads_date else None
    tokens = tokenizer and (tokenizer.fingerprint, tokenizer.parses_special_tokens, date)
    return dataclasses.astuple(self.options), self.limits, tokens

  def parse_all(
    self, place: str, source: Iterable[records.RawRecord], survey: Survey
  ) -> Iterator[Parsed]:
    """The documents in some records. `place` and a record's number locate it in a message."""
    source = iter(source)
    sample = self._sample(source)
    objects = [record for record in sample if isinstance(record.value, Mapping)]
    text_field = self._text_field(place, objects, survey) if objects else None
    # The record format last noted in `survey`. It is noted again only when the format changes.
    described = None
    for record in itertools.chain(sample, source):
      value, survey.place = record.value, (place, record.number)
      try:
        if isinstance(value, records.BrokenRecordError):
          raise value
        if isinstance(value, str):
          if objects:
            raise records.BrokenRecordError('expected an object with fields, not a bare string.')
          if not value or value.isspace():
            continue
        match, values = self.matcher.select(value, text_field)
        if match is not described:
          self._describe(described := match, text_field, survey)
        if isinstance(self.matcher, releases.EarlierMatcher) and not isinstance(value, str):
          for what in self.matcher.misreadings(match, values, value, self.tokenizer):
            raise records.MisreadError.of(what)
        parts, found = self._parts(match.shape, values), []
        if match.shape.kind not in (Kind.TEXT, Kind.TOKENS):
          parts = self._parts_to_read(match.shape.kind, values, parts, survey)
        for number, part in enumerate(parts):
          if document := self._document(part):
            self._reviewer.review(document.content, survey)
            which = number if parts[1:] else None
            found.append(Parsed(record, text_field, which, part, document, match))
      except errors.UserError as error:
        self._skip_or_raise(error, survey)
        continue
      yield from found
    survey.used_options |= self.matcher.used_options

  def example(self, value: Any, text_field: str | None, part: int = 0) -> records.Example:
    """An example in a record that `parse_all` has passed."""
    match, values = self.matcher.select(value, text_field)
    return self.example_of(self._parts(match.shape, values)[part])

  def example_of(self, parsed_fields: Mapping[str, Any]) -> records.Example:
    document = self._document(parsed_fields)
    assert document is not None
    return self.encode(document)

  def encode(self, document: documents.Document) -> records.Example:
    example = documents.encode(document.content, self.tokenizer, self.purpose == 'learn')
    return example._replace(extras=document.extras) if document.extras else example

  @functools.cached_property
  def matcher(self) -> matching.Matcher:
    kind = matching.Matcher if self.options.reading_version > 2 else releases.EarlierMatcher
    return kind(self.options, self.limits, self.purpose)

  def _parts(self, shape: table.Shape, values: dict[str, Any]) -> list[dict[str, Any]]:
    """The fields of each document in a record."""
    if self.limits.pairs and shape.kind is not Kind.PREFERENCE:
      raise records.BrokenRecordError("the task needs both a 'chosen' and a 'rejected' answer.")
    if shape.kind is Kind.TEXT:
      return [values]
    if shape.kind is Kind.TOKENS:
      return fields.unpacked(values)
    if self.options.reading_version > 2 and records.has_arrow_padding(values):
      values = records.without_nested_nulls(values)
    is_prompt = self.purpose == 'prompt' or shape.kind is Kind.PROMPT
    has_template = self.tokenizer is not None and self.tokenizer.has_chat_template
    found = pairs.documents_in(shape, values, has_template, is_prompt)
    names = map(records.field_key, self.limits.extra_fields)
    extras = {name: values[name] for name in names if name in values}
    return [({pairs.BOTH_ANSWERS: found} if self.limits.pairs else found[0]) | extras]

  def _parts_to_read(
    self, kind: Kind, values: dict[str, Any], parts: list[dict[str, Any]], survey: Survey
  ) -> list[dict[str, Any]]:
    """Reports what goes unused in a chat or a prompt with answers. It may leave the record out."""
    is_learnt, is_current = self.purpose == 'learn', self.options.reading_version > 2
    # Skip records with an empty answer, which is how a CSV stores a missing one. Jobs begun with
    # release 0.2.0 or earlier keep training on them.
    if is_learnt and is_current and kind is Kind.PAIR and values['completion'] == '':
      survey.note('the answer is empty, so the record is left out.')
      return []
    for name in pairs.unused_template_inputs(parts[0].get(pairs.BOTH_ANSWERS, parts)[0]):
      problem = f'{name!r} is for a chat template, and the prompt is plain text.'
      if not is_learnt:
        survey.note(problem)
      elif is_current:
        fix = f"""Give it as messages, or set RENAME_FIELDS="{{'{name}': None}}"."""
        raise errors.UserError(f'{problem} {fix}')
      else:
        raise records.MisreadError.of(f'left out the field {name!r}')
    if is_learnt and kind is Kind.PREFERENCE and not self.limits.pairs:
      survey.note("the answer in 'chosen' is learnt, and that in 'rejected' is not.")
    elif self.purpose == 'prompt' and (
      kind is Kind.PREFERENCE or kind is Kind.CHAT and pairs.reference(values['messages'])
    ):
      survey.note("the record ends with the assistant's answer, which the prompt leaves out.")
    return parts

  def _document(self, found: Mapping[str, Any]) -> documents.Document | None:
    """The checked document in these fields, or None if it has nothing to predict."""
    if (content := self._content(found)) is None:
      return None
    names = self.limits.extra_fields
    return documents.Document(content, fields.extras(found, names, content) if names else None)

  def _content(self, found: Mapping[str, Any]) -> documents.Content | None:
    content: documents.Content
    is_learnt = self.purpose == 'learn'
    if pairs.BOTH_ANSWERS in found:
      chosen, rejected = map(self._content, found[pairs.BOTH_ANSWERS])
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
      content = documents.render(found, self._usable_tokenizer, self.purpose)
      is_empty = not self._checked_text(content.text)
    else:
      content = documents.Pair(*map(self._checked_text, (found['prompt'], found['completion'])))
      is_empty = not ''.join(content).strip()
    if is_empty and not is_learnt:
      raise records.BrokenRecordError('the record is empty. It needs at least one token.')
    return None if is_empty else content

  def _describe(self, match: matching.Match, text_field: str | None, survey: Survey) -> None:
    survey.leave_unread(match.unread)
    survey.used_options |= self.matcher.used_options
    if text_field:
      survey.shapes.add(f'the field {text_field}')
    elif match.shape.kind not in (Kind.TEXT, Kind.TOKENS) or len(match.read) > 1:
      survey.shapes.add(', '.join(map(records.field_key, match.read.values())))
    if match.shape.kind is Kind.TOKENS:
      for warning in fields.misspellings([*match.read, *match.unread]):
        survey.warn('misspelling', f'{survey.where}: {warning}')

  def _sample(self, source: Iterator[records.RawRecord]) -> list[records.RawRecord]:
    """The first records, up to one that has a known shape. They decide the text field."""
    sample = []
    for record in itertools.islice(source, _SAMPLE_RECORDS):
      sample.append(record)
      if isinstance(record.value, records.BrokenRecordError):
        if not self.options.skip_broken_records:
          break
      elif not self.options.text_field and self.matcher.has_shape(record.value):
        break
    return sample

  def _text_field(self, place: str, objects: list[records.RawRecord], survey: Survey) -> str | None:
    where, values = f'{place} {objects[0].number}', [record.value for record in objects]
    if named := self.options.text_field:
      keys = {self.matcher.key(name) for value in values for name in value} - {None}
      if records.field_key(named) not in keys:
        raise errors.UserError(
          f'{where}: there is no field {named!r}. {errors.suggest(named, map(str, keys))}'
        )
      survey.used_options.add('text_field')
      return records.field_key(named)
    if self.matcher.has_shape(values[-1]):
      return None
    # An unrecognized record format is an error even with SKIP_BROKEN_RECORDS, which would otherwise
    # skip every record of the file.
    if (found := self.matcher.text_field(values)) is None:
      raise errors.UserError(f'{where}: {self.matcher.refusal(values[0])}')
    return found

  @functools.cached_property
  def _reviewer(self) -> Reviewer:
    return Reviewer(self.tokenizer, self.row_limit, self.options.reading_version)

  def _skip_or_raise(self, error: errors.UserError, survey: Survey) -> None:
    where = survey.where
    if isinstance(error, records.MisreadError):
      raise records.MisreadError(f'{where}: {error}') from None
    if not isinstance(error, records.BrokenRecordError) or self.purpose != 'learn':
      raise errors.UserError(f'{where}: {error}') from None
    if not self.options.skip_broken_records:
      hint = ' To count such records and go on, set SKIP_BROKEN_RECORDS=True.'
      has_own_advice = isinstance(error, records.MisencodedError)
      raise errors.UserError(f'{where}: {error}{"" if has_own_advice else hint}') from None
    survey.skipped += 1
    survey.warn('skipped', f'Skipped {where}: {error}')

  def _checked_text(self, text: Any) -> str:
    if isinstance(text, bytes):
      text = text.decode(errors='surrogateescape')
    elif not isinstance(text, str):
      raise records.BrokenRecordError(f'the text must be a string, not {text!r:.40}.')
    try:
      size = len(text if text.isascii() else text.encode())
    except UnicodeError:
      half = records.BrokenRecordError('the text has half a character, so it is not UTF-8.')
      raise records.MisencodedError if _UNDECODED_BYTE.search(text) else half from None
    if size > self.options.max_record_bytes:
      raise self.options.too_large()
    return text

  @functools.cached_property
  def _usable_tokenizer(self) -> tokenizers.Tokenizer:
    if self.tokenizer is None:
      raise errors.UserError('this is text, which needs a tokenizer. Set TOKENIZER.')
    self.tokenizer.check_fits(self.limits.vocab_size)
    return self.tokenizer
