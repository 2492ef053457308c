"""A Hugging Face chat template, run in Jinja's sandbox with the inputs that transformers gives."""

import contextlib
import datetime
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

from paxml_moe import errors
from paxml_moe.data import records
from paxml_moe.data.chat import marks, messages, replies
from paxml_moe.data.chat.messages import Message
from paxml_moe.utils import nesting

_GENERATION_TAG = re.compile(r'(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})')
_CALL = {'id': 'call00001', 'type': 'function', 'function': {'name': 'f', 'arguments': '{"a": 1}'}}
_QUESTION, _ANSWER = {'role': 'user', 'content': 'a'}, {'role': 'assistant', 'content': 'b'}
_PROBES = (
  [_QUESTION, _ANSWER] * 2,
  [_QUESTION, _ANSWER | {'reasoning_content': 'c'}],
  [_QUESTION, {'role': 'assistant', 'content': '', 'tool_calls': [_CALL] * 2}],
  [
    *(_QUESTION, {'role': 'assistant', 'content': '', 'tool_calls': [_CALL]}),
    *({'role': 'tool', 'content': 'c', 'name': 'f', 'tool_call_id': _CALL['id']}, _ANSWER),
  ],
)
_SYSTEM = {'role': 'system', 'content': 'c'}
_TOOL = {'type': 'function', 'function': {'name': 'f', 'description': 'c', 'parameters': {}}}
_DROPPED = 'the chat template has dropped {}.'
_UNKNOWN_KEY = (
  'a message has the key {0!r}, which has no effect. If it says what to learn, give it a known '
  """name, as in RENAME_FIELDS="{{'message.{0}': 'loss_mask'}}"."""
)
_NO_END = (
  "the chat template writes no token after a chat's last reply, so that reply does not teach the "
  'model to stop.'
)


class Rendering(NamedTuple):
  """A chat that has been rendered and checked. Finding its replies costs more, and can wait."""

  text: str  # The chat, with `marks.SPECIAL` before each special token.
  find_replies: Callable[[], list[marks.Span]]  # Gives the ranges of `text` that have a loss.
  is_prompt: bool
  warnings: Sequence[str]  # Warnings for the log, which puts 'in N of M examples,' before each.
  spelt_out: str | None = None  # A special token whose spelling in a message stays text.


class ChatTemplate:
  """Renders chats.

  Args:
    source: The template.
    special_tokens: The spellings of the tokenizer's special tokens.
    variables: What the template can read beside a chat, such as `eos_token`.
    date: What `strftime_now` formats. With None there is no such function.
    parses_special_tokens: Whether a special token's spelling in a message becomes that token.
  """

  def __init__(
    self,
    source: str,
    special_tokens: Collection[str],
    variables: Mapping[str, str],
    date: datetime.date | None = None,
    parses_special_tokens: bool = False,
  ) -> None:
    self._template, self._reads = _compiled(source)
    self._words = frozenset(re.findall(r'\w+', source))
    self._variables = {**variables, **({'strftime_now': date.strftime} if date else {})}
    self._special, self._eos = marks.SpecialTokens(special_tokens), variables.get('eos_token')
    self._parses_special_tokens = parses_special_tokens

  def render(
    self, given: Any, variables: Mapping[str, Any], is_prompt: bool = False, continues: bool = False
  ) -> Rendering:
    """Renders a chat.

    Args:
      given: The messages.
      variables: The chat's own template variables, such as `tools` or `enable_thinking`.
      is_prompt: Whether the chat ends where a reply would begin.
      continues: Whether that reply has begun, in the last message.
    """
    chat = messages.checked(given)
    is_plain = not variables and all(map(messages.is_plain, chat))
    if not is_plain and nesting.is_too_deep([chat, variables]):
      raise records.BrokenRecordError(f'the conversation cannot be read: {nesting.TOO_DEEP}.')
    if not is_prompt and all(message['role'] != messages.ASSISTANT for message in chat):
      raise records.BrokenRecordError("no message has the role 'assistant', so none has a loss.")
    if is_plain and not continues and (quick := self._render_plain(chat, is_prompt)):
      return quick
    spelt_out: list[str] = []
    quote = functools.partial(self._quote, spelt_out)
    variables, refusals = nesting.map_strings(quote, variables), []
    for form in messages.forms(chat, self._takes_parts):
      try:
        form = nesting.map_strings(quote, form)
        rendering = self._render(form, variables, is_prompt, continues)
        if _DROPPED.format('content of the role function') in rendering.warnings:
          # The role 'function' is OpenAI's earlier name for 'tool'.
          form = [m | {'role': 'tool'} if m['role'] == 'function' else m for m in form]
          rendering = self._render(form, variables, is_prompt, continues)
        return rendering._replace(spelt_out=next(iter(spelt_out), None))
      except records.BrokenRecordError as refusal:
        refusals.append(refusal)
    raise refusals[0]

  def examples(self) -> list[str]:
    """Chats of each kind that the template takes, rendered. Raises if it takes no plain one."""
    try:
      texts = [self.render(self._in_its_form(_PROBES[0]), {}).text]
    except records.BrokenRecordError as refusal:
      raise errors.UserError(f'a plain chat cannot be rendered, as {refusal}') from None
    chats: list[Any] = [*_PROBES, [_SYSTEM, _QUESTION, _ANSWER]]
    for probe, variables in itertools.product(chats, [{}, {'tools': [_TOOL]}]):
      for chat, is_prompt in ((probe, False), (probe[:-1], True)):
        with contextlib.suppress(records.BrokenRecordError):
          texts.append(self.render(self._in_its_form(chat), variables, is_prompt).text)
    return texts

  @functools.cached_property
  def turn_ends(self) -> list[str]:
    """The special tokens with which the model hands over, to the user or to a tool."""
    ends, inside = list[str](), list[str]()
    for probe in _PROBES:
      with contextlib.suppress(records.BrokenRecordError):
        rendering = self.render(self._in_its_form(probe), {})
        for start, end in rendering.find_replies():
          for token in self._special.marked.finditer(rendering.text, start, end):
            (ends if token.end() == end else inside).append(token[1])
    return [token for token in dict.fromkeys(ends) if token not in inside]

  @functools.cached_property
  def _turn_format(self) -> replies.TurnFormat:
    render = functools.partial(self._run_with_marks, {})
    return replies.TurnFormat(render, self._in_its_form(_PROBES[0]), self._special, self._eos)

  @functools.cached_property
  def _takes_parts(self) -> bool:
    """Whether the template reads content that is a list of parts. Others fail, or print it."""
    probe = replies.with_marks(list(map(_in_parts, _PROBES[0])))[0]
    rendered = self._run_with_marks({}, probe, False)
    return bool(rendered and {0, 6} <= rendered.at.keys())

  def _in_its_form(self, probe: list[Any]) -> list[Message]:
    return list(map(_in_parts, probe)) if self._takes_parts else probe

  def _quote(self, spelt_out: list[str], text: str) -> str:
    text = marks.removed_from(text)
    if self._parses_special_tokens or not (token := self._special.first_in(text)):
      return text
    spelt_out.append(token)
    return self._special.quote(text)

  def _render_plain(self, chat: list[Message], is_prompt: bool) -> Rendering | None:
    """A shortcut for opening a file: one pass of the template, if it shows that no text is lost."""
    texts = [message['content'] for message in chat]
    joined = '\n'.join(texts)
    if self._special.first_in(joined) or marks.removed_from(joined) != joined:
      return None
    text, place = self._run({}, chat, is_prompt, has_marks=False), 0
    for part in map(str.strip, texts):
      if not part or (place := text.find(part, place)) < 0:
        return None
      place += len(part)
    warnings = [] if is_prompt else self._loss_warnings(chat, any(map(messages.has_loss, chat)))

    def find_replies() -> list[marks.Span]:
      render = functools.partial(self._run_with_marks, {})
      return replies.Trace(render, chat, text, False, self._turn_format).spans()

    return Rendering(text, list if is_prompt else find_replies, is_prompt, warnings)

  def _begun(self, chat: list[Message], variables: Mapping[str, Any]) -> str:
    """The text up to the end of the last message's content, as `continue_final_message` gives."""
    *earlier, last = chat
    if isinstance(last.get('content'), str) and not last.get('tool_calls'):
      # A space after the mark shows whether the template trims trailing whitespace.
      marked = [*earlier, last | {'content': last['content'] + marks.numbered(0) + ' '}]
      if (whole := self._run_with_marks(variables, marked, False)) and 0 in whole.at:
        begun = whole.text[: whole.at[0]]
        return begun if whole.text.startswith(' ', len(begun)) else begun.rstrip()
    raise records.BrokenRecordError(
      'the prompt ends with a message of the assistant that cannot be continued. It must be text.'
    )

  def _render(
    self, chat: list[Message], variables: Mapping[str, Any], is_prompt: bool, continues: bool
  ) -> Rendering:
    """Renders the chat, and renders it again with marks, which show where each message went."""
    opens_reply = is_prompt and not continues
    text = self._run(variables, chat, opens_reply, has_marks=False)
    render = functools.partial(self._run_with_marks, variables)
    trace = replies.Trace(render, chat, text, opens_reply, self._turn_format)

    dropped = {f'{lost.what} of the role {chat[lost.turn]["role"]}' for lost in trace.lost}
    dropped |= {name for name, value in variables.items() if value and name not in self._reads}
    unknown = {key for message in chat for key in messages.unknown_keys(message)}
    unknown -= self._words | {text.what for text in trace.texts}
    warnings = [*map(_DROPPED.format, sorted(dropped)), *map(_UNKNOWN_KEY.format, sorted(unknown))]
    warnings += [] if is_prompt else self._loss_warnings(chat, bool(trace.turns_with_loss))
    text = self._begun(chat, variables) if continues else text
    return Rendering(text, list if is_prompt else trace.spans, is_prompt, warnings)

  def _loss_warnings(self, chat: list[Message], has_loss: bool) -> list[str]:
    warnings = [
      f"a message has the role {role!r:.40}, and only 'assistant' has a loss."
      for role in sorted({message['role'] for message in chat}.difference(messages.KNOWN_ROLES))
    ]
    if not has_loss:
      warnings.append('every reply has the weight 0, so nothing is learnt.')
    return warnings if self._turn_format.closes_turns else [*warnings, _NO_END]

  def _run_with_marks(
    self, variables: Mapping[str, Any], chat: list[Message], is_prompt: bool
  ) -> marks.Marked | None:
    try:
      return marks.Marked.of(self._run(variables, chat, is_prompt, has_marks=True))
    except records.BrokenRecordError:
      return None

  def _run(
    self, variables: Mapping[str, Any], chat: list[Message], is_prompt: bool, has_marks: bool
  ) -> str:
    ours = {'messages': chat, 'add_generation_prompt': is_prompt, 'has_marks': has_marks}
    inputs = {'tools': None, 'documents': None, **self._variables, **variables, **ours}
    try:
      return self._special.mark(self._template.render(inputs))
    except Exception as error:  # A template is a program, and can fail in any way.
      raise records.BrokenRecordError(f'the chat template refused the messages: {error}') from None


@functools.lru_cache(4)
def _compiled(source: str) -> tuple[Any, set[str]]:
  """The template, and the variables that it reads."""
  import jinja2.meta
  import jinja2.sandbox

  environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=['jinja2.ext.loopcontrols']
  )
  environment.filters.update(tojson=_to_json, generation=marks.generation_block)
  environment.globals.update(raise_exception=_refuse)
  source = _GENERATION_TAG.sub(
    lambda tag: f'{tag[1]}{"endfilter" if tag[2] else "filter generation(has_marks)"}{tag[3]}',
    source,
  )
  with errors.prefixed('the chat template is not valid:', jinja2.TemplateError):
    reads = jinja2.meta.find_undeclared_variables(environment.parse(source))
    return environment.from_string(source), reads


def _in_parts(message: Message) -> Message:
  if message['role'] == 'tool' or 'tool_calls' in message:
    return message
  return message | {'content': [{'type': 'text', 'text': message['content']}]}


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
  return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(message: str) -> NoReturn:
  raise ValueError(message)
