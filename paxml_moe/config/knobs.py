"""An experiment's knobs: finding them, setting them, and noticing those that do nothing."""

import dataclasses
import functools
import inspect
import re
import types
from collections.abc import Iterator, Mapping
from typing import Any

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import values
from paxml_moe.errors import UserError, suggest

Experiment = type[BaseExperiment]


@dataclasses.dataclass(frozen=True)
class Knob:
  name: str
  value: Any
  set_by: str
  meaning: str


def names(experiment: Experiment) -> list[str]:
  """From the base class down, in the order in which they are declared."""
  declared = (name for parent in reversed(experiment.__mro__) for name in vars(parent))
  return list(dict.fromkeys(name for name in declared if name.isupper() and name[0] != '_'))


def with_values(experiment: Experiment, settings: Mapping[str, Any], origin: str) -> Experiment:
  """A subclass in which these knobs are set, after a check of their names and types."""
  known = names(experiment)
  converted = {}
  for name, value in settings.items():
    if name not in known:
      hint = suggest(name, known) if known else 'It has none: set a path, as in --fdl.task.a.b=1.'
      raise UserError(f'{experiment.__name__} has no knob {name}. {hint}')
    keep = isinstance(value, property)
    converted[name] = value if keep else values.convert(name, value, _type_of(experiment, name))
  members = {**converted, '__module__': experiment.__module__, '_origin': origin}
  return type(experiment.__name__, (experiment,), members)


def check_types(experiment: BaseExperiment) -> None:
  """Holds values that classes set to the same types as those from the command line."""
  for name in names(type(experiment)):
    value = inspect.getattr_static(experiment, name)
    annotation = _annotation_of(type(experiment), name)
    if annotation is not None and not isinstance(value, property):
      setattr(experiment, name, values.convert(name, value, annotation))


def check_all_used(experiment: BaseExperiment, overridden: Mapping[str, Any]) -> None:
  """Call after `task()` and `datasets()`. Raises for a setting that can have had no effect."""
  cls = type(experiment)
  unread = [name for name in names(cls) if name not in experiment._knobs_read]
  for name in unread:
    if name in overridden:
      meaning = _meaning_of(cls, name)
      raise UserError(
        f'{name} has no effect on {cls.__name__} as it is configured.'
        + (f' ({name}: {meaning})' if meaning else '')
      )
  mentioned = {name for parent in cls.__mro__ for name in _names_in_methods(parent)}
  for name in unread:
    owner = _owner_of(cls, name)
    if name not in mentioned and _annotation_of(cls, name) is None and not _reads(owner, name):
      raise UserError(
        f'{owner.__name__} sets {name}, but nothing reads it. '
        f'{suggest(name, mentioned.intersection(names(cls)))}'
      )


def values_of(experiment: BaseExperiment) -> dict[str, Any]:
  return {name: getattr(experiment, name) for name in names(type(experiment))}


def explain(experiment: BaseExperiment) -> list[Knob]:
  cls = type(experiment)
  return [
    Knob(name, value, vars(owner).get('_origin', owner.__name__), _meaning_of(cls, name))
    for name, value in values_of(experiment).items()
    for owner in [_owner_of(cls, name)]
  ]


def _owner_of(experiment: Experiment, name: str) -> type:
  return next(parent for parent in experiment.__mro__ if name in vars(parent))


def _annotation_of(experiment: Experiment, name: str) -> Any:
  """That of the class that introduced the knob, which a subclass cannot narrow by accident."""
  for parent in reversed(experiment.__mro__):
    member = vars(parent).get(name)
    holder, key = (member.fget, 'return') if isinstance(member, property) else (parent, name)
    if holder is not None and key in inspect.get_annotations(holder):
      return inspect.get_annotations(holder, eval_str=True)[key]
  return None


def _type_of(experiment: Experiment, name: str) -> Any:
  if (annotation := _annotation_of(experiment, name)) is not None:
    return annotation
  kind = type(getattr(experiment, name))
  return kind if kind in (bool, int, float, str, list, tuple, dict) else Any


def _meaning_of(experiment: Experiment, name: str) -> str:
  for parent in reversed(experiment.__mro__):
    member = vars(parent).get(name)
    if isinstance(member, property) and member.__doc__:
      return ' '.join(member.__doc__.split())
    if name in vars(parent) and (comment := _comments(parent).get(name)):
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
    return '' if '_origin' in vars(cls) else inspect.getsource(cls)
  except (OSError, TypeError):
    return ''


def _reads(cls: type, name: str) -> bool:
  """Whether the class's own text uses a name after it sets it, as a constant for other knobs."""
  return len(re.findall(rf'\b{name}\b', _source(cls))) > 1


def _names_in_methods(cls: type) -> Iterator[str]:
  def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
      if isinstance(constant, types.CodeType):
        yield from names_in(constant)

  for member in vars(cls).values():
    function = member.fget if isinstance(member, property) else member
    if isinstance(function, types.FunctionType):
      yield from names_in(function.__code__)
