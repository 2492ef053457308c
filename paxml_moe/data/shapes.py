"""The shapes that records come in, each brought to one of four.

input_ids, with the fields that `fields` checks
messages, with any tools, documents and chat_template_kwargs
prompt and completion, as strings
text
"""

import functools
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from paxml_moe.data import fields, records
from paxml_moe.data.chat import messages

SYSTEM = ('system', 'system_prompt')
TEMPLATE_INPUTS = ('tools', 'documents', 'chat_template_kwargs')
_BESIDE_CHATS = (*SYSTEM, *TEMPLATE_INPUTS)
_MEDIA = ('image', 'images', 'pixel_values', 'video', 'videos', 'audio')


class Shape(NamedTuple):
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
KNOWN_NAMES = frozenset(name for shape in _SHAPES for name in shape.needs)
EXPECTED = "'text', 'messages', 'input_ids', or 'prompt' and 'completion'"


class Selection(NamedTuple):
  """A record, and what is read of it."""

  shape: Shape
  read: dict[str, Any]
  unread: dict[str, Any]


def keys(value: Mapping[str, Any], options: records.ReadOptions) -> list[str | None]:
  """The plain names of a record's fields, after RENAME_FIELDS."""
  return _keys(tuple(value), tuple(options.rename_fields.items()))


def _keyed(value: Mapping[str, Any], options: records.ReadOptions) -> dict[str, Any]:
  """The fields that have values."""
  plain = keys(value, options)
  found = {
    key: item
    for key, item in zip(plain, value.values(), strict=True)
    if item is not None and key is not None
  }
  if len(found) < len(plain):
    for key in found.keys() & {*KNOWN_NAMES, records.field_key(options.text_field)}:
      pairs = zip(value.items(), plain, strict=True)
      if len(names := [n for (n, item), k in pairs if k == key and item is not None]) > 1:
        raise records.BrokenRecordError(
          f'the fields {names} have the same name. Rename all but one.'
        )
  return found


def shape_of(names: Collection[str | None]) -> Shape | None:
  return next((shape for shape in _SHAPES if all(name in names for name in shape.needs)), None)


def select(
  value: Any, text_field: str | None, options: records.ReadOptions, extra: Collection[str] = ()
) -> Selection:
  """With a `text_field`, that is what is read, whatever else the record has."""
  if isinstance(value, str):
    return Selection(TEXT, {'text': value}, {})
  if not isinstance(value, Mapping):
    raise records.BrokenRecordError(f'expected an object with fields, not {value!r:.40}.')
  found = _keyed(value, options)
  if text_field and text_field in found:
    content = found.pop(text_field)
    shape = CHAT if messages.is_chat(content) else TOKENS if _is_list(content) else TEXT
    read = {shape.needs[0]: content}
  elif not text_field and (known := shape_of(found)):
    shape, read = known, {name: found.pop(name) for name in known.needs}
  else:
    raise records.BrokenRecordError(
      f'the record has no value for {repr(text_field) if text_field else EXPECTED}. Its fields '
      f'are: {", ".join(map(str, value))}.'
    )
  if found:
    if not text_field and (media := [name for name in _MEDIA if is_given(found.get(name))]):
      raise records.BrokenRecordError(
        f'the field {media[0]!r} holds an image or other media, and only text is supported. To '
        'train on the text alone, name its field with TEXT_FIELD.'
      )
    beside = (*shape.beside, *map(records.field_key, extra))
    read |= {name: found.pop(name) for name in beside if name in found}
  return Selection(shape, read, found)


def normalized(selection: Selection, has_chat_template: bool, as_prompt: bool) -> dict[str, Any]:
  """What is read, in one of the four shapes. `as_prompt` leaves a pair's answer out."""
  shape, read, _ = selection
  if shape in (TOKENS, TEXT):
    return read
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


def is_given(value: Any) -> bool:
  return bool(value) if isinstance(value, str | list | Mapping) else value is not None


@functools.lru_cache(256)
def _keys(names: tuple[Any, ...], renames: tuple[tuple[str, str | None], ...]) -> list[str | None]:
  new = {records.field_key(old): name and records.field_key(name) for old, name in renames}
  return [new.get(key, key) for key in map(records.field_key, names)]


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
