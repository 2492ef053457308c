"""Saves a config tree as JSON, so that a run can be relaunched without its experiment class."""

import dataclasses
import enum
import functools
import importlib
import json
import os
import re
import sys
from collections.abc import Collection
from typing import Any

import fiddle as fdl
import numpy as np

from paxml_moe import experiment_registry
from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import migrations, relocation, tree, trust
from paxml_moe.data.sources.base import Source
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError, prefixed
from paxml_moe.storage import Path
from paxml_moe.templates import is_built_in
from paxml_moe.utils import nesting

FILE_NAME, LAUNCH_FILE_NAME = 'experiment.json', 'launch.json'
FORMAT_VERSION = 1
# The JSON key that marks code from another user's job. A file that has this key is never signed.
UNTRUSTED = 'untrusted'
_FUNCTION_PATH = re.compile(r'(REWARD|TOOLS|task\.rollouts\.reward|.*\.toolbox\.tools)(\[\d+\])?')
# XLA flags that name a path are loaded only from a trusted job, as they can choose which binaries
# (such as ptxas) XLA runs.
_COMPILER_PATH = re.compile(r'xla_\w*(dir|file|path|_to|_from)\b')


class RefusedCodeError(UserError):
  """A saved file needs code that it may not import."""


class File(dict[str, Any]):
  """A saved JSON file, which must have `keys`. Its values stay encoded until `decode`.

  Absolute paths in a job folder's files follow a moved project. `as_written` has the old ones.
  """

  def __init__(
    self, path: str | Path, keys: Collection[str] = ('name', 'task', 'datasets')
  ) -> None:
    self.path, self.move = Path.of(path), relocation.Move()
    self.as_written = content = _read_json(path, keys)
    if self.path.name in (FILE_NAME, LAUNCH_FILE_NAME):
      self.move = relocation.Move.of(self.path.parent, content.get('folder'))
    # Another user's copy of a project keeps valid signatures, but its code may have been edited.
    # So code that has moved is trusted only if this user owns its files.
    self._is_own = trust.is_signed(content)

    def follow(name: str) -> str:
      is_code = '.py:' in name or name == content.get('directory')
      if (moved := self.move(name)) != name and is_code:
        self._is_own &= relocation.is_own_file(moved)
      return moved

    super().__init__(nesting.map_strings(follow, content))
    migrations.unset_former_defaults(self.get('datasets'))

  @property
  def is_trusted(self) -> bool:
    return self._is_own or trust.is_granted.get()

  def avoids_importing(self, name: str) -> bool:
    """Whether the code called `name` is untrusted, or in a launch script that is not running."""
    in_script = name.rpartition(':')[0] == self.get('script') != trust.running_script()
    return in_script or not self.is_trusted

  def check(self, name: str) -> None:
    """Raises unless this file may import the outside code called `name`."""
    if not self.is_trusted:
      raise RefusedCodeError(
        f'{self.path} names the code {name}, and is not signed with your key. If you trust that '
        'code, give --trust_code (in Python, trust_code=True), or name it yourself.'
      )
    if self.avoids_importing(name) and not trust.has_main_guard(self['script']):
      raise RefusedCodeError(
        f'{self.path} needs {name}, and to import that would run the script again. Put what the '
        "script does under `if __name__ == '__main__':`."
      )

  def resolve(self, name: str) -> str:
    """The file that `name` meant in the working directory that a launch.json records."""
    return self.move.from_directory(self.as_written['directory'], name)

  def experiment(self) -> type[BaseExperiment]:
    """An experiment that has this file's config tree, and no knobs."""
    trees = self.decode(self['task'], 'task'), self.decode(self['datasets'], 'datasets')
    return type(str(self['name']), (SavedExperiment,), {'trees': trees})

  def decode(self, node: Any, path: str) -> Any:
    """The inverse of `encode`, which raises for any code that this file may not import."""

    def each(fields: dict[str, Any]) -> dict[str, Any]:
      return {key: self.decode(value, f'{path}.{key}') for key, value in fields.items()}

    with prefixed(f'Cannot rebuild {path} from the saved config:', TypeError, AttributeError):
      match node:
        # RL reward functions and tools are imported on first use, so that exporting a job's weights
        # works without trusting that code.
        case str(name) | {'untrusted': str(name)} if re.search('reward|tools', path.lower()):
          return self._imported_later(name)
        case {'object': str(name)} if _FUNCTION_PATH.fullmatch(path) and self.avoids_importing(
          name
        ):
          return self._imported_later(name)
        case {'unsaved': str(name)} if _FUNCTION_PATH.fullmatch(path):
          return _missing(name, path)
        case {'object': str(name)} if _FUNCTION_PATH.fullmatch(path) and _is_gone(name):
          return _missing(name, path)
        case str(name) if _COMPILER_PATH.search(path):
          self.check(name)
        case list():
          return [self.decode(item, f'{path}[{index}]') for index, item in enumerate(node)]
        case {'tuple': list(items)}:
          return tuple(self.decode(items, path))
        case {'dict': dict(items)}:
          return each(items)
        case {'dtype': str(name)}:
          return np.dtype(name)
        case {'object': str(name)}:
          return self._find(name, path)
        case {'instance': str(name), 'fields': dict(fields)}:
          return self._find(name, path)(**each(fields))
        case {'config': name, 'fields': dict(fields)}:
          kind = self.decode(node['kind'], path) if 'kind' in node else fdl.Config
          builder = self._find(name, path) if isinstance(name, str) else self.decode(name, path)
          return kind(builder, **each(fields))
        case {'unsaved': text}:
          raise UserError(
            f'{path} could not be saved: {text} has no name that another process can import. '
            'Run the class that made this config.'
          )
        case dict():
          raise UserError(f'{path} is no saved value. A dict is written {{"dict": {{...}}}}.')
    return node

  def _imported_later(self, name: str) -> str:
    try:
      self.check(name)
    except RefusedCodeError as refusal:
      name = experiment_registry.RefusedName(name)
      name.reason = str(refusal)
    return name

  def _find(self, name: str, path: str) -> Any:
    place, _, attribute = migrations.current_name(name).rpartition(':')
    if not place.startswith('paxml_moe.') or place.endswith('.py'):
      self.check(name)
    problem = f'{path} needs {name}, which cannot be imported:'
    with prefixed(problem, ImportError, ValueError, UserError):
      load = experiment_registry.import_file if place.endswith('.py') else importlib.import_module
      found = _attribute(load(place), attribute)
    if found is None:
      raise UserError(f'{path} needs {attribute}, which {place} does not have.')
    if not _is_inert(found):
      self.check(name)
    return found


def _is_gone(name: str) -> bool:
  """Whether this names something of a notebook that the running program does not have."""
  place, _, attribute = name.rpartition(':')
  return place == '__main__' and _attribute(sys.modules[place], attribute) is None


def _missing(name: str, path: str) -> str:
  """Stands in for a reward or a tool, and raises only if the job needs to call it."""
  name = experiment_registry.RefusedName(name)
  name.reason = f'{path} was {name}, which cannot be imported. Give the function again.'
  return name


def encode_tree(name: str, root: fdl.Buildable) -> dict[str, Any]:
  """The content of experiment.json. A value that JSON cannot hold fails only on loading."""
  return {'name': name, 'task': encode(root.task), 'datasets': encode(root.datasets)}


def signed(content: dict[str, Any], folder: Path) -> str:
  """The text of a job folder's JSON file, with its origin and every host's signature added.

  All processes must call this, and get the text of process 0.
  """
  content = {'format_version': FORMAT_VERSION, **content, 'folder': str(folder)}
  if (script := trust.running_script()) and json.dumps(f'{script}:')[:-1] in json.dumps(content):
    content['script'] = script
  content = processes.from_leader(lambda: content)
  if f'"{UNTRUSTED}":' not in json.dumps(content):
    signatures = processes.gather(trust.signature(content))
    content[trust.SIGNATURES] = sorted(set(filter(None, signatures)))
  return json.dumps(content, indent=1) + '\n'


def names_code(encoded: Any) -> bool:
  return bool(re.search(r'"(object|config|instance|unsaved)":', json.dumps(encoded)))


def _read_json(path: str | Path, keys: Collection[str]) -> dict[str, Any]:
  with prefixed(f'Cannot read {path}:', OSError), prefixed(f'{path} is not JSON:', ValueError):
    saved = nesting.parse_json(Path.of(path).read_bytes())
  if not isinstance(saved, dict) or not saved.keys() >= {'format_version', *keys}:
    raise UserError(
      f"{path} is not a job folder's {FILE_NAME}. For a Hugging Face config, use "
      f'--exp=HuggingFace --fdl.HF_MODEL={path}.'
    )
  if (version := saved['format_version']) != FORMAT_VERSION:
    raise UserError(f'{path} has format {version}, which needs a newer release.')
  return saved


class SavedExperiment(BaseExperiment):
  trees: tuple[Any, Any]

  def task(self) -> fdl.Config[Any]:
    return tree.unshared(self.trees[0])

  def datasets(self) -> list[fdl.Config[Any]]:
    return tree.unshared(self.trees[1])

  def mini(self) -> dict[str, Any]:
    raise UserError('A saved config has no knobs, so it has no --mini version.')


def encode(node: Any) -> Any:
  """A value as JSON. Types that JSON lacks become tagged objects, such as {'tuple': [1, 2]}."""
  if isinstance(node, enum.Enum) and (name := _name_of(type(node))):
    return {'object': f'{name}.{node.name}'}
  if isinstance(node, experiment_registry.RefusedName):
    return {UNTRUSTED: str(node)}
  if node is None or isinstance(node, bool | int | float | str):
    return node
  if type(node) is list:
    return list(map(encode, node))
  if type(node) is tuple:
    return {'tuple': list(map(encode, node))}
  if type(node) is dict and all(isinstance(key, str) for key in node):
    return {'dict': {key: encode(value) for key, value in node.items()}}
  if isinstance(node, os.PathLike):
    return os.fspath(node)
  if isinstance(node, np.dtype):
    return {'dtype': node.name}
  if isinstance(node, fdl.Buildable):
    fields = {str(key): encode(value) for key, value in fdl.ordered_arguments(node).items()}
    kind = {} if type(node) is fdl.Config else {'kind': encode(type(node))}
    builder = fdl.get_callable(node)
    return {'config': _name_of(builder) or encode(builder), **kind, 'fields': fields}
  if name := _name_of(node):
    return {'object': name}
  if dataclasses.is_dataclass(type(node)) and (name := _name_of(type(node))):
    given = (field.name for field in dataclasses.fields(node) if field.init)
    return {'instance': name, 'fields': {key: encode(getattr(node, key)) for key in given}}
  return {'unsaved': tree.label(node)}


def _name_of(thing: Any) -> str | None:
  """`module:name`, or `path/file.py:name` for a user's file, if that leads back to `thing`."""
  module = sys.modules.get(getattr(thing, '__module__', None) or '')
  name = getattr(thing, '__qualname__', None)
  if module is None or name is None or _attribute(module, name) is not thing:
    return None
  return f'{experiment_registry.place_of(module)}:{name}'


def _is_inert(thing: Any) -> bool:
  """Whether this is a built-in config class, and so is safe for an untrusted file to name.

  Built-in functions are not safe, since some of them import a file that they are given.
  """
  kind = type(thing) if isinstance(thing, enum.Enum) else thing
  return (
    isinstance(kind, type)
    and is_built_in(kind)
    and (dataclasses.is_dataclass(kind) or issubclass(kind, BaseExperiment | Source | enum.Enum))
  )


def _attribute(holder: Any, name: str) -> Any:
  return functools.reduce(lambda part, step: getattr(part, step, None), name.split('.'), holder)
