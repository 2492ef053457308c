"""Parses a sampled reply into a message, with transformers' `parse_response`.

A tokenizer_config.json's `response_template` describes the model's replies. Most have none, and
get a default that knows `<think>` tags, and tool calls written as JSON in `<tool_call>` tags.
"""

import re
from collections.abc import Callable
from typing import Any

from paxml_moe import errors
from paxml_moe.data import chat
from paxml_moe.data.chat import messages
from paxml_moe.utils import nesting

_OPEN, _CLOSE = '<think>', '</think>'
_DEFAULT_FIELDS: dict[str, dict[str, Any]] = {
  _OPEN: {'reasoning_content': {'open': _OPEN, 'close_pattern': rf'{_CLOSE}\s*'}},
  '<tool_call>': {
    'tool_calls': {
      'open_pattern': r'\s*<tool_call>',
      'close_pattern': r'</tool_call>\s*',
      'repeats': True,
      'content': 'json',
      'transform': {'type': 'function', 'function': '{content}'},
    }
  },
}
# A Unicode noncharacter, inserted into a special token's spelling to mark it as plain text.
_BREAK = '\ufdd1'


class ReplyParser:
  """Reads texts in which only real special tokens are spelt unbroken: see `escaped`.

  Args:
    template: The tokenizer's `response_template`, if it has one.
    special: The tokenizer's special tokens.
    knows: Whether the vocabulary or the chat template has a given tag.
  """

  def __init__(
    self, template: Any, special: chat.SpecialTokens, knows: Callable[[str], bool]
  ) -> None:
    self._template, self._pattern = template, f'(?:{special.pattern})'
    self._fields = {
      name: field
      for tag, fields in _DEFAULT_FIELDS.items()
      for name, field in fields.items()
      if knows(tag)
    }

  def escaped(self, text: str) -> str:
    """Plain text, in which the spelling of a special token can no longer match a delimiter."""
    return re.sub(self._pattern, lambda match: _BREAK.join(match[0]), text)

  def plain(self, text: str) -> str:
    """The text with a newline in place of each run of special tokens, and none at its ends."""
    return '\n'.join(filter(None, re.split(self._pattern, text))).replace(_BREAK, '')

  def message(self, text: str, prompt: str, tools: Any) -> dict[str, Any]:
    """The parsed message. A reply that is malformed, such as a cut-off call, is all content."""
    template = self._template
    if template is None:
      # Some chat templates open the reasoning themselves, at the end of the prompt.
      is_open = prompt.rstrip().endswith(_OPEN) or (_CLOSE in text and _OPEN not in text)
      prompt = _OPEN if is_open and 'reasoning_content' in self._fields else ''
      if self._fields and (prompt or any(tag in text for tag in _DEFAULT_FIELDS)):
        ending = {'close_pattern': rf'\s*(?!{_OPEN}|<tool_call>){self._pattern}\Z'}
        template = {'start_anchor_pattern': '(?!)', 'fields': self._fields | {'content': ending}}
    parsed = _parsed(text, template, prompt, tools) if template else None
    found = {'content': text} if parsed is None else parsed
    return {'role': messages.ASSISTANT, 'content': ''} | nesting.map_strings(self.plain, found)


def _parsed(text: str, template: Any, prompt: str, tools: Any) -> dict[str, Any] | None:
  from transformers.utils.chat_parsing import ResponseParser  # transformers is slow to import.

  try:
    ResponseParser(template, prefix='')
  except (ValueError, TypeError) as error:
    raise errors.UserError(f"The tokenizer's response_template is not valid: {error}") from None
  try:
    parser = ResponseParser(template, prefix=prompt, tools=tools)
    parser.feed(text)
    message = parser.finalize()[0]
    for call in message.get('tool_calls', ()):
      function = call.get('function', call)
      function['arguments'] = function.get('arguments') or {}
      if not isinstance(function['name'], str):
        return None
    return message
  except (ValueError, TypeError, AttributeError, KeyError, RecursionError):
    return None
