"""How a job that release 0.1.0 or 0.2.0 began goes on reading its records.

It takes the fields that it took then. If that has been misreading a record, the job stops.
"""

import collections
import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paxml_moe import errors
from paxml_moe.data import fields, records, tokenizers
from paxml_moe.data.chat import messages
from paxml_moe.data.shapes import leftovers, matching, pairs, table
from paxml_moe.data.shapes.matching import Match
from paxml_moe.data.shapes.table import Kind, Shape

_PREFERENCES = [Shape(Kind.PREFERENCE, (name, 'chosen', 'rejected')) for name in ('prompt', None)]
_SHAPES = [
  *table.SHAPES[:4],
  *_PREFERENCES,
  Shape(Kind.PAIR, ('prompt', 'completion')),
  Shape(Kind.PAIR, ('instruction', 'output')),
]
_METADATA = re.compile(
  r'(.*[_ ])?(id|uuid|idx|index|url|uri|date|timestamp|lang|language)|source|unnamed.*|'
)
_NOT_WORDS = re.compile(r'[\W\d]*([eE][-+]?\d+)?')


class EarlierMatcher(matching.Matcher):
  """Takes the first shape of those releases that is complete, whatever else a record has."""

  def __init__(self, *arguments: Any) -> None:
    super().__init__(*arguments)
    self._today = matching.Matcher(*arguments)
    self._ignored_names += ('functions', 'context', 'kto_tag')
    prompt = [Shape(Kind.PROMPT, ('prompt',))] * (self._purpose == 'prompt')
    self._shapes = _PREFERENCES if self._limits.pairs else prompt + _SHAPES

  def text_field(self, sample: Sequence[Mapping[Any, Any]]) -> str | None:
    """The one field in which most of the first records have words."""
    votes: collections.Counter[str] = collections.Counter()
    for name, value in (item for record in sample for item in self._keyed(record).items()):
      if leftovers.is_given(value) and not _METADATA.fullmatch(name):
        is_text = isinstance(value, str) and not _NOT_WORDS.fullmatch(value)
        votes[name] += 1 if is_text or isinstance(value, bytes) or messages.is_chat(value) else -1
    return next(iter(+votes)) if len(+votes) == 1 else None

  def select(self, record: Any, text_field: str | None) -> tuple[Match, dict[str, Any]]:
    match, values = super().select(record, text_field)
    if pairs.is_negative(values.get('label', True)) is None:
      del values['label']
    return match, values

  def _choose(self, candidates: Sequence[Match], *_: Any) -> Match:
    return candidates[0]

  def misreadings(
    self, match: Match, values: dict[str, Any], record: Any, tokenizer: tokenizers.Tokenizer | None
  ) -> Iterator[str]:
    """What the release that began this job did wrong with a record, in words."""
    kind, is_prompt = match.shape.kind, self._purpose == 'prompt'
    texts = (values.get(role) for role in ('prompt', 'input', 'completion', 'chosen', 'rejected'))
    if any(isinstance(text, float) and math.isnan(text) for text in texts):
      yield "read a missing value as the word 'nan'"
    yield from (f'left out the field {name!r}' for name in self._left_out(match, values, record))
    if self._options.reading_version == 1:
      yield from _misread_by_the_first_release(kind, values)
    label = record[match.unread['kto_tag']] if 'kto_tag' in match.unread else values.get('label', 1)
    was_refused = values.get('label') is False and match.shape.names == Kind.PAIR.value
    if pairs.is_negative(label) and not was_refused:
      yield 'learnt an answer whose label is false'
    if kind in (Kind.TEXT, Kind.TOKENS):
      return
    if kind is Kind.CHAT:
      sides = [messages.parsed(values['messages'])]
    else:
      yield from _misread_exchange(match.shape, values)
      prompt, answers = pairs.decoded(match.shape, values)
      sides = [prompt] if is_prompt else [prompt, *answers]
    for chat in (messages.checked(side) for side in sides if messages.is_chat(side)):
      if is_prompt and chat[-1]['role'] == messages.ASSISTANT:
        yield "opened another turn after a prompt that ends with the assistant's words"
      for message in chat:
        ignored = message.keys() & {'loss_mask', 'masked'} or self._options.reading_version == 1
        if ignored and message['role'] == messages.ASSISTANT and not messages.has_loss(message):
          yield 'learnt a reply that is marked to have no loss'
    keys = _keys([sides, messages.parsed(values.get('tools'))])
    if tokenizer and any(map(tokenizer.special_token_in, keys)):
      yield 'took a key that spells a special token for that token'

  def _left_out(
    self, match: Match, values: Mapping[str, Any], record: Mapping[Any, Any]
  ) -> Iterator[str]:
    if self._options.text_field or not match.unread:
      return
    read = list(leftovers.strings(list(values.values())))
    with contextlib.suppress(errors.UserError):
      for role, name in self._today.select(record, None)[0].read.items():
        key, value = self.key(name), messages.parsed(record[name])
        is_wanted = key in match.unread and role not in ('rejected', 'label')
        if key and is_wanted and leftovers.is_lost(key, value, read, match.shape):
          yield key
    if match.shape.kind is Kind.TEXT and self._purpose == 'learn':
      text, is_guessed = ''.join(read), match.shape.names != ('text',)
      for key, name in match.unread.items():
        if isinstance(value := record[name], list | Mapping) and not leftovers.is_metadata(key):
          prose = (part for part in leftovers.strings(value) if leftovers.is_prose(part))
          length = sum(len(part) for part in prose if part not in text)
          is_ids = is_guessed and leftovers.is_token_ids(value) and not leftovers.is_prose(text)
          if is_ids or length > len(text) // 2:
            yield key


def _misread_by_the_first_release(kind: Kind, values: dict[str, Any]) -> Iterator[str]:
  if kind in (Kind.PAIR, Kind.PREFERENCE):
    yield 'read one field of a prompt and its answer'
  for name, value in values.items():
    is_input = name in ('system', 'documents', 'chat_template_kwargs') and leftovers.is_given(value)
    if is_input or name in fields.TRL_MASKS and not all(value[1:]):
      yield f'left out the field {name!r}'
  if kind is Kind.TOKENS and len(fields.unpacked(values)) > 1:
    yield 'left out the boundaries in a packed row'


def _misread_exchange(shape: Shape, values: Mapping[str, Any]) -> Iterator[str]:
  prompt, answers = pairs.decoded(shape, values)
  for role, side in zip(shape.kind.value, (prompt, *answers), strict=True):
    if isinstance(value := values.get(role), str):
      was_chat = shape.kind is not Kind.PROMPT and _was_chat(value)
      if was_chat != isinstance(side, list):
        yield f'took the {role} for {"messages" if was_chat else "text"}'
  if pairs.ends_with_an_answer(prompt, answers):
    yield 'left an answer in its own prompt'
  beside = [name for name in ('system', 'tools') if leftovers.is_given(values.get(name))]
  if shape.kind is Kind.PROMPT and isinstance(prompt, str):
    yield from (f'left out the field {name!r}' for name in beside)
  if shape.kind is not Kind.PREFERENCE:
    return
  if beside and not prompt and isinstance(answers[0], str):
    yield 'cut a text into two messages'
  try:
    _, (chosen, _) = pairs.exchange(shape, values)
  except records.BrokenRecordError:
    yield 'learnt answers without their prompt'
    return
  if all(isinstance(answer, list) for answer in answers):
    part, other = answers
    if len(part) != len(other) and all(a == b for a, b in zip(part, other, strict=False)):
      yield 'gave a loss to a shared reply in one answer alone'
    elif prompt and len(chosen) == len(part) > 1 and part[0] == other[0]:
      yield 'left out the prompt of answers that begin alike'


def _was_chat(text: str) -> bool:
  try:
    value = json.loads(text) if text.lstrip().startswith(('[', '{')) else None
  except (ValueError, RecursionError):
    return False
  return messages.is_chat(value) or messages.is_chat([value])


def _keys(value: Any) -> Iterator[str]:
  if isinstance(value, Mapping):
    for key, item in value.items():
      yield str(key)
      yield from _keys(messages.parsed(item) if key == 'arguments' else item)
  elif isinstance(value, list):
    for item in value:
      yield from _keys(item)
