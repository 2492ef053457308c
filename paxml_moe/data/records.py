"""The values that pass between the stages of the input pipeline."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from paxml_moe import errors

_log = logging.getLogger('paxml_moe.data')


class BrokenRecordError(errors.UserError):
  """A fault in one record, which leaves the records after it readable."""


class MisencodedError(BrokenRecordError):
  """Text in another encoding. Skipping it would lose every record with an accent in it."""

  def __init__(self) -> None:
    super().__init__(
      'the text is not valid UTF-8. Save the file as UTF-8, or name its encoding: a spreadsheet on '
      'Windows writes TEXT_ENCODING=cp1252.'
    )


class MisreadError(errors.UserError):
  """Data that a job has been reading wrongly since an earlier release began it."""

  @classmethod
  def of(cls, what: str) -> 'MisreadError':
    return cls(
      f'an earlier release began this job, and {what}. So the job has been misreading its data, '
      'and stops. To go on with the data read correctly, pass --new_phase, or start a new job.'
    )


class RawRecord(NamedTuple):
  """One line or row of a file or stream, before its fields are interpreted."""

  number: int  # The record's line, or its position in a file without lines. Counts from 1.
  value: Any  # A string, a dict of fields, or a BrokenRecordError if the record is unreadable.
  span: tuple[int, bytes] | None = None  # The record's offset and bytes, in a seekable file.


class Example(NamedTuple):
  """A document of T tokens. Entry t of the per-token arrays is about predicting token t."""

  input_ids: np.ndarray  # [T] int32
  loss_mask: np.ndarray | None = None  # [T] float32
  advantages: np.ndarray | None = None  # [T] float32
  logprobs: np.ndarray | None = None  # [T] float32
  routed_experts: np.ndarray | None = None  # [T, M, K] int32; row t routes input token t
  is_running_text: bool = False  # Plain text, which training may split anywhere to fill a row.
  extras: dict[str, np.ndarray] | None = None  # The task's `extra_fields`: [T] or [] float32
  sampling_temperature: np.ndarray | None = None  # [T] float32
  tempered_logprobs: np.ndarray | None = None  # [T] float32; `logprobs` at `sampling_temperature`
  rejected_start: int | None = None  # In a preference pair, where the second document begins.

  def is_target(self) -> np.ndarray:
    """[T]: which tokens have a loss. The first has none, since nothing predicts it."""
    mask = np.arange(len(self.input_ids)) > 0
    return mask if self.loss_mask is None else mask & (self.loss_mask > 0)


# Maps each optional field of a Batch to the field of an Example that fills it.
BATCH_FIELDS = {
  'forced_routed_experts': 'routed_experts',
  'advantages': 'advantages',
  'sampler_logprobs': 'logprobs',
  'temperatures': 'sampling_temperature',
  'tempered_logprobs': 'tempered_logprobs',
}
TEMPERED_FIELDS = ('temperatures', 'tempered_logprobs')
# A batch may mix examples with and without recorded routes, since the router can choose for those
# without. Each other optional field must be in every example.
ROUTES_FIELD = 'forced_routed_experts'
# The version of the rules for parsing and packing data. A resumed job keeps the version it began
# with, so that its batches do not change. Release 0.1.0 had version 1, and 0.2.0 had version 2. Up
# to version 3, training packs examples strictly in their shuffled order.
READING_VERSION = 4
# Plain text is cut into passages of about 16,000 tokens, so that a large file is still shuffled.
_PASSAGE_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
  """How records are read.

  Attributes:
    text_field: The one field to read, of text, messages or ids. None reads by shape.
    text_unit: One document of a plain text file: a 'line', the 'file', or a passage of whole
      lines with at least this many bytes. For None, see `document_unit`.
    skip_broken_records: Count broken records and go on, instead of stopping at the first.
    route_layers: Whether a flat list of `routed_experts` covers 'all' layers or only the 'moe'
      layers. It is needed only if the list's length would fit both.
    max_record_bytes: The largest record that is read.
    text_encoding: The encoding of text files. None is UTF-8, or the UTF-16 or UTF-32 that a file
      starts in.
    rename_fields: New names for the fields of records. A field renamed to None is not read.
    reading_version: Decides which files and records there are, and their order.
  """

  text_field: str | None = None
  text_unit: str | int | None = None
  skip_broken_records: bool = False
  route_layers: str | None = None
  max_record_bytes: int = 64 << 20
  text_encoding: str | None = None
  rename_fields: dict[str, str | None] = dataclasses.field(default_factory=dict)
  reading_version: int = READING_VERSION

  def __post_init__(self) -> None:
    errors.check_choice('ROUTE_LAYERS', self.route_layers, (None, 'all', 'moe'))
    if not isinstance(self.text_unit, int) or self.text_unit < 1:
      errors.check_choice('TEXT_UNIT', self.text_unit, (None, 'line', 'file'))
    try:
      'a'.encode(self.text_encoding or 'utf-8')
    except LookupError:
      raise errors.UserError(
        f'Unknown TEXT_ENCODING {self.text_encoding!r}. Give a name such as cp1252 or shift_jis.'
      ) from None

  @property
  def document_unit(self) -> str | int:
    """`text_unit`, or by default long passages. Up to release 0.2.0 the default was a line."""
    return self.text_unit or (_PASSAGE_BYTES if self.reading_version > 2 else 'line')

  def too_large(self) -> BrokenRecordError:
    return BrokenRecordError(
      f'the record is larger than the limit of {self.max_record_bytes:,} bytes. Split it, or '
      'raise MAX_RECORD_BYTES.'
    )


def field_key(name: object) -> str:
  """A field's name without its letter case and the spaces around it."""
  return str(name).strip().lower()


def without_nested_nulls(record: dict[str, Any]) -> dict[str, Any]:
  """Drops the null keys that Arrow gives to every object in a column."""

  def clean(value: Any) -> Any:
    if isinstance(value, dict):
      return {key: clean(item) for key, item in value.items() if item is not None}
    has_objects = isinstance(value, list) and value and isinstance(value[0], dict)
    return list(map(clean, value)) if has_objects else value

  return {name: clean(value) for name, value in record.items()}


def has_arrow_padding(record: Mapping[str, Any]) -> bool:
  """Whether a chat's first message has null `tool_calls`, as in JSON that `datasets` wrote."""
  return any(
    isinstance(value, list)
    and value
    and isinstance(first := value[0], dict)
    and first.get('role') in ('system', 'user')
    and first.get('tool_calls', ()) is None
    for value in record.values()
  )


def counted(number: int, noun: str) -> str:
  return f'{number:,} {noun}{"" if number == 1 else "s"}'


@functools.cache
def notify(message: str, level: int = logging.WARNING) -> None:
  """Logs a message once, though evaluation opens its data many times."""
  _log.log(level, '%s', message)
