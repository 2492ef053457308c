"""The values that pass between the stages of the input pipeline."""

import dataclasses
import functools
import logging
from typing import Any, NamedTuple

import numpy as np

from paxml_moe import errors

_log = logging.getLogger('paxml_moe.data')


class BrokenRecordError(errors.UserError):
  """A fault in one record, which leaves the records after it readable."""


class Record(NamedTuple):
  """One entry of a file or stream, not yet interpreted."""

  number: int  # Its line, or its place in a file without lines; from 1.
  value: Any  # A string, a dict of fields, or the BrokenRecordError that reading it met.
  span: tuple[int, bytes] | None = None  # Its offset and bytes, if the file can be read there.


class Example(NamedTuple):
  """A document of T tokens. Entry t of the per-token arrays is about predicting token t."""

  input_ids: np.ndarray  # [T] int32
  loss_mask: np.ndarray | None = None  # [T] float32
  advantages: np.ndarray | None = None  # [T] float32
  logprobs: np.ndarray | None = None  # [T] float32
  routed_experts: np.ndarray | None = None  # [T, M, K] int32; row t routes input token t
  is_running_text: bool = False  # Training may split it to fill a row, however short it is.
  extras: dict[str, np.ndarray] | None = None  # The task's `extra_fields`: [T] or [] float32


# The optional fields of a Batch, and the fields of an Example that fill them.
BATCH_FIELDS = {
  'forced_routed_experts': 'routed_experts',
  'advantages': 'advantages',
  'sampler_logprobs': 'logprobs',
}
# An example without routes routes live. The other optional fields have no such neutral value.
ROUTES_FIELD = 'forced_routed_experts'


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReadOptions:
  """How records are read.

  Attributes:
    text_field: The field that holds the text or the messages. None finds it.
    text_unit: One document of a plain text file: a 'line', the 'file', or a passage of whole
      lines with at least this many bytes.
    skip_broken_records: Count broken records and go on, instead of stopping at the first.
    route_layers: Whether flat route payloads hold 'all' layers or the 'moe' layers only. Needed
      only for a payload that fits both.
    max_record_bytes: The largest record that is read.
  """

  text_field: str | None = None
  text_unit: str | int = 'line'
  skip_broken_records: bool = False
  route_layers: str | None = None
  max_record_bytes: int = 64 << 20

  def __post_init__(self) -> None:
    errors.check_choice('ROUTE_LAYERS', self.route_layers, (None, 'all', 'moe'))
    if not isinstance(self.text_unit, int) or self.text_unit < 1:
      errors.check_choice('TEXT_UNIT', self.text_unit, ('line', 'file'))

  def too_large(self) -> BrokenRecordError:
    return BrokenRecordError(
      f'the record is larger than the limit of {self.max_record_bytes:,} bytes. Split it, or '
      'raise MAX_RECORD_BYTES.'
    )


def field_key(name: object) -> str:
  """A field's name without its letter case and the spaces around it."""
  return str(name).strip().lower()


def counted(number: int, noun: str) -> str:
  return f'{number:,} {noun}{"" if number == 1 else "s"}'


@functools.cache
def notify(message: str, level: int = logging.WARNING) -> None:
  """Logs a message once, though evaluation opens its data many times."""
  _log.log(level, '%s', message)
