"""Finds the text in records with no known names, and refuses to leave out what is to be learnt."""

import collections
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from paxml_moe import errors
from paxml_moe.data import shapes
from paxml_moe.data.chat import messages

_METADATA_NAME = re.compile(
  r'(.*[_ ])?(id|uuid|idx|index|url|uri|date|timestamp|lang|language)|source|unnamed.*|'
)
_METADATA_CONTAINER = re.compile(
  r'(.*[_ ])?(meta(data)?|info|attributes|tags|keywords|topics|categories|labels|authors?|user'
  r'|licen[sc]es|headers|signals|entities|annotations|ids|urls|links|sources?)'
)
_ANSWER = re.compile(
  r'(.*[_ ])?(answer|completion|response|output|solution)s?|reply|targets|chosen|conversations?'
)
_MASK = re.compile(r'(?!special_tokens|attention)(.*_)?(masks?|loss_weights?)')
_NOT_WORDS = re.compile(r'[\W\d]*([eE][-+]?\d+)?')
_PROSE = re.compile(r'[^\W\d]\S*\s+\S*[^\W\d]|[^\x00-\u2e7f]{4}')
_ADVICE = (
  'Name the one field to read with TEXT_FIELD, or give them known names, as in '
  """RENAME_FIELDS="{'question': 'prompt', 'answer': 'completion'}"."""
)


def find_text_field(sample: Sequence[Mapping[str, Any]]) -> str:
  """The one field that holds words, in keyed records that have none of the usual names."""
  names = list(dict.fromkeys(name for record in sample for name in record))
  votes: collections.Counter[str] = collections.Counter()
  for record in sample:
    for name, value in record.items():
      # A column of numbers may hold a few words, such as N/A.
      if shapes.is_given(value) and not _METADATA_NAME.fullmatch(name):
        votes[name] += 1 if _holds_words(value) else -1
  candidates = [key for key, balance in votes.items() if balance > 0]
  if len(candidates) == 1:
    return candidates[0]
  if candidates:
    raise errors.UserError(
      f'the text could be in any of the fields {", ".join(map(repr, candidates))}. {_ADVICE}'
    )
  raise errors.UserError(
    f'no field holds text. Expected {shapes.EXPECTED}, or the name of another as TEXT_FIELD, but '
    f'found {", ".join(map(repr, names)) or "no fields"}.'
  )


def lost_fields(
  reading: shapes.Reading, record: Mapping[str, Any], is_guessed: bool, look_inside: bool
) -> list[str]:
  """The fields that are not read, and yet carry something to learn.

  Args:
    reading: How `record` is read.
    record: The record as it is stored.
    is_guessed: Whether `find_text_field` chose what is read.
    look_inside: Also searches lists and objects for text, which is too slow for every record.
  """
  unread = {key: record[name] for key, name in reading.unread.items()}
  text = record[reading.read['text']] if reading.shape is shapes.TEXT else None
  lost = [name for name in _suspects(reading, is_guessed) if shapes.is_given(unread[name])]
  if isinstance(text, str):
    # Some data sets hold their parts beside the text that was made of them.
    lost = [name for name in lost if _MASK.fullmatch(name) or not _is_within(unread[name], text)]
    least = 1 if is_guessed else len(text) // 2
    for name, value in unread.items() if look_inside else ():
      if isinstance(value, list | Mapping) and not _METADATA_CONTAINER.fullmatch(name):
        prose = [one for one in _strings(value) if _PROSE.search(one) and one not in text]
        is_named_text = isinstance(value, Mapping) and bool(shapes.shape_of(value))
        if name not in lost and (is_named_text or prose and sum(map(len, prose)) >= least):
          lost.append(name)
  return lost


def refusal(lost: Sequence[str], read: Sequence[str], record: Mapping[str, Any]) -> str:
  return (
    f'only {" and ".join(map(repr, read))} would be read, and not {", ".join(map(repr, lost))}. '
    f'The fields are: {", ".join(map(str, record))}. {_ADVICE}'
  )


def is_harmless(reading: shapes.Reading, is_guessed: bool) -> bool:
  """Whether the names alone show that there is nothing to report."""
  is_plain = reading.shape is not shapes.PREFERENCE and not any(map(is_answer, reading.unread))
  return is_plain and not _suspects(reading, is_guessed)


def is_answer(name: str) -> bool:
  return bool(_ANSWER.fullmatch(name)) and not _METADATA_NAME.fullmatch(name)


@functools.lru_cache(256)
def _suspects(reading: shapes.Reading, is_guessed: bool) -> list[str]:
  """Unread fields that may hold something to learn: masks, and answers beside plain text."""
  shape, names = reading.shape, reading.unread
  found = [name for name in names if _MASK.fullmatch(name)]
  if shape is shapes.TEXT:
    found += [name for name in names if is_answer(name) or name in shapes.SYSTEM]
    found += [name for name in names if is_guessed and name == 'target']
  return [name for name in found if not re.match(r'(n|num|is|has)_', name)]


def _is_within(value: Any, text: str) -> bool:
  """Whether the text has this value. A short one may occur by chance, so it must end the text."""
  longest = max(_strings(value), key=len, default='').strip()
  if len(longest) >= 12:
    return longest in text
  return bool(longest) and bool(re.search(rf'\s{re.escape(longest)}(\s|<[^<>]*>)*$', text[-100:]))


def _strings(value: Any, depth: int = 10) -> Iterator[str]:
  if isinstance(value, str):
    yield value
  elif isinstance(value, list | Mapping) and depth:
    for item in value.values() if isinstance(value, Mapping) else value:
      yield from _strings(item, depth - 1)


def _holds_words(value: Any) -> bool:
  if isinstance(value, str):
    return not _NOT_WORDS.fullmatch(value)
  return isinstance(value, bytes) or messages.is_chat(value)
