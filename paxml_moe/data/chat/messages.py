"""Brings messages, as data sets store them, into the form that chat templates read."""

import ast
import contextlib
import functools
import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from paxml_moe.data import records

Message = dict[str, Any]

ASSISTANT = 'assistant'
KNOWN_ROLES = ('system', 'developer', 'user', ASSISTANT, 'tool', 'function', 'ipython')
_ROLES = {'human': 'user', **dict.fromkeys(('gpt', 'chatgpt', 'model', 'bot', 'ai'), ASSISTANT)}
_SHAREGPT_ROLES = {'observation': 'tool', 'function_response': 'tool', 'function_call': ASSISTANT}
# The message keys under which chat templates look for the model's reasoning. As in transformers,
# reasoning given under any of them is also passed as `reasoning_content` and `thinking`.
_REASONING = ('reasoning_content', 'thinking', 'reasoning')
# A reply has no loss if one of the _WEIGHTS keys is 0, or torchtune's key `masked` is true.
_WEIGHTS, _MASKED = ('weight', 'train', 'training', 'loss', 'loss_mask'), 'masked'
_LABELS = ('role', 'name', 'id', 'type', 'tool_call_id', 'recipient', 'channel', *_WEIGHTS)
_KNOWN_KEYS = frozenset({*_LABELS, *_REASONING, _MASKED, 'content', 'tool_calls'})
_KNOWN_PART_KEYS = frozenset({'type', 'text', 'thinking'})
_PRINTED_MESSAGES = re.compile(
  r"""\s*\[\{'\w+': .*(?<=[{ ])'(role|from)': '|\s*\[\{'(role|from)': '"""
)
# Matches the end of an item in a printed list, and any space that NumPy printed instead of a comma.
_PRINTED_ITEM = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[})])(\s+(?=['"{]|array))?""")


def is_chat(value: Any, speaker_keys: Collection[str] = ('role', 'from')) -> bool:
  """Whether a value is a list whose first item says who speaks."""
  first = value[0] if isinstance(value, list) and value else None
  return isinstance(first, Mapping) and any(records.field_key(key) in speaker_keys for key in first)


def checked(messages: Any) -> list[Message]:
  """The messages, checked to have a `role` each, and a `content` unless they have `tool_calls`."""
  messages = parsed(messages)
  if not isinstance(messages, list) or not messages:
    raise records.BrokenRecordError('messages must be a list of objects with role and content.')
  return [_checked(number, message) for number, message in enumerate(messages, 1)]


def has_loss(message: Message) -> bool:
  is_masked = message.get(_MASKED) or not all(message.get(name, 1) for name in _WEIGHTS)
  return message['role'] == ASSISTANT and not is_masked


def is_plain(message: Message) -> bool:
  """Whether a message is one text, with nothing else that a template could write."""
  return type(message.get('content')) is str and len(message) - ('weight' in message) == 2


def unknown_keys(message: Message) -> set[str]:
  """The keys of a message, and of its content's parts, that mean nothing to us."""
  parts = message['content'] if isinstance(message.get('content'), list) else ()
  in_parts = {key for part in parts if isinstance(part, Mapping) for key in part}
  return (message.keys() - _KNOWN_KEYS) | (in_parts - _KNOWN_PART_KEYS)


def parsed(value: Any) -> Any:
  """The list or object that a string holds, as JSON or as Python prints it. Else the value."""
  if not isinstance(value, str) or not value.lstrip().startswith(('[', '{')):
    return value
  with contextlib.suppress(ValueError, RecursionError):
    return json.loads(value)
  # In a CSV, pandas and `datasets` store a list as Python or NumPy prints it.
  with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
    with warnings.catch_warnings(action='ignore'):
      source = _PRINTED_ITEM.sub(lambda item: item[1] + ', ' * bool(item[2]), value.strip())
      found = ast.literal_eval(_ArraysAsLists().visit(ast.parse(source, mode='eval')))
    if isinstance(found, list | dict):
      return records.without_nested_nulls({'': found})['']
  return value


def from_string(value: Any, alone: bool = False) -> list[Any] | None:
  """The messages that a string spells, if it does. With `alone`, one needs no list around it."""
  if not isinstance(value, str) or not value.lstrip().startswith(('[', '{')):
    return None
  found = parsed(value)
  if found is value and _PRINTED_MESSAGES.match(value):
    raise records.BrokenRecordError(
      'a field holds messages as Python prints them, in a form that cannot be read back. Save the '
      'records as JSON Lines or Parquet.'
    )
  found = [found] if alone and isinstance(found, Mapping) else found
  with contextlib.suppress(records.BrokenRecordError):
    if is_chat(found) and checked(found)[0]['role'] in KNOWN_ROLES:
      return found
  return None


def forms(messages: list[Message], takes_parts: bool) -> Iterator[list[Message]]:
  """The forms to offer a template, until it takes one. The first is what transformers gives it.

  Some templates need a call's arguments as a string, and some a content of '' or null beside it.
  """
  if not takes_parts:
    messages = list(map(_with_parts_joined, messages))
  if not any('tool_calls' in message for message in messages):
    yield messages
    return
  for form in (list(map(_with_arguments_parsed, messages)), messages):
    yield form
    for blank in ('', None):
      yield [m | {'content': m.get('content') or blank} if 'tool_calls' in m else m for m in form]


def map_texts(message: Message, change: Callable[[str, str], str]) -> Message:
  """Applies `change(what, text)` to each text of a message that is not blank."""

  def apply(what: str, value: Any) -> Any:
    if isinstance(value, Mapping):
      return {key: item if key in _LABELS else apply(what, item) for key, item in value.items()}
    if isinstance(value, list):
      return [apply(what, item) for item in value]
    return change(what, value) if isinstance(value, str) and value.strip() else value

  changed = dict(message)
  for key, value in message.items():
    if key == 'tool_calls':
      changed[key] = [_changed(call, 'name', functools.partial(apply, key)) for call in value]
    elif key == _REASONING[0]:
      same = [name for name in _REASONING if message.get(name) == value]
      changed |= dict.fromkeys(same, apply('reasoning', value))
    elif key not in _LABELS and (key not in _REASONING or value != message[_REASONING[0]]):
      changed[key] = apply(key, value)
  return changed


class _ArraysAsLists(ast.NodeTransformer):
  def visit_Call(self, node: ast.Call) -> ast.AST:
    is_array = isinstance(node.func, ast.Name) and node.func.id == 'array' and node.args
    return self.visit(node.args[0]) if is_array else node


def _checked(number: int, given: Any) -> Message:
  is_usual = type(given) is dict and len(given) == 2 and given.get('role') in KNOWN_ROLES
  if is_usual and type(given.get('content')) is str:
    return given
  items = given.items() if isinstance(given, Mapping) else ()
  present = [(records.field_key(key), value) for key, value in items if value is not None]
  if len(message := dict(present)) < len(present):
    raise records.BrokenRecordError(f'two keys of message {number} have the same name.')
  if message.get('train_detail') or message.get('training_detail'):
    raise records.BrokenRecordError(
      f'message {number} masks a part of its text, which is not supported. Give input_ids with a '
      'loss_mask.'
    )
  if 'role' not in message and 'from' in message:
    message = _from_sharegpt(number, message)
  for other in ('value', 'refusal'):
    if other in message and not message.get('content'):
      message['content'] = message.pop(other)
  if isinstance(message.get('function_call'), Mapping) and not message.get('tool_calls'):
    message['tool_calls'] = _calls(number, message.pop('function_call'), wrap=True)
  elif 'tool_calls' in message:
    message['tool_calls'] = _calls(number, message['tool_calls'])
  role, content = message.get('role'), message.get('content')
  is_result = role != ASSISTANT and isinstance(content, Mapping)
  has_content = isinstance(content, str | list) or is_result
  is_bare_call = content is None and message.get('tool_calls')
  if not isinstance(role, str) or not (has_content or is_bare_call):
    problem = f"message {number} needs a 'role' and a 'content' of text."
    if message and not {'role', 'content'} <= message.keys():
      problem += f' Its keys are: {", ".join(message)}. RENAME_FIELDS gives them other names, '
      problem += """as in "{'message.speaker': 'role'}"."""
    raise records.BrokenRecordError(problem)
  if isinstance(content, list) and not all(isinstance(_text_of(part), str) for part in content):
    raise records.BrokenRecordError(
      f'message {number} holds an image or other media, and only text is supported.'
    )
  role = records.field_key(role)
  message['role'] = _ROLES.get(role, role)
  for name in (*_WEIGHTS, _MASKED) if message['role'] == ASSISTANT else ():
    if message.get(name, 1) not in (0, 1):
      raise records.BrokenRecordError(
        f'the {name} of message {number} must be 0 or 1, not {message[name]!r:.40}.'
      )
  if (reasoning := next((message[key] for key in _REASONING if key in message), None)) is not None:
    message = {'thinking': reasoning, **message, 'reasoning_content': reasoning}
  return message


def _from_sharegpt(number: int, message: Message) -> Message:
  speaker = records.field_key(message.pop('from'))
  if speaker == 'function_call' and 'value' in message and 'tool_calls' not in message:
    message['tool_calls'] = _calls(number, message.pop('value'), wrap=True)
  elif 'value' in message and 'content' in message:  # The log will name 'other content' as dropped.
    message['content'], message['other content'] = message.pop('value'), message['content']
  return {'role': _SHAREGPT_ROLES.get(speaker, speaker), **message}


def _calls(number: int, calls: Any, wrap: bool = False) -> list[dict[str, Any]]:
  """A message's tool calls as a list. With `wrap`, they were given as bare functions."""
  calls = parsed(calls) or []
  calls = list(map(parsed, calls if isinstance(calls, list) else [calls]))
  if not all(isinstance(call, Mapping) for call in calls):
    raise records.BrokenRecordError(f'the tool calls of message {number} must be JSON objects.')
  return [{'type': 'function', 'function': call} if wrap else dict(call) for call in calls]


def _text_of(part: Any) -> Any:
  if not isinstance(part, Mapping):
    return part
  return part.get('thinking') if part.get('text') is None else part['text']


def _with_parts_joined(message: Message) -> Message:
  if not isinstance(parts := message.get('content'), list):
    return message
  thoughts = [part for part in parts if isinstance(part, Mapping) and part.get('text') is None]
  joined = {'content': ''.join(_text_of(part) for part in parts if part not in thoughts)}
  if thoughts:
    joined |= dict.fromkeys(_REASONING[:2], ''.join(map(_text_of, thoughts)))
  return message | joined


def _with_arguments_parsed(message: Message) -> Message:
  calls = [_changed(call, 'arguments', parsed) for call in message.get('tool_calls', ())]
  return message | {'tool_calls': calls} if calls else message


def _changed(call: Any, key: str, change: Callable[[Any], Any]) -> Any:
  """A tool call with `change` applied to one key of its function, which may be nested or bare."""
  if isinstance(call.get('function'), Mapping):
    return call | {'function': _changed(call['function'], key, change)}
  return call | {key: change(call[key])} if key in call else call
