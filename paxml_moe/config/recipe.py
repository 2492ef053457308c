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

_KEYS = ('experiment', 'mini', 'cpu_devices', 'knobs', 'edits', 'directory', 'absolute_paths')
# The knobs that can hold file paths, and the config fields that they set.
_PATH_KNOBS: tuple[str, ...] = ('TRAIN_DATA', 'EVAL_DATA', 'TOKENIZER', 'HF_MODEL', 'INIT_FROM')
_PATH_KNOBS += ('LORA_FROM', 'TEACHER', 'REWARD', 'TOOLS', 'CHAT_TEMPLATE', 'KEEP_EXPERTS')
_FUNCTION_KNOBS = ('REWARD', 'TOOLS')
_PATH_FIELDS = ('data', 'tokenizer', 'path', 'paths', 'model', 'reward', 'tools', 'chat_template')


class Recipe(NamedTuple):
  experiment: type[BaseExperiment]
  overrides: Overrides
  mini: bool = False
  cpu_devices: int | None = None


def encode(job: Job, cpu_devices: int | None) -> dict[str, Any]:
  """The content of launch.json. If any value has no importable name, the experiment is left out."""
  experiment, mini = knobs.as_written(type(job.experiment))
  paths = {name: getattr(job.experiment, name) for name in job.knobs_in_use & {*_PATH_KNOBS}}
  if isinstance(ranking := paths.get('KEEP_EXPERTS'), dict):  # The file has been read by now.
    paths['KEEP_EXPERTS'] = ranking.get('file')
  content: dict[str, Any] = {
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
  # A model opens without its rewards and tools.
  needed = {name: value for name, value in content['knobs'].items() if name not in _FUNCTION_KNOBS}
  if '"unsaved":' in json.dumps(content | {'knobs': needed}):
    content['experiment'] = None
  return stand_in.added_to(content, job.experiment)


def load(folder: Path) -> Recipe:
  """The experiment class and overrides that a job folder was launched with.

  If the folder names no class, or needs untrusted code, this falls back to its saved config tree.
  """
  launch, why = _launch_in(folder), f'{folder} names no class.'
  if launch and launch.is_trusted:  # The user's modules were imported from the launch directory.
    sys.path.extend(dict.fromkeys([launch['directory'], launch.as_written['directory']]))
  if launch and launch['experiment'] is not None:
    try:
      return Recipe(_experiment(launch), _overrides(launch), launch['mini'], launch['cpu_devices'])
    except saved.RefusedCodeError as refusal:
      why = str(refusal)
  experiment = stand_in.around_tree(read_tree(folder).experiment(), launch)
  _log.info('%s\nThis runs its %s instead, which takes paths and no knobs.', why, saved.FILE_NAME)
  return Recipe(experiment, Overrides(), False, launch['cpu_devices'] if launch else None)


def read_tree(folder: Path) -> saved.File:
  """The folder's saved config, with relative paths corrected for the working directory."""
  tree = saved.File(folder / saved.FILE_NAME)
  if launch := _launch_in(folder):
    tree.update({name: _from_here(launch, name, tree[name]) for name in ('task', 'datasets')})
  return tree


def with_paths_as_now(
  folder: Path, old: Mapping[str, str], new: Mapping[str, str]
) -> dict[str, str]:
  """The `old` settings, with each path spelt as in `new` if both lead to the same file."""
  try:
    then = saved.File(folder / saved.LAUNCH_FILE_NAME, _KEYS).resolve
  except UserError:
    then = functools.partial(relocation.Move.of(folder, None).from_directory, os.getcwd())

  def is_same(before: str, now: str) -> bool:
    with contextlib.suppress(ValueError, SyntaxError):
      files = nesting.map_strings(then, ast.literal_eval(before))
      return files == nesting.map_strings(relocation.absolute, ast.literal_eval(now))
    return False

  changed = (name for name in old if new.get(name, old[name]) != old[name])
  return {**old, **{name: new[name] for name in changed if is_same(old[name], new[name])}}


def _launch_in(folder: Path) -> saved.File | None:
  file = folder / saved.LAUNCH_FILE_NAME
  return saved.File(file, _KEYS) if file.exists() else None  # Release 0.1.0 wrote no launch file.


def _experiment(launch: saved.File) -> type[BaseExperiment]:
  # A fiddler (a function that edits the config) may be defined in the experiment's module. So a job
  # that uses one imports its experiment class, instead of rebuilding it from saved knobs.
  has_fiddler = any(isinstance(edit, str) for edit in launch['edits'])
  # A notebook's class may be gone by now, or have been defined anew.
  name = str(launch['experiment'].get('object'))
  is_notebooks = name.startswith('__main__:')
  avoids_import = launch.avoids_importing(name) or is_notebooks
  if avoids_import and not has_fiddler and (equal := stand_in.of_knobs(launch)):
    return equal
  try:
    return launch.decode(launch['experiment'], 'The experiment')
  except saved.RefusedCodeError:
    raise
  except UserError as error:
    if is_notebooks:
      raise saved.RefusedCodeError(f'{launch.path} names a class of a notebook.') from None
    tree = launch.path.parent / saved.FILE_NAME
    raise UserError(f'{error} Name the class with --exp, or use --exp={tree}.') from None


def _overrides(launch: saved.File) -> Overrides:
  # If the working directory has changed, path knobs take their recorded absolute values.
  encoded, written = dict(launch['knobs']), launch.as_written
  for name, moved in launch['absolute_paths'].items():
    has_moved = moved != written['absolute_paths'][name]
    if os.getcwd() != (launch['directory'] if has_moved else written['directory']):
      encoded[name] = moved
  settings = {name: _decode(launch, value, name) for name, value in encoded.items()}
  return Overrides(settings, [_edit(launch, edit) for edit in launch['edits']])


def _edit(launch: saved.File, edit: Any) -> tuple[str, Any] | str:
  if isinstance(edit, str):  # The name of a fiddler.
    launch.check(edit)
    return edit
  path, value = edit[0], _decode(launch, edit[1], edit[0])
  # A string override of a field that holds a layer config is imported as a class. Field types are
  # not known here, so any string that looks like an import name needs the job to be trusted.
  parsed = values.parse(value) if isinstance(value, Typed) else None
  if not isinstance(parsed, float | None) and re.search('[.:]', value + repr(parsed)):
    launch.check(value)
  return path, value


def _from_here(launch: saved.File, field: str, value: Any) -> Any:
  """A field's encoded value, in which paths are absolute if they would now name another file."""
  match value:
    case {'dict': dict(mixture)} if field in _PATH_FIELDS:
      return {'dict': {_from_here(launch, field, part): share for part, share in mixture.items()}}
    case dict():
      return {
        key: _from_here(launch, field if key == 'tuple' else key, item)
        for key, item in value.items()
      }
    case list():
      return [_from_here(launch, field, item) for item in value]
    case str() if field in _PATH_FIELDS:
      absolute = launch.resolve(value)
      return value if absolute == relocation.absolute(value) else absolute
  return value


def _encode(value: Any) -> Any:
  return {'typed': str(value)} if isinstance(value, Typed) else saved.encode(value)


def _decode(launch: saved.File, value: Any, name: str) -> Any:
  if not (isinstance(value, dict) and 'typed' in value):
    return launch.decode(value, name)
  # Command-line text such as [/a,/b] must be parsed to find the paths and the code that it names.
  parsed = values.parse(typed := Typed(value['typed']))
  moved = nesting.map_strings(launch.move, parsed)
  if re.search('reward|tools|xla', name, re.IGNORECASE) and not launch.is_trusted:
    return launch.decode(saved.encode(moved), name)
  return typed if moved == parsed else moved
