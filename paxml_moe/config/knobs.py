"""An experiment's knobs: finding them, setting them, and noticing those that do nothing."""

import functools
import inspect
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import values
from paxml_moe.errors import UserError, suggest
from paxml_moe.templates import is_built_in

Experiment = type[BaseExperiment]
MINI, COMMAND_LINE = '--mini', 'command line'


class Knob(NamedTuple):
  name: str
  value: Any
  set_by: str
  meaning: str


def names(experiment: Experiment) -> list[str]:
  """The knobs' names, from the base class down, in the order in which they are declared."""
  declared = (name for parent in reversed(experiment.__mro__) for name in vars(parent))
  return list(dict.fromkeys(name for name in declared if name.isupper() and name[0] != '_'))


def with_values(experiment: Experiment, settings: Mapping[str, Any], origin: str) -> Experiment:
  """A subclass in which these knobs are set, after a check of their names and types."""
  known, members = names(experiment), {'__module__': experiment.__module__, '_origin': origin}
  for name, value in settings.items():
    if name not in known:
      hint = suggest(name, known) if known else 'It has none: set a path, as in --fdl.task.a.b=1.'
      raise UserError(f'{experiment.__name__} has no knob {name}. {hint}')
    keep = isinstance(value, property)
    members[name] = value if keep else values.convert(name, value, type_of(experiment, name))
  return type(experiment.__name__, (experiment,), members)


def check_types(experiment: BaseExperiment) -> None:
  """Checks and converts the knob values that classes set, as for those from the command line."""
  for name in names(type(experiment)):
    value = inspect.getattr_static(experiment, name)
    annotation = _annotation_of(type(experiment), name)
    if annotation is not None and not isinstance(value, property):
      setattr(experiment, name, values.convert(name, value, annotation))


def without_effect(experiment: BaseExperiment, overridden: Collection[str]) -> list[str]:
  """Warnings about knobs that have no effect. Call it after `task()` and `datasets()`.

  An experiment records which knobs are read. One that was not read while its config was built has
  no effect. That is an error if the knob is among the `overridden` or looks misspelt, a warning if
  the user's class sets it, and ignored if a built-in class sets it.
  """
  cls, warnings = type(experiment), []
  unread = [name for name in names(cls) if name not in experiment._knobs_read]
  _read_what_mini_replaces(experiment)
  for name in unread:
    owners = _owners(cls, name)
    setter = next(owner for owner in owners if origin_of(owner) != MINI or owner is owners[-1])
    if name not in overridden and origin_of(setter) != COMMAND_LINE:
      if is_built_in(setter) or origin_of(setter) or name in experiment._knobs_read:
        continue
      # The user's own class defines this knob, and may read it only under other settings.
      if setter is owners[-1]:
        if len(re.findall(rf'\b{name}\b', ''.join(map(_source, cls.__mro__)))) > 1:
          continue
        if _annotation_of(cls, name) is None and _source(setter):
          hint = suggest(name, set(names(cls)) - {name})
          raise UserError(f'{setter.__name__} sets {name}, but nothing reads it. {hint}')
    meaning = _meaning_of(cls, name)
    message = f'{name} has no effect on {cls.__name__} as it is configured.'
    message += f' ({name}: {meaning})' if meaning else ''
    if name in overridden and hasattr(cls, 'trees'):
      raise UserError(
        f'{name} cannot be set, since the class {cls.__name__} could not be imported, and its '
        'saved config takes no knobs. Name the class with --exp.'
      )
    if name in overridden:
      raise UserError(message)
    warnings.append(message)
  return warnings


def as_written(experiment: Experiment) -> tuple[Experiment, bool]:
  """The class in the source code, under any overrides, and whether `--mini` was applied."""
  written = next(parent for parent in experiment.__mro__ if not origin_of(parent))
  return written, MINI in map(origin_of, experiment.__mro__)


def is_default(experiment: Experiment, name: str) -> bool:
  """Whether a knob has the value that a built-in class gives it."""
  owner = _owners(experiment, name)[0]
  return is_built_in(owner) and not origin_of(owner)


def origin_of_value(experiment: Experiment, name: str) -> str | None:
  """`origin_of` the class whose value of a knob applies."""
  return origin_of(_owners(experiment, name)[0])


def overrules(experiment: Experiment, name: str, other: str) -> bool:
  """Whether a knob is set after `other`: in a subclass, or by an override over a class."""
  for parent in experiment.__mro__:
    if origin_of(parent) in (None, COMMAND_LINE) and {name, other} & vars(parent).keys():
      return other not in vars(parent)
  return False


def values_of(experiment: BaseExperiment) -> dict[str, Any]:
  return {name: getattr(experiment, name) for name in names(type(experiment))}


def explain(experiment: BaseExperiment) -> list[Knob]:
  cls = type(experiment)
  return [
    Knob(name, value, origin_of(owner) or owner.__name__, _meaning_of(cls, name))
    for name, value in values_of(experiment).items()
    for owner in _owners(cls, name)[:1]
  ]


def origin_of(cls: type) -> str | None:
  """The source of a generated class's knobs, such as '--mini'. None for a class in source code."""
  return vars(cls).get('_origin')


def _read_what_mini_replaces(experiment: BaseExperiment) -> None:
  """Evaluates the properties that `--mini` overrode, so that the knobs they use count as read."""
  for name in list(experiment._knobs_read):
    setters = _owners(type(experiment), name)
    if len(setters) > 1 and origin_of(setters[0]) == MINI:
      getattr(super(setters[0], experiment), name)


def _owners(experiment: Experiment, name: str) -> list[type]:
  """The classes that set a knob, from the one whose value applies to the one that introduced it."""
  return [parent for parent in experiment.__mro__ if name in vars(parent)]


def _annotation_of(experiment: Experiment, name: str) -> Any:
  """A knob's type, from the class that introduced it, so no subclass changes it by accident."""
  for parent in reversed(experiment.__mro__):
    member = vars(parent).get(name)
    holder, key = (member.fget, 'return') if isinstance(member, property) else (parent, name)
    if holder is not None and key in inspect.get_annotations(holder):
      return inspect.get_annotations(holder, eval_str=True)[key]
  return None


def type_of(experiment: Experiment, name: str) -> Any:
  if (annotation := _annotation_of(experiment, name)) is not None:
    return annotation
  kind = type(getattr(experiment, name))
  return kind if kind in (bool, int, float, str, list, tuple, dict) else Any


def _meaning_of(experiment: Experiment, name: str) -> str:
  for parent in reversed(_owners(experiment, name)):
    member = vars(parent)[name]
    if isinstance(member, property) and member.__doc__:
      return ' '.join(member.__doc__.split())
    if comment := _comments(parent).get(name):
      return comment
  return ''


@functools.cache
def _comments(cls: type) -> dict[str, str]:
  """The comment on or just above the line of each class attribute."""
  found = re.findall(
    r'^((?: +#.*\n)*) +([A-Z]\w*) *[:=].*?(?:  #(.*))?$', _source(cls), re.MULTILINE
  )
  return {
    name: ' '.join((above.replace('#', '') + beside).split()) for above, name, beside in found
  }


def _source(cls: type) -> str:
  try:
    return '' if origin_of(cls) else inspect.getsource(cls)
  except (OSError, TypeError):
    return ''
