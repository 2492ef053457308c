"""How a job was launched, as JSON, so that its folder alone can launch it again."""

import ast
import contextlib
import functools
import json
import logging
import os
import re
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import knobs, relocation, saved, stand_in, values
from paxml_moe.config.job import Job, Overrides
from paxml_moe.config.values import Typed
from paxml_moe.errors import UserError
from paxml_moe.storage import Path
from paxml_moe.utils import nesting

_log = logging.getLogger(__name__)

FILE_NAME = 'launch.json'
_KEYS = ('experiment', 'mini', 'cpu_devices', 'knobs', 'edits', 'directory', 'absolute_paths')
# The knobs that can hold file paths, and the config fields that they set.
_PATH_KNOBS: tuple[str, ...] = ('TRAIN_DATA', 'EVAL_DATA', 'TOKENIZER', 'HF_MODEL', 'INIT_FROM')
_PATH_KNOBS += ('LORA_FROM', 'TEACHER', 'REWARD', 'TOOLS')
_PATH_FIELDS = ('data', 'tokenizer', 'path', 'model', 'reward', 'tools')


class Recipe(NamedTuple):
  experiment: type[BaseExperiment]
  overrides: Overrides
  mini: bool = False
  cpu_devices: int | None = None


def dumps(job: Job, cpu_devices: int | None) -> str:
  """The recipe as JSON. If any value has no importable name, the experiment is left out."""
  experiment, mini = knobs.as_written(type(job.experiment))
  paths = {name: getattr(job.experiment, name) for name in job.knobs_in_use & {*_PATH_KNOBS}}
  content: dict[str, Any] = {
    'format_version': saved.FORMAT_VERSION,
    'experiment': saved.encode(experiment),
    'mini': mini,
    'cpu_devices': cpu_devices,
    'knobs': {name: _encode(value) for name, value in job.overrides.knobs.items()},
    'edits': [
      edit if isinstance(edit, str) else [edit[0], _encode(edit[1])] for edit in job.overrides.edits
    ],
    'directory': os.getcwd(),
    'absolute_paths': {
      name: saved.encode(absolute)
      for name, value in sorted(paths.items())
      if (absolute := nesting.map_strings(relocation.absolute, value)) != value
    },
  }
  if '"unsaved":' in json.dumps(content):
    content['experiment'] = None
  if (launch := stand_in.launch_of(job.experiment)) is None:
    content['stand_in'] = stand_in.encode(job.experiment)
  else:
    content = _with_original_class(content, launch, job.experiment)
  return json.dumps(content, indent=1) + '\n'


def load(folder: Path) -> Recipe:
  """The experiment class and overrides that a job folder was launched with.

  If the folder names no class, or needs untrusted code, this falls back to its saved config tree.
  """
  tree = folder / saved.FILE_NAME
  if not (folder / FILE_NAME).exists():
    _log.info('%s names no class, so this runs its %s, which has no knobs.', folder, tree.name)
    return Recipe(saved.load(str(tree)), Overrides())
  launch = saved.read(str(folder / FILE_NAME), _KEYS)
  why = f'{folder} names no class.'
  if launch.permission.is_trusted:  # The user's modules were imported from the launch directory.
    sys.path.extend(dict.fromkeys([launch.move(launch['directory']), launch['directory']]))
  if launch['experiment'] is not None:
    try:
      return Recipe(_experiment(launch), _overrides(launch), launch['mini'], launch['cpu_devices'])
    except saved.RefusedCodeError as refusal:
      why = str(refusal)
  experiment = saved.experiment_of(read_tree(folder))
  _log.info('%s\nThis runs its %s instead, which takes paths and no knobs.', why, tree.name)
  return Recipe(stand_in.around_tree(experiment, launch), Overrides(), False, launch['cpu_devices'])


def read_tree(folder: Path) -> saved.File:
  """The folder's saved config, with relative paths corrected for the working directory."""
  tree = saved.read(str(folder / saved.FILE_NAME))
  if (folder / FILE_NAME).exists():
    launch = saved.read(str(folder / FILE_NAME), _KEYS)
    tree.update(_with_paths_from_here(launch, {name: tree[name] for name in ('task', 'datasets')}))
  return tree


def with_paths_as_now(
  folder: Path, old: Mapping[str, str], new: Mapping[str, str]
) -> dict[str, str]:
  """The `old` settings, with each path spelt as in `new` if both lead to the same file."""
  try:
    launch = saved.read(str(folder / FILE_NAME), _KEYS)
    then = functools.partial(launch.move.from_directory, launch['directory'])
  except UserError:
    then = functools.partial(relocation.Move.of(folder, None).from_directory, os.getcwd())

  def is_same(before: str, now: str) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
      files = nesting.map_strings(then, ast.literal_eval(before))
      return files == nesting.map_strings(relocation.absolute, ast.literal_eval(now))
    return False

  changed = (name for name in old if new.get(name, old[name]) != old[name])
  return {**old, **{name: new[name] for name in changed if is_same(old[name], new[name])}}


def _with_original_class(
  content: dict[str, Any], launch: saved.File, experiment: BaseExperiment
) -> dict[str, Any]:
  """Keeps the user's class in launch.json when a rebuilt stand-in ran in its place."""
  kept = {name: launch.get(name) for name in ('experiment', 'stand_in', 'script')}
  # A saved config runs without the first launch's overrides, which the user's class still needs.
  if isinstance(experiment, saved.SavedExperiment):
    kept |= {name: launch[name] for name in ('mini', 'knobs', 'absolute_paths')}
    kept['edits'] = launch['edits'] + content['edits']
    kept['directory'] = launch.move(launch['directory'])
  if not launch.permission.is_trusted:
    kept[saved.UNTRUSTED] = True
  return content | kept


def _experiment(launch: saved.File) -> type[BaseExperiment]:
  permission, name = launch.permission, str(launch['experiment'].get('object'))
  avoids_import = permission.is_in_script(name) or not permission.is_trusted
  # A fiddler (a function that edits the config) may be defined in the experiment's module. A job
  # that uses one therefore imports the real class.
  has_fiddler = any(isinstance(edit, str) for edit in launch['edits'])
  if avoids_import and not has_fiddler and (equal := stand_in.of_knobs(launch)):
    return equal
  try:
    return launch.decode(launch['experiment'], 'The experiment')
  except saved.RefusedCodeError:
    raise
  except UserError as error:
    tree = Path.of(permission.file).parent / saved.FILE_NAME
    raise UserError(f'{error} Name the class with --exp, or use --exp={tree}.') from None


def _overrides(launch: saved.File) -> Overrides:
  # If the working directory has changed, path knobs take their recorded absolute values.
  absolute, directory = {}, launch['directory']
  for name, value in launch.as_written['absolute_paths'].items():
    moved = launch['absolute_paths'][name]
    if os.getcwd() != (directory if moved == value else launch.move(directory)):
      absolute[name] = moved
  settings = {
    name: _decode(launch, value, name) for name, value in (launch['knobs'] | absolute).items()
  }
  return Overrides(settings, [_edit(launch, edit) for edit in launch['edits']])


def _edit(launch: saved.File, edit: Any) -> tuple[str, Any] | str:
  if isinstance(edit, str):  # The name of a fiddler: a function that edits the config.
    launch.check(edit)
    return edit
  path, value = edit[0], _decode(launch, edit[1], edit[0])
  # Text that is assigned to a template field is imported as a class. We cannot tell here which
  # paths are template fields, so any text that looks like an import name needs trust.
  parsed = values.parse(value) if isinstance(value, Typed) else None
  if not isinstance(parsed, float | None) and re.search('[.:]', value + repr(parsed)):
    launch.check(value)
  return path, value


def _with_paths_from_here(launch: saved.File, node: Any) -> Any:
  def from_here(name: str) -> str:
    absolute = launch.move.from_directory(launch['directory'], name)
    return name if absolute == relocation.absolute(name) else absolute

  def of_field(name: str, value: Any) -> Any:
    match value:
      case {'dict': dict(mixture)} if name in _PATH_FIELDS:
        return {'dict': {from_here(part): weight for part, weight in mixture.items()}}
      case {'tuple': list(items)}:
        return {'tuple': of_field(name, items)}
      case list():
        return [of_field(name, item) for item in value]
      case dict():
        return {key: of_field(key, item) for key, item in value.items()}
    return from_here(value) if isinstance(value, str) and name in _PATH_FIELDS else value

  return of_field('', node)


def _encode(value: Any) -> Any:
  return {'typed': str(value)} if isinstance(value, Typed) else saved.encode(value)


def _decode(launch: saved.File, value: Any, name: str) -> Any:
  if not (isinstance(value, dict) and 'typed' in value):
    return launch.decode(value, name)
  # Command-line text such as [/a,/b] must be parsed to find the paths and the code that it names.
  parsed = values.parse(typed := Typed(value['typed']))
  moved = nesting.map_strings(launch.move, parsed)
  if re.search('reward|tools|xla', name, re.IGNORECASE) and not launch.permission.is_trusted:
    return launch.decode(saved.encode(moved), name)
  return typed if moved == parsed else moved
