"""How a job was launched, as JSON, so that its folder alone can launch it again."""

import glob
import json
import logging
import os
import sys
from typing import Any, NamedTuple

from paxml_moe.base_experiment import BaseExperiment
from paxml_moe.config import knobs, saved
from paxml_moe.config.job import Job, Overrides
from paxml_moe.config.values import Typed
from paxml_moe.errors import UserError
from paxml_moe.storage import Path

_log = logging.getLogger(__name__)

FILE_NAME = 'launch.json'
_KEYS = ('experiment', 'mini', 'cpu_devices', 'knobs', 'edits', 'directory', 'absolute_paths')
_PATH_KNOBS: tuple[str, ...] = ('TRAIN_DATA', 'EVAL_DATA', 'TOKENIZER', 'HF_MODEL', 'INIT_FROM')
_PATH_KNOBS += ('LORA_FROM', 'TEACHER', 'REWARD')
_BUILT_IN_NAMES = ('bytes', 'synthetic', 'python-stdlib')


class Recipe(NamedTuple):
  experiment: type[BaseExperiment]
  overrides: Overrides
  mini: bool = False
  cpu_devices: int | None = None


def dumps(job: Job, cpu_devices: int | None) -> str:
  """The recipe as JSON. If any value has no importable name, the experiment is left out."""
  experiment, mini = knobs.as_written(type(job.experiment))
  paths = {name: getattr(job.experiment, name) for name in job.knobs_in_use & {*_PATH_KNOBS}}
  content = {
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
      name: saved.encode(whole)
      for name, value in sorted(paths.items())
      if (whole := _absolute(value)) != value
    },
  }
  if '"unsaved":' in json.dumps(content):
    content['experiment'] = None
  return json.dumps(content, indent=1) + '\n'


def load(folder: Path) -> Recipe:
  """The folder's class and overrides, or where it has none, its saved config."""
  tree = folder / saved.FILE_NAME
  content = saved.read(str(folder / FILE_NAME), _KEYS) if (folder / FILE_NAME).exists() else {}
  if content.get('experiment') is None:
    _log.info('%s names no class, so this runs its %s, which has no knobs.', folder, tree.name)
    return Recipe(saved.load(str(tree)), Overrides(), False, content.get('cpu_devices'))
  sys.path.append(content['directory'])  # Where a module of the user's was found.
  try:
    experiment = saved.decode(content['experiment'], str(folder))
  except UserError as error:
    raise UserError(f'{error} Name the class with --exp, or use --exp={tree}.') from None
  values = content['knobs'] | (
    {} if content['directory'] == os.getcwd() else content['absolute_paths']
  )
  overrides = Overrides(
    {name: _decode(value, name) for name, value in values.items()},
    [
      one if isinstance(one, str) else (one[0], _decode(one[1], one[0])) for one in content['edits']
    ],
  )
  return Recipe(experiment, overrides, content['mini'], content['cpu_devices'])


def directory_of(folder: Path) -> str:
  """The working folder of the job's latest launch, or this one's if that is not known."""
  try:
    return saved.read(str(folder / FILE_NAME), _KEYS)['directory']
  except UserError:
    return os.getcwd()


def _encode(value: Any) -> Any:
  return {'typed': str(value)} if isinstance(value, Typed) else saved.encode(value)


def _decode(value: Any, name: str) -> Any:
  is_typed = isinstance(value, dict) and 'typed' in value
  return Typed(value['typed']) if is_typed else saved.decode(value, name)


def _absolute(value: Any) -> Any:
  """The value with each local path in it made absolute."""
  if isinstance(value, dict):
    return {_absolute(name): weight for name, weight in value.items()}
  if isinstance(value, list | tuple):
    return type(value)(map(_absolute, value))
  if not isinstance(value, str) or value in _BUILT_IN_NAMES:
    return value
  is_here = os.path.exists(value.partition('.py:')[0] + '.py' * ('.py:' in value)) or next(
    glob.iglob(value, recursive=True), None
  )
  return os.path.abspath(value) if is_here else value
