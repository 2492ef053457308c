"""Finds the spans of a rendered chat that the assistant wrote, which are those with a loss.

The usual way is to render the chat up to each reply and measure that prefix. It fails for templates
that rewrite earlier turns, such as by dropping their reasoning. So the two renderings are aligned
at the last marker character (see `marks`) that both contain, and compared only from there.
"""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from paxml_moe.data import records
from paxml_moe.data.chat import marks, messages
from paxml_moe.data.chat.marks import Span
from paxml_moe.data.chat.messages import Message

# Applies the chat template to (messages, add_generation_prompt), and locates the marker characters
# in the result. Returns None if the template rejects the messages.
Render = Callable[[list[Message], bool], marks.Marked | None]
_STAND_IN = -3  # The number of the mark that is rendered as a placeholder for a reply.


class Text(NamedTuple):
  """One text of a message. Text n of a chat lies between the marks 2n and 2n + 1."""

  turn: int
  what: str  # The part of the message: 'content', 'reasoning', 'tool_calls', or another key.
  lead: str  # The part of this text that precedes its opening mark, such as a <think> tag.


class TurnFormat:
  """How a template opens and closes the assistant's turns. `probe` is two questions and answers.

  Attributes:
    stops: Matches the special tokens that stop a reply of plain text.
    closes_turns: Whether a reply has such a token of its own, or ends where the next turn opens.
  """

  def __init__(
    self, render: Render, probe: list[Message], special: marks.SpecialTokens, eos: str | None
  ) -> None:
    probe = with_marks(probe)[0]
    self.has_generation_prompt = render(probe[:1], True) != render(probe[:1], False)
    self.special, self.stops, self.closes_turns = special, re.compile('(?!)'), True
    if not (whole := render(probe, False)) or not {3, 4, 5, 6, 7} <= whole.at.keys():
      return
    at, find = whole.at, special.marked.findall
    gap, opening, ending = whole.text[at[3] : at[4]], whole.text[at[5] : at[6]], whole.text[at[7] :]
    # End-of-turn tokens are those that follow a reply both in the middle and at the end of a chat.
    # They cannot be found this way if the template always appends a generation prompt.
    closers = [] if ending == opening else find(ending[: special.shared_length(gap, 0, ending)])
    stops = [eos] if eos in closers else closers[-1:] or find(gap)[:1] + find(ending)[:1]
    pattern = '|'.join(re.escape(f'{marks.SPECIAL}{stop}') for stop in stops)
    self.stops = re.compile(pattern or '(?!)')
    self.closes_turns = bool(find(ending) or not find(gap))


def with_marks(chat: list[Message], skip: Collection[int] = ()) -> tuple[list[Message], list[Text]]:
  """The chat with marks around each text, except in the turns to `skip`, and those texts."""
  texts: list[Text] = []

  def enclose(turn: int, what: str, text: str) -> str:
    enclosed, lead = marks.enclose(text, 2 * len(texts))
    texts.append(Text(turn, what, lead))
    return enclosed

  return [
    message if turn in skip else messages.map_texts(message, functools.partial(enclose, turn))
    for turn, message in enumerate(chat)
  ], texts


class Trace:
  """Where each text of `chat` went in `text`, which is `render(chat, opens_reply)`.

  Attributes:
    texts: The texts of every message in which marks do not change what the template renders.
    lost: Those of `texts` that the template left out, wholly or in part.
  """

  def __init__(
    self, render: Render, chat: list[Message], text: str, opens_reply: bool, turn_format: TurnFormat
  ) -> None:
    self._render, self._turn_format, self._special = render, turn_format, turn_format.special

    def trial(skip: Collection[int]) -> tuple[list[Message], list[Text], marks.Marked] | None:
      marked, texts = with_marks(chat, skip)
      whole = render(marked, opens_reply)
      return (marked, texts, whole) if whole and whole.text == text else None

    # If marker characters change what the template renders, keep them only in the messages where
    # they change nothing, which are found by trying one message at a time.
    if not (found := trial(())):
      found, unmarked = (chat, [], marks.Marked(text, {})), set(range(len(chat)))
      for turn in range(len(chat)):
        if better := trial(unmarked - {turn}):
          found, unmarked = better, unmarked - {turn}
    self._chat, self.texts, (self._text, self._at, self._tagged) = found
    self.lost = [t for n, t in enumerate(self.texts) if not {2 * n, 2 * n + 1} <= self._at.keys()]
    # (message index, its marker numbers), in the order of the rendered text. A reply appears twice
    # if the template writes a tool's result in the middle of it.
    self._runs = [(turn, list(run)) for turn, run in itertools.groupby(self._at, self._turn_of)]

  @functools.cached_property
  def turns_with_loss(self) -> list[int]:
    """The replies to learn that the template wrote. Raises if it left out too much of them."""
    turns = [turn for turn, message in enumerate(self._chat) if messages.has_loss(message)]
    shown = [self.texts[mark // 2] for mark in self._at]
    spoken = {text.turn for text in shown if text.what != 'reasoning'}
    for turn, what, _ in self.lost:
      if what == 'tool_calls' and turn in turns and turn not in spoken:
        raise records.BrokenRecordError(
          f'the chat template leaves out the tool calls of message {turn + 1}, so an empty reply '
          'would be learnt. Use a CHAT_TEMPLATE that has tools.'
        )
    absent = {text.turn for text in self.lost} - {text.turn for text in shown}
    if turns and absent.issuperset(turns):
      raise records.BrokenRecordError(
        "the chat template leaves out the assistant's replies. It may want each content as a list "
        'of parts.'
      )
    return [turn for turn in turns if turn not in absent]

  def spans(self) -> list[Span]:
    """Each reply's ranges, from the end of the generation prompt through its end-of-turn token."""
    return [span for turn in self.turns_with_loss for span in self._spans(turn)]

  def _spans(self, turn: int) -> list[Span]:
    found = [(start, end) for start, end in self._stretches(turn) if start < end]
    own = [at for mark, at in self._at.items() if self._turn_of(mark) == turn]
    if not self._tagged or all(any(a <= at <= b for a, b in self._tagged) for at in own):
      return found
    # The parts of a reply that the template leaves outside its {% generation %} tags get no loss.
    pairs = itertools.product(found, self._tagged)
    return [(max(a, c), min(b, d)) for (a, b), (c, d) in pairs if max(a, c) < min(b, d)]

  def _turn_of(self, mark: int) -> int:
    return self.texts[mark // 2].turn

  def _stretches(self, turn: int) -> Iterator[Span]:
    own = [place for place, (speaker, _) in enumerate(self._runs) if speaker == turn]
    if not own and (start := self._after_prompt(turn)) is not None:  # The reply is empty.
      later = [run[0] for speaker, run in self._runs if speaker > turn]
      yield start, self._end(turn, None, start, self._at[later[0]] if later else len(self._text))
    for place in own:
      run, following = self._runs[place][1], self._runs[place + 1 :]
      start, lead = self._at[run[0]], self.texts[run[0] // 2].lead
      start -= len(lead) if place != own[0] and self._text.endswith(lead, 0, start) else 0
      if place == own[0] and (prompted := self._after_prompt(turn)) is not None:
        others_end = self._at[self._runs[place - 1][1][-1]] if place else 0
        start = min(start, max(prompted, others_end))
      bound = self._at[following[0][1][0]] if following else len(self._text)
      yield start, self._end(turn, run[-1], self._at[run[-1]], bound)

  def _after_prompt(self, turn: int) -> int | None:
    """The offset at which the generation prompt for this turn ends, if it can be rendered."""
    earlier = self._chat[:turn]
    prompt = self._render(earlier, True) if self._turn_format.has_generation_prompt else None
    if prompt is None:  # With no generation prompt, use all that precedes a placeholder reply.
      stand_in = {'role': messages.ASSISTANT, 'content': marks.numbered(_STAND_IN)}
      prompt = self._render([*earlier, stand_in], False)
      if not prompt or _STAND_IN not in prompt.at:
        return None
    end = prompt.at.get(_STAND_IN, len(prompt.text))
    shared = [(self._at[m], at) for m, at in prompt.at.items() if m in self._at and at <= end]
    ours, theirs = shared[-1] if shared else (0, 0)
    return ours + self._special.shared_length(self._text, ours, prompt.text[theirs:end])

  def _end(self, turn: int, mark: int | None, start: int, bound: int) -> int:
    """Where the turn stops, between its last `mark`, at `start`, and the next message's text."""
    text, turn_format, tokens = self._text, self._turn_format, self._special.marked
    stop = turn_format.stops.search(text, start, bound)
    if stop and not self._chat[turn].get('tool_calls'):
      return stop.end()
    # A tool call may contain special tokens, and may end with a different token than a reply of
    # text does. Find the call's ending by rendering the chat with this message last.
    as_last = self._render(self._chat[: turn + 1], False) if mark is not None else None
    ending = as_last.text[as_last.at[mark] :] if as_last and mark in as_last.at else ''
    end = min(bound, start + self._special.shared_length(text, start, ending))
    if stop and (stop.end() <= end or not ending):
      return stop.end()
    own_tokens = list(tokens.finditer(text, start, end))
    if own_tokens and turn_format.closes_turns and end - start >= len(ending.rstrip()):
      return own_tokens[-1].end()
    following = tokens.search(text, end, bound)
    return following.end() if following else end
