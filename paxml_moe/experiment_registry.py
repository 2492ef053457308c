"""The registry of experiments, and how a name on the command line finds one."""

import dataclasses
import fnmatch
import importlib
import importlib.util
import pathlib
import re
import sys
import types
from collections.abc import Iterable
from typing import Any

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.errors import UserError, suggest


@dataclasses.dataclass(frozen=True)
class Entry:
  name: str  # The experiment's full name, as in 'my.module.Class'.
  experiment: type[BaseExperiment]
  tags: tuple[str, ...] = ()


class RefusedName(str):
  """The name of untrusted code in a job folder. `import_object` raises `reason` for it."""

  reason: str


_entries: dict[str, Entry] = {}
_users_folders: set[pathlib.Path] = set()


def register(experiment: Any = None, *, tags: Iterable[str] = ()) -> Any:
  """A class decorator, as `@register` or `@register(tags=['moe'])`."""
  if experiment is None:
    return lambda experiment: register(experiment, tags=tags)
  if not _is_experiment(experiment):
    raise UserError(f'Only a subclass of BaseExperiment can be registered, not {experiment!r}.')
  name = full_name(experiment)
  # A notebook's cell may be run again.
  if name in _entries and not is_interactive(name):
    raise UserError(f'The experiment {name} is registered twice.')
  _entries[name] = Entry(name, experiment, (tags,) if isinstance(tags, str) else tuple(tags))
  return experiment


def is_interactive(name: str) -> bool:
  """Whether a full name is of something that a notebook or a prompt defines."""
  return bool(re.match('__main__[.:]', name)) and not hasattr(sys.modules['__main__'], '__file__')


def full_name(experiment: type) -> str:
  return f'{experiment.__module__}.{experiment.__name__}'


def entries() -> list[Entry]:
  return sorted(_entries.values(), key=lambda entry: entry.name)


def get(name: str) -> type[BaseExperiment]:
  """Finds a unique suffix of a registered name, `my.module.Class`, or `path/file.py:Class`."""
  if ':' not in name:
    matches = [entry for entry in entries() if f'.{entry.name}'.endswith(f'.{name}')]
    if len(matches) == 1 or name in _entries:
      return _entries.get(name, matches[0]).experiment
    if matches:
      raise UserError(f'{name} could be any of: {", ".join(entry.name for entry in matches)}.')
  if name.endswith('.py'):
    known = [entry.experiment.__name__ for entry in select(name)]
    raise UserError(f'Name a class, as in {name}:{known[0]}.')
  found = import_object(name) if ':' in name or '.' in name else None
  if found is None:
    known = [entry.experiment.__name__ for entry in entries()]
    raise UserError(f'No experiment is called {name}. {suggest(name.rpartition(".")[2], known)}')
  return checked(found, name)


def checked(thing: Any, name: str | None = None) -> type[BaseExperiment]:
  if not _is_experiment(thing):
    raise UserError(f'{name or repr(thing)} is not a subclass of BaseExperiment.')
  return thing


def select(pattern: str | None = None, tags: Iterable[str] = ()) -> list[Entry]:
  """The entries that have all these tags, and match `pattern`: a glob, a .py file or a name."""
  chosen = entries()
  if pattern and pattern.endswith('.py'):
    module = import_file(pattern).__name__
    chosen = [entry for entry in entries() if entry.experiment.__module__ == module]
  elif pattern and any(character in pattern for character in '*?['):
    # A glob with no dot matches only class names, or '*moe*' would match all of paxml_moe.
    def matches(entry: Entry) -> bool:
      name = entry.name if '.' in pattern else entry.experiment.__name__
      return fnmatch.fnmatchcase(name, pattern) or fnmatch.fnmatchcase(name, f'*.{pattern}')

    chosen = list(filter(matches, chosen))
  elif pattern:
    name = full_name(experiment := get(pattern))
    chosen = [_entries.get(name, Entry(name, experiment))]
  for tag in tags:
    if tag not in (known := {tag for entry in entries() for tag in entry.tags}):
      raise UserError(f'No experiment has the tag {tag!r}. {suggest(tag, known)}')
    chosen = [entry for entry in chosen if tag in entry.tags]
  if not chosen:
    raise UserError(
      f'No registered experiment matches {" and ".join(filter(None, [pattern, *tags]))}.'
    )
  return chosen


def import_object(name: str) -> Any:
  """The thing at `path/file.py:name` or `my.module.name`. None if there is no such module."""
  if isinstance(name, RefusedName):
    raise UserError(name.reason)
  place, _, attribute = name.rpartition(':' if ':' in name else '.')
  module = import_file(place) if place.endswith('.py') else _import_module(place)
  if module is None:
    return None
  if not hasattr(module, attribute):
    public = [key for key in vars(module) if not key.startswith('_')]
    raise UserError(f'{place} has no {attribute}. {suggest(attribute, public)}')
  return getattr(module, attribute)


def import_file(path: str) -> types.ModuleType:
  """Imports a user's file, unless it is already imported, and adds its folder to `sys.path`."""
  file = pathlib.Path(path).expanduser().resolve()
  if not file.is_file():
    raise UserError(f'There is no file {path}.')
  for module in list(sys.modules.values()):
    if isinstance(module, types.ModuleType) and vars(module).get('__file__') == str(file):
      return module
  name = file.stem
  while name in sys.modules:
    name += '_'
  spec = importlib.util.spec_from_file_location(name, file)
  assert spec is not None and spec.loader is not None
  sys.modules[name] = module = importlib.util.module_from_spec(spec)
  _users_folders.add(file.parent)
  sys.path.append(str(file.parent))
  spec.loader.exec_module(module)
  return module


def place_of(module: types.ModuleType) -> str:
  """How another process finds a module: by its name, or by its file if it is a user's own."""
  file = getattr(module, '__file__', None)
  is_users = file and (
    module.__name__ in ('__main__', '__mp_main__') or pathlib.Path(file).parent in _users_folders
  )
  return str(file) if is_users else module.__name__


def _import_module(name: str) -> types.ModuleType | None:
  if '' not in sys.path:
    sys.path.append('')  # An installed command does not look in the working folder by itself.
  try:
    return importlib.import_module(name) if all(name.split('.')) else None
  except ModuleNotFoundError as error:
    if f'{name}.'.startswith(f'{error.name}.'):
      return None
    raise


def _is_experiment(thing: Any) -> bool:
  return isinstance(thing, type) and issubclass(thing, BaseExperiment)
