"""Statistics and warnings from a pass over a corpus's records."""

import collections
import dataclasses
import logging
import math
from collections.abc import Collection

from paxml_moe import errors
from paxml_moe.data import records

_MAX_WARNINGS_OF_A_KIND = 3


@dataclasses.dataclass
class Survey:
  """Counts and warnings that are gathered as the records go by.

  Attributes:
    stream: The stream's name, if the records come from one. Its counts are logged as they grow.
    is_first: False for a pass that training makes, after the checks that came before it.
    place: Where the current record is: the words before its number, and that number.
    masked_examples: How many documents are chats, pairs or tokenized examples with a loss mask.
    dropped: How many of those LONG_EXAMPLES leaves out.
    shapes: How the records were read, in words.
    unread: The names of the fields that were not read.
    spelt_out: The first special token that some text spelt.
  """

  stream: str | None = None
  is_first: bool = True
  place: tuple[str, int] = ('', 0)
  documents: int = 0
  untokenized: int = 0
  masked_examples: int = 0
  dropped: int = 0
  skipped: int = 0
  used_options: set[str] = dataclasses.field(default_factory=set)
  shapes: set[str] = dataclasses.field(default_factory=set)
  unread: set[str] = dataclasses.field(default_factory=set)
  spelt_out: str | None = None
  warnings: list[str] = dataclasses.field(default_factory=list)
  _counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
  _firsts: dict[str, str] = dataclasses.field(default_factory=dict)
  _longest_refused: tuple[int, str] = (0, '')

  @property
  def where(self) -> str:
    return '{} {}'.format(*self.place)

  def count(self, tokenized: records.Example | None) -> None:
    self.documents += 1
    if tokenized is None:
      self.untokenized += 1
      return
    for batch_field, name in records.BATCH_FIELDS.items():
      if getattr(tokenized, name) is not None:
        self._counts[batch_field] += 1

  def warn(self, kind: str, message: str) -> None:
    self._counts[kind] += 1
    if self._counts[kind] <= _MAX_WARNINGS_OF_A_KIND:
      self.warnings.append(message)
      records.notify(message)

  def note(self, what: str) -> None:
    """Counts an example for the warning 'in N of M examples, <what>'."""
    self._firsts.setdefault(what, self.where)
    self._counts[what] += 1
    if self.stream and math.log10(count := self._counts[what]).is_integer():
      records.notify(f'{self.stream}: in {records.counted(count, "example")} so far, {what}')

  def refuse_length(self, tokens: int, refusal: str) -> None:
    """Keeps the longest example's error for `conclude`, so that its advice holds for them all."""
    if not self.is_first:
      raise errors.UserError(refusal)
    self._counts['too long'] += 1
    if tokens > self._longest_refused[0]:
      self._longest_refused = tokens, f'{self.where}: {refusal}'

  def leave_unread(self, names: Collection[str]) -> None:
    new = [name for name in names if name not in self.unread]
    self.unread.update(new)
    if self.stream and not self.is_first:  # A stream has no summary, so log unread fields now.
      for name in new:
        records.notify(f'{self.stream}: not read: {name}', logging.INFO)

  def conclude(self, corpus: str) -> None:
    """Warns of what was noted, with its counts. Raises if examples were too long."""
    if count := self._counts['too long']:
      raise errors.UserError(
        f'{corpus}: too long for MAX_SEQ_LEN: {count:,} of {"the first " * bool(self.stream)}'
        f'{records.counted(self.documents, "example")}. The longest is {self._longest_refused[1]}'
      )
    for what, where in self._firsts.items() if not self.stream else ():
      total = max(self.documents, self._counts[what])
      share = f'{self._counts[what]:,} of {records.counted(total, "example")}'
      self.warnings.append(message := f'{corpus}: in {share}, {what} The first is {where}.')
      records.notify(message)

  def describe(self) -> list[str]:
    """Short facts on how the records were read."""
    facts = [f'read from {" and from ".join(sorted(self.shapes))}'] if self.shapes else []
    if self.unread:
      facts.append(f'not read: {", ".join(sorted(self.unread))}')
    if self.skipped:
      facts.append(f'skipped {records.counted(self.skipped, "broken record")}')
    return facts

  def log(self, corpus: str) -> None:
    if facts := self.describe():
      records.notify(f'{corpus}: {"; ".join(facts)}', logging.INFO)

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
