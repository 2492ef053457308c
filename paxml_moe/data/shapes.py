"""The shapes that records come in, each brought to one of four.

input_ids, with the fields that `fields` checks
messages, with any tools, documents and chat_template_kwargs
prompt and completion, as strings
text
"""

import dataclasses
import functools
import os
from collections.abc import Collection, Mapping
from typing import Any

from paxml_moe.data import fields, records
from paxml_moe.data.chat import messages

SYSTEM = ('system', 'system_prompt')
TEMPLATE_INPUTS = ('tools', 'documents', 'chat_template_kwargs')
_BESIDE_CHATS = (*SYSTEM, *TEMPLATE_INPUTS)
_MEDIA = ('image', 'images', 'pixel_values', 'video', 'videos', 'audio')


@dataclasses.dataclass(frozen=True, eq=False)
class Shape:
  needs: tuple[str, ...]
  beside: tuple[str, ...] = ()  # These are read too, where a record has them.


TOKENS = Shape(('input_ids',), fields.BESIDE_INPUT_IDS)
CHAT = Shape(('messages',), _BESIDE_CHATS)
TEXT = Shape(('text',))
PREFERENCE = Shape(('chosen', 'rejected'), ('prompt', *_BESIDE_CHATS))
PAIR = Shape(('prompt', 'completion'), ('label', *_BESIDE_CHATS))
ALPACA = Shape(('instruction', 'output'), ('input', 'history', *_BESIDE_CHATS))
# A record has the first of these whose fields it has.
_SHAPES = (TOKENS, CHAT, TEXT, Shape(('conversations',), _BESIDE_CHATS), PREFERENCE, PAIR, ALPACA)
BOTH_ANSWERS = 'both answers'
KNOWN_NAMES = frozenset(name for shape in _SHAPES for name in shape.needs)
EXPECTED = "'text', 'messages', 'input_ids', or 'prompt' and 'completion'"


@dataclasses.dataclass(frozen=True, eq=False)
class Reading:
  """How records with some set of fields are read. Each mapping is from a plain name to theirs."""

  shape: Shape
  read: Mapping[str, Any]
  unread: Mapping[str, Any]
  media: tuple[Any, ...] = ()


_BARE_TEXT = Reading(TEXT, {'text': 'text'}, {})


class Selector:
  """Picks the fields of records. Their names are looked at once for all that share them."""

  def __init__(
    self, options: records.ReadOptions, extra: Collection[str], wants_pairs: bool = False
  ) -> None:
    self._wants_pairs = wants_pairs
    renames = options.rename_fields.items()
    self._renames = {records.field_key(old): new and records.field_key(new) for old, new in renames}
    self._extra = tuple(map(records.field_key, extra))
    self._reading = functools.lru_cache(256)(self._find_reading)

  def key(self, name: object) -> str | None:
    """A field's plain name, after RENAME_FIELDS."""
    return self._renames.get(key := records.field_key(name), key)

  def select(self, value: Any, text_field: str | None) -> tuple[Reading, dict[str, Any]]:
    """Picks a record's fields. With a `text_field`, only that is read, whatever else it has."""
    if isinstance(value, str):
      return _BARE_TEXT, {'text': value}
    if type(value) is not dict and not isinstance(value, Mapping):
      raise records.BrokenRecordError(f'expected an object with fields, not {value!r:.40}.')
    names = tuple([name for name, item in value.items() if item is not None])
    if (reading := self._reading(names, text_field, TEXT)) is None:
      raise records.BrokenRecordError(
        f'the record has no value for {repr(text_field) if text_field else EXPECTED}. Its fields '
        f'are: {", ".join(map(str, value))}.'
      )
    if text_field and _is_list(content := value[reading.read['text']]):
      shape = CHAT if messages.is_chat(content) else TOKENS
      reading = self._reading(names, text_field, shape) or reading
    for name in reading.media:
      if is_given(value[name]):
        raise records.BrokenRecordError(
          f'the field {name!r} holds an image or other media, and only text is supported. To '
          'train on the text alone, name its field with TEXT_FIELD.'
        )
    return reading, {key: value[name] for key, name in reading.read.items()}

  def _find_reading(
    self, names: tuple[Any, ...], text_field: str | None, its_shape: Shape
  ) -> Reading | None:
    found = {key: name for name in names if (key := self.key(name)) is not None}
    shape = (its_shape if text_field in found else None) if text_field else shape_of(found)
    if self._wants_pairs and not text_field and found.keys() >= {*PREFERENCE.needs}:
      shape = PREFERENCE  # Such records often have the chosen chat as `messages` too.
    if shape is None:
      return None
    sources = [text_field] if text_field else shape.needs
    for source in sources:
      if len(alike := [name for name in names if self.key(name) == source]) > 1:
        raise records.BrokenRecordError(
          f'the fields {alike} have the same name. Rename all but one.'
        )
    media = tuple(found[key] for key in _MEDIA if key in found and not text_field)
    read = {key: found.pop(source) for key, source in zip(shape.needs, sources, strict=True)}
    read |= {key: found.pop(key) for key in (*shape.beside, *self._extra) if key in found}
    return Reading(shape, read, found, media)


def shape_of(names: Collection[str | None]) -> Shape | None:
  return next((shape for shape in _SHAPES if all(name in names for name in shape.needs)), None)


def normalized(
  shape: Shape, read: dict[str, Any], has_chat_template: bool, as_prompt: bool
) -> dict[str, Any]:
  """A chat or a pair, in one of the four shapes. `as_prompt` leaves a pair's answer out."""
  rest = {name: value for name, value in read.items() if name not in (*shape.needs, *SYSTEM)}
  system = next((read[name] for name in SYSTEM if is_given(read.get(name))), None)
  if shape is PAIR:
    if rest.pop('label', True) is False and not as_prompt:
      raise records.BrokenRecordError(
        'its label is false, so its completion is one to avoid. Keep only the records to learn.'
      )
    prompt, answer = _content(read['prompt']), _content(read['completion'])
  elif shape is PREFERENCE:
    prompt, answer = _preferred(_content(rest.pop('prompt', None)), read)
  elif shape is ALPACA:
    prompt, answer = _alpaca(read, rest.pop('input', None), rest.pop('history', None))
  else:
    return rest | {'messages': _with_system(messages.parsed(read[shape.needs[0]]), system)}

  is_text = isinstance(prompt, str) and isinstance(answer, str)
  is_for_chat = shape is ALPACA or system is not None or is_given(rest.get('tools'))
  if is_text and not (is_for_chat and has_chat_template) and not is_given(rest.get('tools')):
    prompt = (f'{system}\n\n' if system else '') + prompt + '\n\n' * (shape is ALPACA)
    return rest | ({'text': prompt} if as_prompt else {'prompt': prompt, 'completion': answer})
  earlier = [_without_loss(message) for message in _as_chat(prompt, 'user')]
  chat = earlier + ([] if as_prompt else _as_chat(answer, messages.ASSISTANT))
  return rest | {'messages': _with_system(chat, system)}


def both_answers(read: dict[str, Any], has_chat_template: bool) -> dict[str, Any]:
  """A preference record, with each answer as a chat or pair of its own."""
  swapped = read | {'chosen': read['rejected'], 'rejected': read['chosen']}
  both = [normalized(PREFERENCE, one, has_chat_template, False) for one in (read, swapped)]
  return {name: read[name] for name in read.keys() - {*PREFERENCE.needs, *PREFERENCE.beside}} | {
    BOTH_ANSWERS: both
  }


def is_given(value: Any) -> bool:
  return bool(value) if isinstance(value, str | list | Mapping) else value is not None


def _is_list(value: Any) -> bool:
  return isinstance(value, list) and bool(value)


def _content(value: Any) -> Any:
  """Messages, or text. An answer such as 4 may have been stored as a number."""
  if messages.is_chat(parsed := messages.parsed(value)) or messages.is_chat([parsed]):
    return parsed if isinstance(parsed, list) else [parsed]
  return str(value) if type(value) in (int, float) else value


def _preferred(prompt: Any, read: Mapping[str, Any]) -> tuple[Any, Any]:
  """The prompt and the chosen answer. Both answers may begin with the prompt."""
  chosen, rejected = _content(read['chosen']), _content(read['rejected'])
  if isinstance(chosen, list) and isinstance(rejected, list):
    differs = (
      place for place, pair in enumerate(zip(chosen, rejected, strict=False)) if pair[0] != pair[1]
    )
    shared = min(next(differs, len(chosen)), len(chosen) - 1)
    return (chosen[:shared], chosen[shared:]) if shared or prompt is None else (prompt, chosen)
  if prompt is not None or not (isinstance(chosen, str) and isinstance(rejected, str)):
    return prompt, chosen
  # Up to the last space, so that the answer starts with a whole word.
  shared = max(os.path.commonprefix([chosen, rejected]).rfind(' '), 0)
  return chosen[:shared], chosen[shared:]


def _alpaca(read: Mapping[str, Any], given: Any, history: Any) -> tuple[Any, Any]:
  parts = [_content(part) for part in (read['instruction'], given) if is_given(part)]
  if not all(isinstance(part, str) for part in parts):
    raise records.BrokenRecordError('instruction and input must be strings.')
  prompt, answer = '\n\n'.join(parts), _content(read['output'])
  if not is_given(history := messages.parsed(history)):
    return prompt, answer
  if not isinstance(history, list) or not all(_is_list(one) and len(one) == 2 for one in history):
    raise records.BrokenRecordError('history must be a list of [instruction, output] pairs.')
  turns = [text for pair in [*history, [prompt, answer]] for text in pair]
  roles = ('user', messages.ASSISTANT)
  chat = [{'role': roles[place % 2], 'content': text} for place, text in enumerate(turns)]
  return [message | {'weight': 1} for message in chat[:-1]], chat[-1:]


def _as_chat(value: Any, role: str) -> list[Any]:
  return value if isinstance(value, list) else [{'role': role, 'content': value}]


def _without_loss(message: Any) -> Any:
  return {'weight': 0, **message} if isinstance(message, Mapping) else message


def _with_system(chat: Any, system: Any) -> Any:
  if system is None or not _is_list(chat):
    return chat
  first = messages.checked(chat[:1])[0]
  if first['role'] != 'system':
    return [{'role': 'system', 'content': system}, *chat]
  if first['content'] != system:
    raise records.BrokenRecordError(
      'the system field and the first message are two different system prompts. To read the '
      """message alone, set RENAME_FIELDS="{'system': None}"."""
    )
  return chat
