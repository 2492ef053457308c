"""Marker characters that are put into messages before a chat template renders them.

Where they come out shows which part of the rendered text each message became, and which special
tokens the template wrote itself. They are Unicode noncharacters, and are removed from all input.
"""

import os
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

Span = tuple[int, int]

SPECIAL = '\ufdd0'  # Put before a real special token. An unmarked spelling is encoded as text.
_QUOTED = '\ufdd1'  # Put before a special token's spelling in a message, which must stay text.
_TAG_OPENS, _TAG_CLOSES = -1, -2  # The numbers of the marks around a {% generation %} block.
_NUMBERED = re.compile('\ufdd2(-?\\d+)\ufdd3')
_ANY = re.compile('[\ufdd0-\ufdd3]')
# Marker characters go after a message's leading whitespace and tags, and before its trailing ones,
# because chat templates trim a message and test if it starts with <think> or ends in /no_think.
_LEADING = re.compile(rf'(?:\s|{_QUOTED}?(?:<[^<>]{{1,40}}>|\[[^][]{{1,40}}\]))*')
_TRAILING_REVERSED = re.compile(rf'(?:\s|(?:>[^<>]{{1,40}}<|\][^][]{{1,40}}\[){_QUOTED}?|\w+/)*')


class SpecialTokens:
  """The spellings of a tokenizer's special tokens."""

  def __init__(self, spellings: Collection[str]) -> None:
    # Look ahead two characters, so that the regex does not try a thousand tokens at every '<'.
    openings = '|'.join(sorted({re.escape(spelling[:2]) for spelling in spellings})) or '(?!)'
    longest_first = '|'.join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    self.pattern = pattern = f'(?={openings})(?:{longest_first})'
    self._firsts = {spelling[0] for spelling in spellings}
    self._plain = re.compile(longest_first if len(spellings) in range(1, 30) else pattern)
    self.marked = re.compile(f'{SPECIAL}({pattern})')
    self._units = re.compile(rf'{self.marked.pattern}|<[^<>\s]*>|\w+|.', re.DOTALL)

  def first_in(self, text: str) -> str | None:
    match = self._plain.search(text) if any(first in text for first in self._firsts) else None
    return match[0] if match else None

  def quote(self, text: str) -> str:
    """Keeps `mark` from taking the spellings in this text for tokens."""
    return self._plain.sub(lambda match: _QUOTED + match[0], text)

  def mark(self, text: str) -> str:
    """Puts `SPECIAL` before each spelling that is not quoted."""
    text = self._plain.sub(lambda match: SPECIAL + match[0], text)
    # A chat template that uses `repr` or ASCII-only JSON writes `_QUOTED` as a backslash escape.
    for quoted in (_QUOTED, ascii(_QUOTED).strip("'")):
      text = text.replace(quoted + SPECIAL, '')
    return text.replace(_QUOTED, '')

  def shared_length(self, text: str, start: int, prefix: str) -> int:
    """How much of `prefix` stands in `text` at `start`, in whole tokens, tags and words."""
    if text.startswith(prefix, start):
      return len(prefix)
    shared = len(os.path.commonprefix([text[start : start + len(prefix)], prefix]))
    return next(unit.start() for unit in self._units.finditer(prefix) if unit.end() > shared)


class Marked(NamedTuple):
  """A rendered text without its numbered marks, and where they were."""

  text: str
  at: dict[int, int]  # Each mark's first offset in `text`. A template may write a string twice.
  generation_blocks: Sequence[Span] = ()  # What the template's {% generation %} tags enclose.

  @classmethod
  def of(cls, text: str) -> 'Marked':
    parts, offset, offsets = _NUMBERED.split(text), 0, dict[int, list[int]]()
    for before, number in zip(parts[::2], parts[1::2], strict=False):
      offsets.setdefault(int(number), []).append(offset := offset + len(before))
    blocks = list(zip(offsets.pop(_TAG_OPENS, ()), offsets.pop(_TAG_CLOSES, ()), strict=False))
    return cls(''.join(parts[::2]), {mark: at[0] for mark, at in offsets.items()}, blocks)


def numbered(number: int) -> str:
  return f'\ufdd2{number}\ufdd3'


def generation_block(text: str, has_marks: bool) -> str:
  """The Jinja filter that stands in for {% generation %} tags."""
  return numbered(_TAG_OPENS) + text + numbered(_TAG_CLOSES) if has_marks else text


def enclose(text: str, number: int) -> tuple[str, str]:
  """`text` with the marks `number` and `number + 1` near its ends, and what precedes the first."""
  start = _LEADING.match(text).end()  # type: ignore[union-attr]
  end = len(text) - _TRAILING_REVERSED.match(text[:-400:-1]).end()  # type: ignore[union-attr]
  if start >= end:
    start, end = len(text) - len(text.lstrip()), len(text.rstrip())
  lead, inner, rest = text[:start], text[start:end], text[end:]
  enclosed = f'{lead}{numbered(number)}{inner}{numbered(number + 1)}{rest}'
  return enclosed, lead.lstrip().replace(_QUOTED, '')


def removed_from(text: str) -> str:
  return text if text.isascii() else _ANY.sub('', text)
