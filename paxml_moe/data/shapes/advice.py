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
  kind, fields = _assign(given, {shape.kind for shape in shapes})
  if kind is None:
    return {}

  def preference(shape: Shape) -> tuple[int, bool]:
    # Prefer the shape that renames least, then `question`: unlike `prompt`, it becomes a chat.
    kept = sum(fields[role] == name for role, name in shape.needs.items())
    return kept, shape.needs.get('prompt') == 'question'

  best = max(
    (shape for shape in shapes if shape.kind is kind and None not in shape.names), key=preference
  )
  renames = {fields[role]: name for role, name in best.needs.items() if fields[role] != name}
  return dict.fromkeys(name for name in renames.values() if name in record) | renames


def name_for_leftover(name: str, value: Any, shape: Shape) -> str | None:
  """The optional field of a shape that this one seems to be. None leaves it out."""
  role = leftovers.suggested_role(name)
  if leftovers.is_mask(name) and isinstance(value, list):
    role = 'loss_mask'
  return {'input': 'context'}.get(role, role) if role and role in shape.optional else None


def _assign(given: Mapping[str, Any], kinds: set[Kind]) -> tuple[Kind | None, dict[str, str]]:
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
    kind, fields = Kind.PREFERENCE, dict(zip(['prompt'], others, strict=False)) | fields
  elif Kind.TOKENS in kinds and ids and not prose and not fields:
    kind, fields = Kind.TOKENS, {'input_ids': ids[0]}
  elif chats and 'prompt' not in fields:
    kind, fields = Kind.CHAT, {'messages': chats[0]}
  else:
    if 'text' in fields and 'completion' in fields:
      fields.setdefault('prompt', fields['text'])
    missing = [role for role in Kind.PAIR.value if role not in fields]
    if Kind.PAIR not in kinds:
      kind, fields = Kind.PROMPT, dict(zip(['prompt'], others, strict=False)) | fields
    elif 'text' not in fields and len(missing) <= len(others) or not missing:
      kind, fields = Kind.PAIR, fields | dict(zip(missing, others, strict=False))
    else:
      only = [*filter(None, [fields.get('text')]), *others, *fields.values()]
      kind, fields = Kind.TEXT, dict(zip(['text'], only, strict=False))
  return (kind, fields) if kind in kinds and fields.keys() >= {*kind.value} else (None, {})
