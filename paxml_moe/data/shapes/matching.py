"""Finds the shape that accounts for all of a record's fields."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from paxml_moe import errors
from paxml_moe.data import batch, records
from paxml_moe.data.chat import messages
from paxml_moe.data.shapes import advice, leftovers, table
from paxml_moe.data.shapes.table import Kind, Shape

MESSAGE_PREFIX = 'message.'  # In RENAME_FIELDS, 'message.x' is the key x of each chat message.
_MEDIA = ('image', 'images', 'pixel_values', 'video', 'videos', 'audio', 'audios')


@dataclasses.dataclass(frozen=True, eq=False)
class Match:
  """How a shape reads the records that have some set of fields.

  Attributes:
    read: For each role, the name of its field in the records.
    unread: For each other field, by its name after RENAME_FIELDS, its name in the records.
    doubtful: The keys of `unread` whose values decide whether they may go unread.
  """

  shape: Shape
  read: Mapping[str, Any]
  unread: Mapping[str, Any]
  doubtful: Sequence[str] = ()
  media: Sequence[Any] = ()


_BARE_TEXT = Match(Shape(Kind.TEXT, ('text',)), {'text': 'text'}, {})


class Matcher:
  """Matches records to shapes. Their names are looked at once for all records that share them."""

  def __init__(
    self, options: records.ReadOptions, limits: batch.ModelLimits, purpose: table.Purpose
  ) -> None:
    self._options, self._limits, self._purpose = options, limits, purpose
    renames = options.rename_fields.items()
    self._renames = {records.field_key(old): new and records.field_key(new) for old, new in renames}
    self._renames_message_keys = any(old.startswith(MESSAGE_PREFIX) for old in self._renames)
    self.used_options: set[str] = set()  # The entries of RENAME_FIELDS that records have used.
    self._extra = tuple(map(records.field_key, limits.extra_fields))
    self._shapes = table.shapes_for(purpose, limits.pairs)
    # In training, a `label` or `kto_tag` column says whether the answer is good or bad. It is
    # ignored outside training, and with TEXT_FIELD, where it may be a class label.
    has_label = purpose == 'learn' and not options.text_field
    self._ignored_names: tuple[str, ...] = () if has_label else table.LABEL_NAMES
    self._candidates = functools.lru_cache(256)(self._find_candidates)

  def key(self, name: object) -> str | None:
    """A field's name in lower case, after RENAME_FIELDS."""
    if (key := records.field_key(name)) in self._renames:
      self.used_options.add(f'rename_fields.{key}')
    return self._renames.get(key, key)

  def has_shape(self, record: Any) -> bool:
    """False only for an object whose fields complete no shape. `select` reports other faults."""
    try:
      return not isinstance(record, Mapping) or bool(self._candidates(_names(record)))
    except records.BrokenRecordError:
      return True

  def text_field(self, sample: Sequence[Mapping[Any, Any]]) -> str | None:
    """In a file whose first records have no shape, the only field that is not metadata."""
    keyed = [self._keyed(record) for record in sample]
    names = {name for record in keyed for name in record if not leftovers.is_metadata(name)}
    names -= {*self._extra}
    if len(names) != 1 or leftovers.has_meaning(name := names.pop()):
      return None
    values = [record.pop(name, None) for record in keyed]
    if any(messages.is_chat(messages.parsed(value)) for value in values):
      return name
    texts = [value for value in values if isinstance(value, str | bytes)]
    # The one unrecognized column may hold class labels. Take it as the training text only if no
    # other column has prose or, if it has no prose itself, only if no other column has letters.
    others = [value for record in keyed for value in record.values() if isinstance(value, str)]
    if any(map(leftovers.is_prose, leftovers.strings(texts))):
      stands_out = not any(map(leftovers.is_prose, others))
    else:
      stands_out = not any(map(str.isalpha, ''.join(others)))
    return name if texts and stands_out else None

  def select(self, record: Any, text_field: str | None) -> tuple[Match, dict[str, Any]]:
    """A record's match, and its values by role. With a `text_field`, only that is read."""
    if isinstance(record, str):
      return _BARE_TEXT, {'text': record}
    if type(record) is not dict and not isinstance(record, Mapping):
      raise records.BrokenRecordError(f'expected an object with fields, not {record!r:.40}.')
    names = _names(record)
    if not (candidates := self._candidates(names, text_field)):
      raise records.BrokenRecordError(self.refusal(record, text_field))
    if text_field and (kind := self._kind_of(record[candidates[0].read['text']])) is not Kind.TEXT:
      candidates = self._candidates(names, text_field, kind)
    match = self._choose(candidates, record, text_field)
    for name in match.media:
      if leftovers.is_given(record[name]):
        raise records.BrokenRecordError(
          f'the field {name!r} holds an image or other media, and only text is supported. To '
          'train on the text alone, name its field with TEXT_FIELD.'
        )
    values = {role: record[name] for role, name in match.read.items()}
    if None in match.shape.names and 'prompt' in map(self.key, record):
      values['prompt'] = ''  # The record has a prompt field, but it is null.
    if self._renames_message_keys:
      for role in values.keys() & {*Kind.CHAT.value, *Kind.PAIR.value, *Kind.PREFERENCE.value}:
        values[role] = self._with_keys_renamed(values[role])
    return match, values

  def lost(self, match: Match, record: Mapping[Any, Any]) -> list[str]:
    """The unread fields that have something to learn."""
    if not match.doubtful:
      return []
    values = [record[name] for name in match.read.values()]
    numbers = [str(value) for value in values if type(value) in (int, float)]
    read = [*leftovers.strings(values), *numbers]

    def is_lost(name: str) -> bool:
      value = record[match.unread[name]]
      if not leftovers.is_lost(name, value, read, match.shape):
        return False
      # A CSV stores messages as strings with escaped quotes, so compare them again once parsed.
      parsed = [*read, *leftovers.strings(list(map(messages.parsed, values)))]
      return leftovers.is_lost(name, messages.parsed(value), parsed, match.shape)

    return list(filter(is_lost, match.doubtful))

  def refusal(self, record: Mapping[Any, Any], text_field: str | None = None) -> str:
    """Says why a record cannot be read, and which RENAME_FIELDS would read it."""
    listed = ', '.join(f'{name}{" (null)" * (value is None)}' for name, value in record.items())
    fields = f'Its fields are: {listed or "none"}.'
    if best := self._best(record, text_field):
      lost = self.lost(best, record)
      read = ' and '.join(map(repr, best.read.values()))
      problem = f'only {read} would be read, and not {", ".join(map(repr, lost))}.'
      # An unread field may show that the record was matched to the wrong format. It may hold the
      # answer to the question in `text`, or the prompt of a preference pair.
      roles = map(leftovers.suggested_role, lost)
      is_answer = best.shape.kind is Kind.TEXT and 'completion' in roles
      wants_other_names = not text_field and (is_answer or None in best.shape.names)
    elif text_field or self._candidates(tuple(record)):
      nulls = [text_field] if text_field else [name for name in record if record[name] is None]
      return f'the record has no value for {" or ".join(map(repr, nulls))}. {fields}'
    else:
      problem = f'the record has no known shape: it has no value for {self._usual_names}.'
      wants_other_names = True

    keyed = {key: messages.parsed(value) for key, value in self._keyed(record).items()}
    names = advice.proposed_names(keyed, self._shapes) if wants_other_names else {}
    advised = self._renaming({old: names[key] for old in record if (key := self.key(old)) in names})
    if not (best := advised._best(record, text_field)):
      return f'{problem} {fields} Give them those names with RENAME_FIELDS.'
    renames: dict[str, str | None] = {}
    taken = set(map(advised.key, record))
    # For each column whose data would be ignored, suggest renaming it to the optional field that
    # its name resembles. If there is none, or that one is taken, suggest dropping the column.
    for key in advised.lost(best, record):
      is_mask = leftovers.is_mask(key) and isinstance(record[best.unread[key]], list)
      role = 'loss_mask' if is_mask else leftovers.suggested_role(key)
      name = 'context' if role == 'input' else role
      is_free = role in best.shape.optional and role not in best.read and name not in taken
      renames[best.unread[key]] = name if is_free else None
      taken.add(name)
    advised = advised._renaming(renames)
    return (
      f'{problem} {fields} If that is what you mean, set '
      f'RENAME_FIELDS="{advised._options.rename_fields}". None leaves a field out, and '
      'TEXT_FIELD names one field to read alone.'
    )

  def _best(self, record: Mapping[Any, Any], text_field: str | None) -> Match | None:
    """The complete shape that loses the fewest fields."""
    candidates = self._candidates(_names(record), text_field)
    return min(candidates, key=lambda match: len(self.lost(match, record)), default=None)

  @property
  def _usual_names(self) -> str:
    if self._limits.pairs:
      return "one of 'chosen' and 'rejected', and the task needs both"
    if self._purpose == 'prompt':
      return "'prompt', 'messages' or 'input_ids'"
    return "'text', 'messages', 'input_ids', or 'prompt' and 'completion'"

  def _renaming(self, renames: Mapping[str, str | None]) -> 'Matcher':
    keys = set(map(records.field_key, renames))
    given = self._options.rename_fields.items()
    kept = {old: new for old, new in given if records.field_key(old) not in keys}
    options = dataclasses.replace(self._options, rename_fields={**kept, **renames})
    return Matcher(options, self._limits, self._purpose)

  def _keyed(self, record: Mapping[Any, Any]) -> dict[str, Any]:
    return {key: value for name, value in record.items() if (key := self.key(name)) is not None}

  def _kind_of(self, content: Any) -> Kind:
    """What the text field holds."""
    if messages.from_string(content) or messages.is_chat(content):
      return Kind.CHAT
    return Kind.TOKENS if isinstance(content, list) and content else Kind.TEXT

  def _choose(
    self, candidates: Sequence[Match], record: Mapping[Any, Any], text_field: str | None
  ) -> Match:
    for match in candidates:
      if not self.lost(match, record):
        return match
    if self._purpose == 'score':  # Scoring trains nothing, so unread fields are only logged.
      return candidates[0]
    raise errors.UserError(self.refusal(record, text_field))

  def _find_candidates(
    self, names: tuple[Any, ...], text_field: str | None = None, text_kind: Kind = Kind.TEXT
  ) -> list[Match]:
    """A match for each shape that is complete."""
    found: dict[str, Any] = {}
    for name in names:
      key = self.key(name)
      if key is not None and found.setdefault(key, name) != name and not leftovers.is_metadata(key):
        raise records.BrokenRecordError(
          f'the fields {[found[key], name]} have the same name. Rename all but one.'
        )
    shapes = [Shape(text_kind, (text_field,))] if text_field else self._shapes
    complete = [shape for shape in shapes if found.keys() >= {*shape.needs.values()}]
    if self._purpose == 'prompt' and len(complete) > 1:
      complete = [shape for shape in complete if shape.kind is not Kind.TEXT]
    return [self._match(shape, found) for shape in complete]

  def _match(self, shape: Shape, found: Mapping[str, Any]) -> Match:
    unread = dict(found)
    read = {role: unread.pop(name) for role, name in shape.needs.items()}
    for role, names in shape.optional.items():
      if given := [name for name in names if name in unread and name not in self._ignored_names]:
        read[role] = unread.pop(given[0])
    # The task's `extra_fields` are read too, even if the record's format reads them as well.
    read |= {name: found[name] for name in self._extra if name in found}
    unread = {key: name for key, name in unread.items() if key not in self._extra}
    if self._options.text_field:
      return Match(shape, read, unread)
    doubtful = leftovers.doubtful(shape, unread, self._purpose == 'prompt')
    media = [unread[name] for name in _MEDIA if name in unread]
    return Match(shape, read, unread, [name for name in doubtful if name not in _MEDIA], media)

  def _with_keys_renamed(self, value: Any) -> Any:
    def renamed(message: Mapping[Any, Any]) -> dict[str, Any]:
      keyed = {self.key(MESSAGE_PREFIX + records.field_key(k)): v for k, v in message.items()}
      return {key.removeprefix(MESSAGE_PREFIX): item for key, item in keyed.items() if key}

    if isinstance(value, Mapping):
      return renamed(value)
    chat = messages.parsed(value)
    if isinstance(chat, list) and all(isinstance(message, Mapping) for message in chat):
      changed = list(map(renamed, chat))
      return changed if messages.is_chat(changed) else value
    return value


def _names(record: Mapping[Any, Any]) -> tuple[Any, ...]:
  return tuple([name for name, value in record.items() if value is not None])
