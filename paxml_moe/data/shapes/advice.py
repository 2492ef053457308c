"""Proposes new names for the fields of a record that has no shape. A person confirms them."""

from collections.abc import Mapping, Sequence
from typing import Any

from paxml_moe.data.chat import messages
from paxml_moe.data.shapes import leftovers
from paxml_moe.data.shapes.table import Kind, Shape

_SPEAKER_KEYS = ('role', 'from', 'speaker', 'author', 'sender')


def proposed_names(record: Mapping[str, Any], shapes: Sequence[Shape]) -> dict[str, str | None]:
  """New names that would give a record one of these shapes. A field in the way gets None."""
  given = {name: value for name, value in record.items() if leftovers.is_given(value)}
  kind, fields = _assign(given, kinds := {shape.kind for shape in shapes})
  if kind not in kinds or not fields.keys() >= {*kind.value}:
    return {}

  def preference(shape: Shape) -> tuple[int, bool]:
    # Suggest the record format that needs the fewest fields renamed. In a tie, prefer the one that
    # calls the prompt `question`, since its records are rendered as chats.
    kept = sum(fields[role] == name for role, name in shape.needs.items())
    return kept, shape.needs.get('prompt') == 'question'

  best = max(
    (shape for shape in shapes if shape.kind is kind and None not in shape.names), key=preference
  )
  renames = {fields[role]: name for role, name in best.needs.items() if fields[role] != name}
  return dict.fromkeys(name for name in renames.values() if name in record) | renames


def _assign(given: Mapping[str, Any], kinds: set[Kind]) -> tuple[Kind, dict[str, str]]:
  """The kind of record that this seems to be, and the field for each of its roles."""
  fields: dict[str, str] = {}
  for name in given:
    if role := leftovers.suggested_role(name):
      fields.setdefault(role, name)
  unnamed = [name for name in given if name not in fields.values() and not leftovers.is_mask(name)]
  ids = [name for name in unnamed if leftovers.is_token_ids(given[name])]
  chats = [name for name in unnamed if messages.is_chat(given[name], _SPEAKER_KEYS)]
  prose = [name for name in unnamed if any(map(leftovers.is_prose, leftovers.strings(given[name])))]
  words = [name for name in unnamed if isinstance(given[name], str | bytes)]
  is_content = [name for name in prose + words if not leftovers.is_metadata(name)]
  others = [name for name in prose if name in is_content] or prose or is_content

  if {'chosen', 'rejected'} & fields.keys() or kinds == {Kind.PREFERENCE}:
    # Only their names tell the chosen answer from the rejected one, never the order of fields.
    return Kind.PREFERENCE, dict(zip(['prompt'], others, strict=False)) | fields
  if Kind.TOKENS in kinds and ids and not prose and not fields:
    return Kind.TOKENS, {'input_ids': ids[0]}
  if chats and 'prompt' not in fields:
    return Kind.CHAT, {'messages': chats[0]}
  if 'text' in fields and 'completion' in fields:
    fields.setdefault('prompt', fields['text'])
  if Kind.PAIR not in kinds:
    return Kind.PROMPT, dict(zip(['prompt'], others, strict=False)) | fields
  missing = [role for role in Kind.PAIR.value if role not in fields]
  if 'text' not in fields and len(missing) <= len(others) or not missing:
    return Kind.PAIR, fields | dict(zip(missing, others, strict=False))
  return Kind.TEXT, dict(zip(['text'], [*others, *fields.values()], strict=False)) | fields
