"""Which fields of a record may go unread.

A field may go unread, and is then only named in the log, if it is metadata by its name, holds no
prose, or repeats what is read.
"""

import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from paxml_moe.data.shapes import table
from paxml_moe.data.shapes.table import Kind

_METADATA = re.compile(
  r'(.*[_ -])?(id|uuid|idx|index|hash|urls?|uri|links|path|file(name)?|date|time(stamp)?|year'
  r'|lang(uage)?|sources?|origin|dataset|subset|split|domain|model|title|subject|topics?|tags'
  r'|keywords|category|categories|labels?|authors?|licen[sc]es?|score|rating|count|length'
  r'|meta(data)?|info|attributes|headers|signals|entities|annotations)'
  r'|(n|num|is|has)_.*|unnamed.*|#|'
)
# For each standard field, a regex of column names that probably mean the same. These are used only
# to detect ignored training data and to suggest RENAME_FIELDS, never to read a field.
_SUGGESTIONS = {
  'rejected': r'(.*_)?(rejected|bad|loser|losing|worse|(non_|dis)preferred|negative)(_.*)?',
  'chosen': r'(.*_)?(chosen|good|winner|winning|better|preferred|accepted|positive)(_.*)?',
  'system': r'system([_ ](prompt|message|instruction))?',
  'completion': r'(.*[_ ])?(answer|completion|response|output|solution)s?|reply|targets?|assistant',
  'prompt': r'prompts?|instructions?|questions?|problem|inputs?|query|user|human',
  'input': r'context|passage|choices|options',
  'text': r'text|content',
}
_MASK = re.compile(r'(?!special_tokens|attention)(.*_)?(masks?|loss_weights?|sample_weights?)')
_PROSE = re.compile(r'[^\W\d]\S*\s+\S*[^\W\d]|[^\x00-\u2e7f]{4}')
_SPEAKER_KEYS = ('role', 'from', 'type')
_MOST_WORDS_IN_A_NAME = 3
_UNAMBIGUOUS_LENGTH = 12  # An answer shorter than this may occur in a text by chance.


def is_metadata(name: str) -> bool:
  return bool(_METADATA.fullmatch(name))


@functools.lru_cache(1024)
def suggested_role(name: str) -> str | None:
  roles = (role for role, pattern in _SUGGESTIONS.items() if re.fullmatch(pattern, name))
  return None if is_metadata(name) else next(roles, None)


def has_meaning(name: str) -> bool:
  """Whether a field of this name says what to learn, whatever it holds."""
  is_named = name in table.ALL_NAMES or name in ('role', 'from') or is_mask(name)
  # `user` and `target` often hold a user's id and a class label, not a prompt and an answer.
  is_suggested = suggested_role(name) in ('system', 'completion', 'prompt', 'input')
  return not is_metadata(name) and (is_named or is_suggested and name not in ('user', 'target'))


def is_mask(name: str) -> bool:
  return bool(_MASK.fullmatch(name))


def doubtful(shape: table.Shape, unread: Collection[str], is_prompt: bool) -> list[str]:
  """The unread fields whose names alone do not show that they may go unread."""
  # `source` is usually metadata, but in a record with an answer it may be the text to translate.
  may_have_source = shape.kind not in (Kind.TEXT, Kind.TOKENS)
  names = [name for name in unread if not is_metadata(name) or may_have_source and name == 'source']
  if is_prompt:
    # The other columns of a prompt's record are passed to the reward function, so suspect only
    # those whose names suggest that they belong in the prompt.
    if shape.kind is Kind.TOKENS or shape.needs.get('prompt') == 'prompt':
      return []
    return [name for name in names if suggested_role(name) in ('prompt', 'input', 'system', 'text')]
  # Tokenized records often keep their source text, so only an ignored mask column matters.
  return list(filter(is_mask, names)) if shape.kind is Kind.TOKENS else names


def is_lost(name: str, value: Any, read: Sequence[str], shape: table.Shape) -> bool:
  """Whether a doubtful field has something to learn that is in none of the strings `read`."""
  if not is_given(value):
    return False
  if is_mask(name):
    return True
  parts: Iterator[str]
  if name == 'source':
    parts = (text for text in strings(value) if len(text.split()) > _MOST_WORDS_IN_A_NAME)
  elif not has_meaning(name) and None not in shape.names:
    parts = filter(is_prose, strings(value))
  elif isinstance(value, int | float) and has_meaning(name):
    parts = iter([str(value)])
  else:  # Even a one-word value counts if the field has a known name, or may be the missing prompt.
    parts = strings(value)
  for part in map(str.strip, parts):
    is_short = shape.kind is Kind.TEXT and len(part) < _UNAMBIGUOUS_LENGTH
    if is_short and suggested_role(name) == 'completion':
      # A short answer may occur in the training text by chance, so it counts as included only if it
      # ends that text, apart from tags such as </s>.
      if not re.search(rf'\s{re.escape(part)}(\s|<[^<>]*>)*$', read[0][-100:] if read else ''):
        return True
    elif not any(part in text for text in read):
      return True
  return False


def is_given(value: Any) -> bool:
  return bool(value) if isinstance(value, str | list | Mapping) else value is not None


def is_prose(text: str) -> bool:
  return bool(_PROSE.search(text))


def is_token_ids(value: Any) -> bool:
  return isinstance(value, list) and bool(value) and type(value[0]) is int


def strings(value: Any) -> Iterator[str]:
  """The strings at any depth of a value, but for the roles of messages."""
  pending = [value]
  while pending:
    value = pending.pop()
    if isinstance(value, str):
      yield value
    elif isinstance(value, bytes):
      yield value.decode(errors='replace')
    elif isinstance(value, Mapping):
      pending += (item for key, item in value.items() if key not in _SPEAKER_KEYS)
    elif isinstance(value, list | tuple) and value and not isinstance(value[0], int | float):
      pending += value
