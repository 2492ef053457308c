"""Remaps the data cursor for a new phase: other data, mixture weights or batch size."""

import re
from collections.abc import Mapping
from typing import Any

from paxml_moe.data import reader
from paxml_moe.data.reader import Cursor

# Patterns for `PackedInput.fingerprint`, which for a mixture is '3 of A; 1 of B, text_field=...'.
_WEIGHT = re.compile(r'(?:^|; )[\d.e+-]+ of ')
_OPTIONS = re.compile(r', (?:text_field|text_unit|text_encoding|rename_fields)=.*', re.DOTALL)


def remapped_cursor(
  cursor: Cursor,
  old: Mapping[str, str],
  new: Mapping[str, str],
  batch_size: int,
  restarts: bool = False,
) -> Cursor:
  """The cursor for a new phase, from the `PackedInput.identity` of the old and the new data.

  A corpus that an earlier phase read continues from its position, unless the data `restarts`. The
  positions of corpora that the new phase leaves out are kept under 'resting', for later phases.
  """
  read: list[dict[str, Any]] = [
    {'batch_size': cursor['batch_size']} | state | corpus
    for corpus, state in zip(_corpora(old), reader.part_states(cursor), strict=True)
  ]
  resting = [*read, *cursor.get('resting', ())]
  shuffle, states = max(state['shuffle'] for state in resting), []
  if restarts:
    resting = []
  for corpus in _corpora(new):
    if same := next((state for state in resting if _is_same(state, corpus)), None):
      resting.remove(same)
      states.append({key: value for key, value in same.items() if key not in corpus})
    else:
      states.append({'shuffle': (shuffle := shuffle + 1), 'lanes': {}})
  return reader.new_cursor(states, cursor['batches'], batch_size, resting)


def _corpora(identity: Mapping[str, str]) -> list[dict[str, str | None]]:
  options = match[0] if (match := _OPTIONS.search(identity['corpus'])) else ''
  names = list(filter(None, _WEIGHT.split(identity['corpus'].removesuffix(options))))
  sizes = identity['documents'].split('; ') if 'documents' in identity else [None] * len(names)
  return [{'corpus': name + options, 'documents': n} for name, n in zip(names, sizes, strict=True)]


def _is_same(state: Mapping[str, object], corpus: Mapping[str, str | None]) -> bool:
  return state['corpus'] == corpus['corpus'] and state['documents'] in (None, corpus['documents'])
