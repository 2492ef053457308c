"""Statistics and warnings from a pass over a corpus's records."""

import collections
import logging
import math
from collections.abc import Collection

from paxml_moe import errors
from paxml_moe.data import records

_MAX_WARNINGS_OF_A_KIND = 3


class Survey:
  """Counts and warnings that are gathered as the records go by.

  Args:
    stream: The stream's name, if the records come from one. Its counts are logged as they grow.
    is_first: False for a pass that training makes, after the checks that came before it.
  """

  def __init__(self, stream: str | None = None, is_first: bool = True) -> None:
    self._stream, self._is_first = stream, is_first
    self.place = ('', 0)  # The current record's location for messages: a prefix, and its number.
    self.documents = self.skipped = 0
    self.dropped = 0  # How many documents LONG_EXAMPLES leaves out.
    self.used_options: set[str] = set()  # The options of `PackedInput` that have had an effect.
    self.shapes: set[str] = set()  # How the records were read, in words.
    self.unread: set[str] = set()  # The names of the fields that were not read.
    self.spelt_out: str | None = None  # The first special token that some text spelt.
    self.warnings: list[str] = []
    self._counts = collections.Counter[str]()
    self._firsts: dict[str, str] = {}  # For each warning given to `note`, its first record.
    self._longest_refused = (0, '')

  @property
  def where(self) -> str:
    return '{} {}'.format(*self.place)

  def count_batch_fields(self, example: records.Example) -> None:
    for batch_field, name in records.BATCH_FIELDS.items():
      if getattr(example, name) is not None:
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
    if self._stream and math.log10(count := self._counts[what]).is_integer():
      records.notify(f'{self._stream}: in {records.counted(count, "example")} so far, {what}')

  def refuse_length(self, tokens: int, refusal: errors.UserError) -> None:
    """Keeps the longest example's error for `conclude`, so that its advice holds for them all."""
    if not self._is_first:
      raise refusal
    self._counts['too long'] += 1
    if tokens > self._longest_refused[0]:
      self._longest_refused = tokens, f'{self.where}: {refusal}'

  def leave_unread(self, names: Collection[str]) -> None:
    self.unread.update(names)
    for name in () if self._is_first else names:  # Training logs no summary of a stream.
      records.notify(f'{self._stream}: not read: {name}', logging.INFO)

  def conclude(self, corpus: str) -> None:
    """Warns of what was noted, with its counts. Raises if examples were too long."""
    if count := self._counts['too long']:
      raise errors.UserError(
        f'{corpus}: too long for MAX_SEQ_LEN: {count:,} of {"the first " * bool(self._stream)}'
        f'{records.counted(self.documents, "example")}. The longest is {self._longest_refused[1]}'
      )
    for what, where in self._firsts.items() if not self._stream else ():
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
