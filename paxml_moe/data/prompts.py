"""Reads the prompts of a run that samples its own batches, with the columns for its rewards."""

import bisect
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from paxml_moe import errors
from paxml_moe.data import batch, formats, parsing, records
from paxml_moe.data.chat import messages
from paxml_moe.data.inputs import Cursor, PackedInput
from paxml_moe.data.shapes import pairs
from paxml_moe.data.shapes.table import Kind
from paxml_moe.data.sources import split
from paxml_moe.data.sources.indexed_files import FileSource

_MOST_SAMPLES = 2**17  # The most samples in one step. Every host holds them all in memory.


class Prompt(NamedTuple):
  example: records.Example
  given: Any  # The prompt as the record has it: text, messages or ids.
  fields: Mapping[str, Any]  # The record's other columns, by their own and their lower-case names.
  chat_fields: Mapping[str, Any] = {}  # With TOOLS: the messages and the chat template's variables.

  @property
  def is_chat(self) -> bool:
    has_messages = isinstance(self.given, list) and isinstance(self.given[0], dict)
    return has_messages or bool(self.chat_fields)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptInput(PackedInput):
  """Files of prompts, which every host holds in memory. A batch has one sequence per sample.

  Attributes:
    group_size: How many samples each prompt gets.
    new_tokens: The most tokens in a completion. A sequence needs room for them after its prompt.
    temperature: The sampling temperature.
    replays: Whether batches carry the routes that sampling took.
    toolbox: The `rl.tools.Toolbox` that rollouts may call. Its `schemas` go into each prompt.
  """

  group_size: int = 8
  new_tokens: int = 64
  temperature: float = 1.0
  replays: bool = True
  toolbox: Any = None

  def __post_init__(self) -> None:
    super().__post_init__()
    errors.check_range('With a REWARD, the batch size', self.batch_size, at_most=_MOST_SAMPLES)
    errors.check_range('GROUP_SIZE', self.group_size, at_least=2)
    errors.check_range('MAX_DECODE_STEPS', self.new_tokens, at_most=self.seq_len)
    if self.batch_size % self.group_size:
      raise errors.UserError(
        f'GROUP_SIZE={self.group_size} must divide the batch of {self.batch_size} rows, each of '
        'which is one sample. Set GLOBAL_BATCH_SIZE.'
      )

  @property
  def shape(self) -> tuple[int, int]:
    """The number of prompts in a batch, and the most tokens that a prompt may have."""
    return self.batch_size // self.group_size, self.seq_len + 1 - self.new_tokens

  def open(  # type: ignore[override]
    self, limits: batch.ModelLimits, rows: Sequence[int] | None = None, cursor: Cursor | None = None
  ) -> 'PromptReader':
    data = self.continuing(cursor)
    return PromptReader(data, data.prompts(limits), cursor or {})

  def batch_fields(self, limits: batch.ModelLimits) -> frozenset[str]:
    routes = [records.ROUTES_FIELD] if limits.routes and self.replays else []
    tempered = records.TEMPERED_FIELDS if self.temperature != 1 else ()
    return frozenset({'advantages', 'sampler_logprobs', *routes, *tempered})

  def identity(self, limits: batch.ModelLimits) -> dict[str, str]:
    return self.fingerprint() | {
      'global batch size': f'{self.batch_size}, in groups of {self.group_size}',
      'documents': f'{len(self.prompts(limits)):,} prompts',
    }

  def in_file_order(
    self, limits: batch.ModelLimits
  ) -> dict[str, tuple[int | None, Iterator[records.Example]]]:
    found = [prompt.example for prompt in self.prompts(limits)]
    without_loss = (
      example._replace(loss_mask=np.zeros(len(example.input_ids))) for example in found
    )
    return {self._source.name: (len(found), without_loss)}

  def prompts(self, limits: batch.ModelLimits) -> list[Prompt]:
    if limits not in self._read:
      self._read[limits] = self._fitting(self._own_side(list(self._each(limits))))
    return self._read[limits]

  @functools.cached_property
  def _read(self) -> dict[batch.ModelLimits, list[Prompt]]:
    return {}

  @property
  def _source(self) -> FileSource:
    source, *others = self._sources().values()
    source = source.whole if isinstance(source, split.Split) else source
    if others or not isinstance(source, FileSource):
      raise errors.UserError(f'With a REWARD, the data must be files of prompts, not {self.data}.')
    return source

  def _each(self, limits: batch.ModelLimits) -> Iterator[Prompt]:
    survey = parsing.Survey()
    parser = dataclasses.replace(self._parser(limits), purpose='prompt', row_limit=None)
    schemas = self.toolbox and self.toolbox.schemas
    for file in self._source.files:
      for parsed in parser.parse_all(*formats.read_prompts(file, parser.options), survey):
        with errors.prefixed(f'{survey.where}:'):
          chat = _with_tools(parsed.fields, schemas) if schemas else {}
          example = parser.example_of(chat) if chat else parser.encode(parsed.document)
        yield Prompt(example, *_for_the_reward(parsed, parser), chat)
    survey.conclude(self._source.name)
    if survey.unread:
      names = ', '.join(sorted(survey.unread))
      records.notify(f'{self._source.name}: only the reward is given {names}.', logging.INFO)

  def _own_side(self, prompts: list[Prompt]) -> list[Prompt]:
    if not self.eval_split:
      return prompts
    blocks = split.Blocks(len(prompts), self.eval_split, self._source.name)
    if self.is_training:
      return [prompts[blocks.trained(at)] for at in range(len(prompts) - blocks.count)]
    keys = np.array([hash(prompt.example.input_ids.tobytes()) for prompt in prompts])
    split.report(self._source.name, blocks, len(prompts), keys)
    return [prompts[blocks.held_out(at)] for at in range(blocks.count)]

  def _fitting(self, prompts: list[Prompt]) -> list[Prompt]:
    name, longest = self._source.name, self.shape[1]
    kept = [prompt for prompt in prompts if len(prompt.example.input_ids) <= longest]
    if long := len(prompts) - len(kept):
      most = max(len(prompt.example.input_ids) for prompt in prompts)
      problem = f'{name}: {long:,} of {len(prompts):,} prompts leave no room for MAX_DECODE_STEPS'
      if self.long_examples != 'drop':
        raise errors.UserError(
          f'{problem}. Raise MAX_SEQ_LEN to {most + self.new_tokens - 1}, or set '
          'LONG_EXAMPLES=drop.'
        )
      records.notify(f'{problem}, and are dropped.')
    if not kept:
      raise errors.UserError(f'{name} has no prompts.')
    return kept


class PromptReader(Iterator[list[Prompt]]):
  """Yields each batch's prompts, reshuffled in every epoch. The last batch is always full."""

  has_stream, skipped_records = False, 0

  def __init__(self, data: PromptInput, prompts: Sequence[Prompt], cursor: Cursor) -> None:
    self._data, self._prompts, self.batches = data, prompts, cursor.get('batches', 0)
    self._part = cursor.get('parts', [{'shuffle': 0}])[0]
    self._taken, self._resting = self._part.get('taken', 0), cursor.get('resting', [])
    self._order = functools.lru_cache(1)(
      lambda epoch: np.random.default_rng([data.seed, epoch]).permutation(len(prompts))
    )

  @property
  def epoch(self) -> float:
    return self._taken / len(self._prompts)

  most_epochs = epoch

  def cursor(self) -> Cursor:
    place = {'batches': self.batches, 'batch_size': self._data.batch_size, 'lanes': {}}
    parts = {'parts': [self._part | {'taken': self._taken}], 'resting': self._resting}
    return place | parts | self._data.conventions

  def count_batches(self) -> int:
    size, epochs = len(self._prompts), self._data.num_epochs
    assert epochs is not None
    starts = range(self._taken, math.ceil(epochs * size) + 1, self._data.shape[0])
    return bisect.bisect_left(starts, epochs, key=lambda taken: taken / size)

  def __next__(self) -> list[Prompt]:
    if self.epoch >= (self._data.num_epochs or math.inf):
      raise StopIteration
    places = range(self._taken, self._taken + self._data.shape[0])
    self._taken, self.batches = places.stop, self.batches + 1
    turns = (divmod(place, len(self._prompts)) for place in places)
    return [self._prompts[self._order(epoch)[place]] for epoch, place in turns]


def _with_tools(fields: Mapping[str, Any], schemas: list[Any]) -> dict[str, Any]:
  """A record's fields as a chat that describes tools: the record's own, or else `schemas`."""
  if 'input_ids' in fields:
    raise errors.UserError('with TOOLS, a prompt must be text or messages, and not token ids.')
  chat = fields.get('messages') or [{'role': 'user', 'content': fields['text']}]
  others = {name: value for name, value in fields.items() if name != 'text'}
  return others | {'messages': chat, 'tools': fields.get('tools') or schemas}


def _for_the_reward(parsed: parsing.Parsed, parser: parsing.Parser) -> tuple[Any, dict[str, Any]]:
  """The prompt as its record has it, and the record's other fields."""
  (given,) = (
    parsed.fields[name] for name in ('input_ids', 'messages', 'text') if name in parsed.fields
  )
  record, match = parsed.record.value, parsed.match
  if not isinstance(record, Mapping):
    return given, {}
  others = {key: value for name, value in record.items() if (key := parser.matcher.key(name))}
  others.pop(parsed.text_field or '', None)
  name = 'prompt' if others.get('prompt') else match.shape.needs.get('prompt')
  # Pass a string prompt to the reward function exactly as the data file has it, unless the string
  # encodes chat messages or is Alpaca's `instruction`, which is only a part of the prompt.
  if name not in (None, 'instruction') and isinstance(text := others[name], str):
    given = given if messages.from_string(text) else text
  if match.shape.needs.get('prompt') == 'prompt':
    del others['prompt']
  if match.shape.kind is Kind.CHAT and (answer := pairs.reference(record[match.read['messages']])):
    others.setdefault('completion', answer)
  for column, value in record.items():
    if (key := records.field_key(column)) in others and parser.matcher.key(column) == key:
      others[str(column)] = value
  return given, others
