"""The functions that a rollout may call, and the tokens in which their results come back."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from paxml_moe import errors
from paxml_moe.data import chat, documents
from paxml_moe.data.chat.messages import Message
from paxml_moe.data.tokenizers import Tokenizer
from paxml_moe.rl import functions
from paxml_moe.utils.daemon_pool import DaemonPool

_log = logging.getLogger(__name__)
_CALLS_AT_ONCE = 64


@dataclasses.dataclass(frozen=True)
class Toolbox:
  """Tools, which are imported on first use.

  Attributes:
    tools: A function, its name as `file.py:name`, or a list of those.
    seconds: How long one call may take.
  """

  tools: Any
  seconds: float = 30.0

  def __post_init__(self) -> None:
    errors.check_range('TOOL_SECONDS', self.seconds, above=0, at_most=errors.MAX_INT32)

  @functools.cached_property
  def schemas(self) -> list[dict[str, Any]]:
    """The JSON schemas for a chat template, from the functions' type hints and docstrings."""
    # transformers is slow to import.
    from transformers.utils.chat_template_utils import get_json_schema

    tools = self._functions.values()
    try:
      return list(map(get_json_schema, tools))
    except Exception as error:  # The errors of `get_json_schema` have no common base class.
      raise errors.UserError(f'TOOLS need type hints and a docstring with Args: {error}') from None

  def has(self, name: str) -> bool:
    return name in self._functions

  def check(self, tokenizer: Tokenizer, fields: Mapping[str, Any]) -> None:
    """Checks that a call, as the chat template writes it, is parsed, and that its result shows."""
    result = {'role': 'tool', 'name': next(iter(self._functions)), 'content': 'a result'}
    stand_in = {**fields, 'tools': self.schemas}
    call, opening = _split_after_calls(tokenizer, stand_in, [result])
    ids, in_reply = tokenizer.encode_chat(call)
    reply = tokenizer.parse_reply(ids[in_reply], ids[~in_reply], self.schemas)
    if [_function_of(call)['name'] for call in reply.get('tool_calls', ())] != [result['name']]:
      raise errors.UserError(
        f'TOOLS: the chat template writes a call as {tokenizer.spell(ids[in_reply])!r}, which is '
        "not parsed as one. Give the tokenizer a response_template, as TRL's add_response_schema "
        'and then save_pretrained do.'
      )
    if result['content'] not in opening.text:
      raise errors.UserError('TOOLS: the chat template leaves out the results of tools.')
    if result['name'] not in documents.render(stand_in, tokenizer, 'prompt').text:
      _log.warning('The chat template does not name the TOOLS in a prompt.')

  def answer(self, replies: Sequence[Message]) -> list[tuple[list[Message], bool]]:
    """For each reply, the results of its calls, and whether the last of them is a failure.

    Replies are answered concurrently. The calls of one reply run in order, until one fails.
    """
    pool = DaemonPool(_CALLS_AT_ONCE, 'tools')
    try:
      answers = [pool.submit(functools.partial(self._answer, reply)) for reply in replies]
      return [answer.result() for answer in answers]
    finally:
      pool.close()

  def _answer(self, reply: Message) -> tuple[list[Message], bool]:
    results = []
    for call in map(_function_of, reply['tool_calls']):
      name, has_failed = call['name'], False
      try:
        text = str(functions.call_within(self.seconds, functools.partial(self._call, call)))
      except BaseException as error:  # Generated code that a tool runs may call sys.exit().
        text, has_failed = str({'error': f'{type(error).__name__}: {error}'}), True
      text = text.encode(errors='replace').decode()  # A tokenizer refuses lone surrogates.
      results.append({'role': 'tool', 'name': name, 'content': text})
      if has_failed:
        return results, True
    return results, False

  def _call(self, call: Mapping[str, Any]) -> Any:
    if not self.has(call['name']):
      raise ValueError(f'There is no tool {call["name"]}.')
    return self._functions[call['name']](**call['arguments'])

  @functools.cached_property
  def _functions(self) -> dict[str, Callable[..., Any]]:
    found = functions.imported('TOOLS', self.tools)
    if len(dict(found)) < len(found):
      raise errors.UserError('Two of the TOOLS have the same name.')
    return dict(found)


def result_ids(
  tokenizer: Tokenizer, fields: Mapping[str, Any], results: Sequence[Message]
) -> np.ndarray:
  """The tokens after a reply that calls tools: their results, and the next reply's opening.

  `fields` are those of the prompt's chat, with the template's variables.
  """
  return tokenizer.encode_chat(_split_after_calls(tokenizer, fields, results)[1])[0]


def _split_after_calls(
  tokenizer: Tokenizer, fields: Mapping[str, Any], results: Sequence[Message]
) -> tuple[chat.Rendering, chat.Rendering]:
  """Renders a stand-in chat with these results, and splits it after the reply that calls for them.

  The real chat is not rendered again, because a template may rewrite or drop what was sampled.
  """
  results = [result | {'tool_call_id': f'call{at:05d}'} for at, result in enumerate(results)]
  calls = [
    {'id': result['tool_call_id'], 'type': 'function', 'function': function}
    for result in results
    for function in [{'name': result['name'], 'arguments': '{}'}]
  ]
  reply = {'role': 'assistant', 'content': '', 'tool_calls': calls}
  stand_in = {name: fields.get(name) for name in ('tools', 'chat_template_kwargs')}
  stand_in['messages'] = [{'role': 'user', 'content': 'a'}, reply, *results]
  with errors.prefixed('TOOLS:'):
    closed, opened = (documents.render(stand_in, tokenizer, use) for use in ('learn', 'prompt'))
  spans = closed.find_replies()[:1]
  if not spans or not opened.text.startswith(head := closed.text[: spans[0][1]]):
    raise errors.UserError('TOOLS: the chat template does not show where a tool call ends.')
  tail = opened._replace(text=opened.text[len(head) :])
  return closed._replace(text=head, find_replies=lambda: spans), tail


def _function_of(call: Mapping[str, Any]) -> Mapping[str, Any]:
  return call.get('function', call)
