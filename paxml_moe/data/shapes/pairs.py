"""Brings the values of a matched record to the fields that a document is made of.

Those are `input_ids`; `text`; `messages`, with the template's other inputs; or a `prompt` and a
`completion` that are strings. A preference has a chat or a pair under BOTH_ANSWERS for each answer.
"""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from paxml_moe.data import records
from paxml_moe.data.chat import messages
from paxml_moe.data.shapes import leftovers
from paxml_moe.data.shapes.table import Kind, Shape

BOTH_ANSWERS = 'both answers'
CONTINUES = 'continues'  # A field that is true if a prompt's last message begins the reply.
_TEMPLATE_INPUTS = ('tools', 'documents', 'chat_template_kwargs')
_MOST_WORDS_SHARED_BY_CHANCE = 3
_TRUE, _FALSE = ('1', '1.0', 'true', 'yes'), ('0', '0.0', 'false', 'no')

Side = Any  # A prompt or an answer: a string or a list of messages, unless the record is broken.
Exchange = tuple[Side, list[Side]]  # A prompt and its answers: none, one, or a preference's two.


def reference(chat: Any) -> list[Any]:
  """The turn of the assistant that ends a chat, with its tool calls and their results, or []."""
  roles = [message['role'] for message in messages.checked(chat)]
  if roles[-1] != messages.ASSISTANT:
    return []
  if 'user' not in roles:
    raise records.BrokenRecordError("no message has the role 'user', so there is no prompt.")
  asked = len(roles) - roles[::-1].index('user')
  return messages.parsed(chat)[roles.index(messages.ASSISTANT, asked) :]


def documents_in(
  shape: Shape, values: Mapping[str, Any], has_chat_template: bool, is_prompt: bool
) -> list[dict[str, Any]]:
  """A chat or a pair of strings for each answer. With `is_prompt`, the prompt without answers."""
  _check_label(values.get('label', True))
  if shape.kind is Kind.CHAT:
    chat = messages.parsed(values['messages'])
    answer = is_prompt and reference(chat)
    return [_with_messages(values, chat[: -len(answer)] if answer else chat)]
  values = _unwrapped(values)
  prompt, answers = exchange(shape, values)
  if leftovers.is_token_ids(prompt) and is_prompt:
    return [{'input_ids': prompt}]
  system, has_tools = values.get('system'), leftovers.is_given(values.get('tools'))
  is_text = all(isinstance(side, str) for side in (prompt, *answers))
  is_for_chat = (
    has_tools or has_chat_template and (shape.is_instruction or leftovers.is_given(system))
  )
  # A preference pair with no prompt field takes the common prefix of its two answers as the prompt.
  # That may end mid-sentence, so it is not put through the chat template.
  is_implied = shape.kind is Kind.PREFERENCE and not any(
    leftovers.is_given(values.get(role)) for role in ('prompt', 'input')
  )
  if is_text and (is_implied or not is_for_chat):
    is_closed = shape.is_instruction and not is_implied
    prompt = f'{system}\n\n' * leftovers.is_given(system) + prompt + '\n\n' * is_closed
    if is_prompt:
      return [_template_inputs(values) | {'text': prompt}]
    return [_template_inputs(values) | {'prompt': prompt, 'completion': text} for text in answers]

  earlier = _as_messages(prompt, 'user')
  if is_prompt:
    continues = messages.checked(earlier)[-1]['role'] == messages.ASSISTANT
    return [_with_messages(values, earlier) | {CONTINUES: continues}]
  replies = [_as_messages(answer, messages.ASSISTANT) for answer in answers]
  for reply in replies:
    if all(message['role'] != messages.ASSISTANT for message in messages.checked(reply)):
      raise records.BrokenRecordError("no message of an answer has the role 'assistant'.")
  earlier = [{'weight': 0, **m} if isinstance(m, Mapping) else m for m in earlier]
  return [_with_messages(values, earlier + reply) for reply in replies]


def exchange(shape: Shape, values: Mapping[str, Any]) -> Exchange:
  """The prompt and the answers. What both answers begin with may be the prompt."""
  prompt, answers = decoded(shape, values)
  if leftovers.is_given(values.get('input')) or leftovers.is_given(values.get('history')):
    prompt = _with_context(prompt, values.get('input'), messages.parsed(values.get('history')))
  if ends_with_an_answer(prompt, answers):
    prompt = prompt[:-1]
  if shape.kind is not Kind.PREFERENCE:
    return prompt, answers
  if all(isinstance(answer, list) for answer in answers):
    return _among_chats(prompt, *answers)
  if leftovers.is_given(prompt) or not all(isinstance(answer, str) for answer in answers):
    return _required(prompt), answers
  shared = os.path.commonprefix(answers)
  # Cut the common prefix at its last space, if any, so that each answer starts with a whole word.
  length = max(shared.rfind(' '), 0)
  if prompt == '' and len(shared.split()) <= _MOST_WORDS_SHARED_BY_CHANCE:
    _required(prompt)
  _required(shared if length or not shared.isascii() or re.search(r'[^\w ]', shared) else None)
  return shared[:length], [answer[length:] for answer in answers]


def ends_with_an_answer(prompt: Side, answers: Sequence[Side]) -> bool:
  """Whether a prompt of messages is a whole chat, whose last reply is also given as an answer."""
  if not answers or not messages.is_chat(prompt) or len(prompt) < 2:
    return False
  replies = (_said(_as_messages(answer, messages.ASSISTANT)) for answer in answers)
  return _is_reply(prompt[-1:]) and _said(prompt[-1:]) in replies


def decoded(shape: Shape, values: Mapping[str, Any]) -> Exchange:
  """Each side as text or messages. Tables, and some data sets, store messages as strings."""
  prompt = _side(values.get('prompt'))
  prompt = messages.from_string(prompt) or prompt

  def answer(value: Any) -> Side:
    chat = messages.from_string(value, alone=isinstance(prompt, list))
    # The answer to a plain-text prompt may be JSON that only looks like chat messages. Parse it as
    # messages only if it starts with an assistant's message, or repeats the prompt.
    is_text = isinstance(prompt, str) and prompt
    is_chat = chat and (not is_text or _is_reply(chat) or _includes(chat, prompt))
    return chat if is_chat else _side(value)

  return prompt, [answer(values[role]) for role in shape.kind.value[1:]]


def unused_template_inputs(found: Mapping[str, Any]) -> list[str]:
  """The fields that only a chat template would read, if the document `found` is plain text."""
  names = () if 'messages' in found else _TEMPLATE_INPUTS
  return [name for name in names if leftovers.is_given(found.get(name))]


def is_negative(label: Any) -> bool | None:
  """Whether a label marks an answer to avoid, or None if it is neither true nor false."""
  text = str(label).strip().lower()
  return True if text in _FALSE else False if text in (*_TRUE, '') else None


def _check_label(label: Any) -> None:
  if negative := is_negative(label):
    raise records.BrokenRecordError(
      'its label is false, so its answer is one to avoid. Keep only the records to learn.'
    )
  if negative is None:
    raise records.BrokenRecordError(
      f'its label is {label!r:.40}, and must be true or false, for whether the answer is good. If '
      """it means something else, set RENAME_FIELDS="{'label': None}"."""
    )


def _unwrapped(values: Mapping[str, Any]) -> Mapping[str, Any]:
  """OpenAI's `input` is an object with the messages and the tools."""
  given = messages.parsed(values.get('prompt'))
  if not isinstance(given, Mapping) or not messages.is_chat(given.get('messages')):
    return values
  if others := given.keys() - {'messages', 'tools', 'parallel_tool_calls'}:
    raise records.BrokenRecordError(f"the prompt's {min(others)!r} has no meaning. Remove it.")
  tools = given.get('tools') or values.get('tools')
  return {**values, 'prompt': given['messages'], 'tools': tools}


def _side(value: Any) -> Side:
  """An answer such as 4 may have been stored as a number, and one message without a list."""
  if isinstance(value, int | float):
    return str(value).lower() if isinstance(value, bool) else str(value)
  return [value] if isinstance(value, Mapping) and messages.is_chat([value]) else value


def _is_reply(chat: list[Any]) -> bool:
  return messages.checked(chat)[0]['role'] == messages.ASSISTANT


def _includes(chat: list[Any], prompt: Side) -> bool:
  """Whether a chat already has the prompt: as its first messages, or as one user's words."""
  if isinstance(prompt, list):
    return _said(chat[: len(prompt)]) == _said(prompt)
  asked = (''.join(leftovers.strings(text)) for role, text, _ in _said(chat) if role == 'user')
  return isinstance(prompt, str) and any(prompt.strip() in text for text in asked)


def _said(chat: list[Any]) -> list[tuple[str, Any, Any]]:
  """The role, the content and the tool calls of each message."""
  return [(m['role'], m.get('content'), m.get('tool_calls')) for m in messages.checked(chat)]


def _among_chats(prompt: Side, chosen: list[Any], rejected: list[Any]) -> Exchange:
  first, other = messages.checked(chosen), messages.checked(rejected)
  if leftovers.is_given(prompt):
    opens = not _is_reply(chosen)
    if not (opens and _includes(chosen, prompt)):
      if opens and not isinstance(prompt, list):
        raise records.BrokenRecordError(
          'the answers begin with a prompt of their own, which is not the one beside them. To '
          'read theirs, give that field the name None in RENAME_FIELDS.'
        )
      return prompt, [chosen, rejected]
  # The messages that both chats start with become the prompt, but each keeps its last message.
  most = min(len(first), len(other)) - 1
  length = next((place for place in range(most) if first[place] != other[place]), most)
  _required([message for message in first[:length] if message['role'] != 'system'])
  return chosen[:length], [chosen[length:], rejected[length:]]


def _required(prompt: Side) -> Side:
  if not leftovers.is_given(prompt):
    raise records.BrokenRecordError(
      'the answers have no prompt: no field holds one, and they do not begin alike. If a field '
      "does, call it 'prompt' with RENAME_FIELDS."
    )
  return prompt


def _with_context(instruction: Side, context: Any, history: Any) -> Side:
  """Alpaca's prompt: the earlier turns, then the instruction and its input as one message."""
  if isinstance(context, list) and all(isinstance(choice, str) for choice in context):
    context = '\n'.join(context)
  parts = [_side(part) for part in (instruction, context) if leftovers.is_given(part)]
  if not all(isinstance(part, str) for part in parts):
    raise records.BrokenRecordError(
      'an instruction and its input must be strings. A table from pandas needs '
      "to_json(orient='records')."
    )
  prompt = '\n\n'.join(parts)
  if not leftovers.is_given(history):
    return prompt
  if not isinstance(history, list) or any(
    type(pair) is not list or len(pair) != 2 for pair in history
  ):
    raise records.BrokenRecordError('history must be a list of [instruction, output] pairs.')
  texts, roles = [*itertools.chain(*history), prompt], ('user', messages.ASSISTANT)
  return [{'role': roles[n % 2], 'content': text, 'weight': 1} for n, text in enumerate(texts)]


def _as_messages(side: Side, role: str) -> list[Any]:
  return side if isinstance(side, list) else [{'role': role, 'content': side}]


def _template_inputs(values: Mapping[str, Any]) -> dict[str, Any]:
  return {name: values[name] for name in _TEMPLATE_INPUTS if name in values}


def _with_messages(values: Mapping[str, Any], chat: Any) -> dict[str, Any]:
  if leftovers.is_given(system := values.get('system')):
    first = messages.checked(chat)[0]
    if first['role'] != 'system':
      chat = [{'role': 'system', 'content': system}, *chat]
    elif first['content'] != system:
      raise records.BrokenRecordError(
        'the system field and the first message are two different system prompts. To read the '
        """message alone, set RENAME_FIELDS="{'system': None}"."""
      )
  return _template_inputs(values) | {'messages': chat}
