"""Explains the refusal of a config's `model_type`, by finding the family that is most like it."""

import collections
import contextlib
import difflib
import math
import re
from collections.abc import Collection, Mapping
from typing import Any

from paxml_moe.errors import UserError
from paxml_moe.hf import formats
from paxml_moe.hf.formats import Format
from paxml_moe.hf.settings import Settings
from paxml_moe.utils.formatting import first_few

# The weight of the names' similarity beside that of the fields. Both run from 0 to 1. A vendor's
# next model often keeps the name and changes the layers, so a name mainly breaks ties.
_NAME_WEIGHT = 0.15
_ADVICE = 'docs/families.md lists the families, and "Adding a family" there shows how to add one.'


def refusal(content: Mapping[str, Any], metadata: re.Pattern[str]) -> str:
  """The error message for this config. Fields that match `metadata` say nothing of its layers."""
  model_type, text = content.get('model_type'), content.get('text_config')
  is_nested = isinstance(text, dict)
  text = text if isinstance(text, dict) else content
  names = [name for name in (model_type, text.get('model_type')) if isinstance(name, str)]
  given = [name for name in text if name != 'quantization_config' and not metadata.fullmatch(name)]
  # A field that is turned off still shows a kinship, but needs no code, so the message omits it.
  fields = [name for name in given if text[name]]
  start = 'There is no model_type.' if model_type is None else f'Unknown model_type {model_type!r}.'
  if not names and not fields:
    return f'{start} {_ADVICE}'

  known = {kind: _known_fields(kind) for kind in formats.registered()}
  similarities = _field_similarities(given, known)
  # A multimodal model of a new type may wrap a text model of a known one.
  candidates = [kind for kind in known if kind.model_type in names] or list(known)
  best = max(candidates, key=lambda one: similarities[one] + _NAME_WEIGHT * _likeness(names, one))
  unknown = [name for name in fields if name not in known[best]]
  whose = "its text_config's" if is_nested else "this config's"
  if not fields:
    evidence = 'by name alone'
  elif unknown:
    count = f'{len(fields) - len(unknown)} of {whose} {len(fields)} fields'
    evidence = f'which knows {count}, but not {first_few(unknown)}'
  else:
    evidence = f'which knows all {whose} fields, though its layers may still differ'
  return (
    f'{start} The nearest family is {best.family.__name__} (model_type {best.model_type}), '
    f'{evidence}. {_ADVICE}'
  )


def _known_fields(kind: Format) -> set[str]:
  """The fields that a format declares, and those that it looks for as it reads an empty config."""
  known = {*kind.defaults, *kind.fixed, *kind.inert, *kind.aliases, *kind.prediction.fields}
  # A default of None may mean that the field is required, so a second try sets those to 1.
  for given in ({}, {name: 1 for name, value in kind.defaults.items() if value is None}):
    settings = Settings(given, kind.defaults)
    with contextlib.suppress(UserError):
      kind.read(settings)
      return known | settings.asked
    known |= settings.asked
  return known


def _field_similarities(
  fields: Collection[str], known: Mapping[Format, set[str]]
) -> dict[Format, float]:
  """How well each format's fields agree with these, from 0 to 1.

  A field counts by its inverse document frequency, since one that every family has tells none
  apart. A field that the format lacks counts in full against it. One that the config lacks counts
  much less, since configs leave out defaults and formats know several spellings.
  """
  users = collections.Counter(name for names in known.values() for name in names)

  def weight(names: Collection[str]) -> float:
    return sum(math.log(1 + len(known) / users[name]) for name in sorted(names))

  given = users.keys() & fields
  return {
    kind: weight(given & names) / (weight(given) + weight(names - given) / 4 or 1)
    for kind, names in known.items()
  }


def _likeness(names: Collection[str], kind: Format) -> float:
  matchers = (difflib.SequenceMatcher(None, name.lower(), kind.model_type) for name in names)
  return max((matcher.ratio() for matcher in matchers), default=0.0)
