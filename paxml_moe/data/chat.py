"""Renders conversations with a tokenizer's Jinja template, and finds the replies in the result."""

import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from paxml_moe import errors
from paxml_moe.data import records
from paxml_moe.system import nesting

# Unicode sets these code points aside for a program's own use; they are removed from its input.
SPECIAL = '\ufdd0'  # Before a special token that the template wrote.
_QUOTED = '\ufdd1'  # Before the spelling of one that a message holds, which stays text.
_REPLY_EDGE = '\ufdd2'
_MARKS = re.compile(f'[{SPECIAL}{_QUOTED}{_REPLY_EDGE}]')
_GENERATION_TAG = re.compile(r'(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})')


class Conversation(NamedTuple):
  """A rendered conversation, with `SPECIAL` before each special token."""

  text: str
  replies: Sequence[tuple[int, int]] = ()  # The ranges of `text` that the assistant wrote.


class ChatTemplate:
  """A Hugging Face chat template, run in Jinja's sandbox."""

  def __init__(
    self, source: str, special_tokens: Collection[str], variables: Mapping[str, str]
  ) -> None:
    import jinja2.sandbox

    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
      trim_blocks=True, lstrip_blocks=True, extensions=['jinja2.ext.loopcontrols']
    )
    environment.filters['tojson'] = lambda value, **options: json.dumps(
      value, **{'ensure_ascii': False} | options
    )
    environment.filters['reply'] = lambda text: f'{_REPLY_EDGE}{text}{_REPLY_EDGE}'
    # Templates fall back on a fixed date without `strftime_now`, so a resumed run sees the same.
    environment.globals.update(variables, raise_exception=_refuse)
    source, self._marks_replies = _GENERATION_TAG.subn(
      lambda tag: f'{tag[1]}{"endfilter" if tag[2] else "filter reply"}{tag[3]}', source
    )
    try:
      self._template = environment.from_string(source)
    except jinja2.TemplateError as error:
      raise errors.UserError(f"the tokenizer's chat template is not valid: {error}") from None
    spellings = '|'.join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or '(?!)'
    self._special = re.compile(f'({_QUOTED}?)({spellings})')
    self._through_special = re.compile(f'.*?{SPECIAL}(?:{spellings})', re.DOTALL)

  def prompt(self, messages: Any, tools: Any = None) -> Conversation:
    """The conversation, followed by the opening of the assistant's next reply."""
    text = self._render(*self._quoted(messages, tools), is_prompt=True)
    return Conversation(text.replace(_REPLY_EDGE, ''))

  def conversation(self, messages: Any, tools: Any = None) -> Conversation:
    """The whole conversation. Each reply includes the token that ends its turn."""
    messages, tools = self._quoted(messages, tools)
    turns = [turn for turn, message in enumerate(messages) if message['role'] == 'assistant']
    if not turns:
      raise records.BrokenRecordError("no message has the role 'assistant', so none has a loss.")
    text = self._render(messages, tools)
    if not self._marks_replies:
      return Conversation(text, [self._find_reply(text, messages, tools, turn) for turn in turns])
    edges = [edge.start() - count for count, edge in enumerate(re.finditer(_REPLY_EDGE, text))]
    replies = list(zip(edges[::2], edges[1::2], strict=True))
    return Conversation(text.replace(_REPLY_EDGE, ''), replies)

  def _find_reply(self, text: str, messages: list[Any], tools: Any, turn: int) -> tuple[int, int]:
    """What changes when the reply is replaced. Many templates rewrite earlier turns, so the
    rendering of a conversation's beginning need not begin the rendering of the whole."""
    blanked = [*messages[:turn], {'role': 'assistant', 'content': _REPLY_EDGE}]
    before, found, after = self._render(blanked + messages[turn + 1 :], tools).partition(
      _REPLY_EDGE
    )
    if not found:
      raise errors.UserError("the tokenizer's chat template leaves out the assistant's replies.")
    start = _shared_length(text, before)
    end = len(text) - _shared_length(text[start:][::-1], after[::-1])
    closing = self._render(blanked, tools).partition(_REPLY_EDGE)[2]
    if through_special := self._through_special.match(closing):
      closing = through_special[0]
    return start, end + _shared_length(text[end:], closing)

  def _render(self, messages: list[Any], tools: Any, is_prompt: bool = False) -> str:
    try:
      text = self._template.render(messages=messages, tools=tools, add_generation_prompt=is_prompt)
    except Exception as error:  # A template is a program, and can fail in any way.
      raise records.BrokenRecordError(f'the chat template refused the messages: {error}') from None
    text = self._special.sub(lambda match: match[2] if match[1] else SPECIAL + match[2], text)
    return text.replace(_QUOTED, '')

  def _quoted(self, messages: Any, tools: Any) -> tuple[list[Any], Any]:
    if nesting.is_too_deep([messages, tools]):
      raise records.BrokenRecordError(f'the conversation cannot be read: {nesting.TOO_DEEP}.')
    return self._quote(_checked(messages)), self._quote(tools)

  def _quote(self, value: Any) -> Any:
    if isinstance(value, str):
      return self._special.sub(rf'{_QUOTED}\2', _MARKS.sub('', value))
    if isinstance(value, Mapping):
      # Tables give every message every key, with nulls.
      return {key: self._quote(item) for key, item in value.items() if item is not None}
    return [self._quote(item) for item in value] if isinstance(value, list) else value


def _refuse(message: str) -> NoReturn:
  raise ValueError(message)


def _shared_length(text: str, prefix: str) -> int:
  return len(prefix) if text.startswith(prefix) else len(os.path.commonprefix([text, prefix]))


def _checked(messages: Any) -> list[dict[str, Any]]:
  if not isinstance(messages, list) or not messages:
    raise records.BrokenRecordError('messages must be a list of objects with role and content.')
  return [_checked_message(number, message) for number, message in enumerate(messages, 1)]


def _checked_message(number: int, given: Any) -> dict[str, Any]:
  items = given.items() if isinstance(given, Mapping) else ()
  message = {records.field_key(key): value for key, value in items}
  role, content = message.get('role'), message.get('content')
  if content is None and message.get('tool_calls'):
    content = ''
  if isinstance(content, list):
    texts: list[Any] = [part.get('text') if isinstance(part, Mapping) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
      raise records.BrokenRecordError(
        f'message {number} holds an image or other media, and only text is supported.'
      )
    content = ''.join(texts)
  if not isinstance(role, str) or not isinstance(content, str):
    raise records.BrokenRecordError(f"message {number} needs a 'role' and a 'content' of text.")
  return message | {'role': records.field_key(role), 'content': content}
