"""Refuses an output flag that would overwrite an input, another output or a job's own file.

It is fine to overwrite anything else, such as the result of the same command.
"""

import argparse
import fnmatch
import functools
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import fiddle as fdl

from paxml_moe.config import knobs, saved
from paxml_moe.config.job import Job
from paxml_moe.errors import UserError
from paxml_moe.jobs.folder import JobFolder, is_own_name
from paxml_moe.launcher import outputs
from paxml_moe.storage import Path

# The files that are read from the folder of a model, adapters, a tokenizer or a tokenized corpus.
# An output with any other name may be written to such a folder.
_READ_FROM_A_FOLDER = (
  *('config.json', '*_config.json', '*.safetensors', '*.safetensors.index.json', '*.bin'),
  *('tokenize*', '*.model', 'vocab.*', 'merges.txt', '*_tokens*.json', 'chat_template*'),
)


def check_flags(flags: argparse.Namespace) -> None:
  """Checks the outputs against each other, and against the paths in the other flags."""
  for (flag, first), (other, second) in itertools.combinations(_outputs(flags), 2):
    if _is_read_as(second, first):
      raise _refusal(other, second, f'--{flag}')
  home = JobFolder(flags.job_log_dir).path if flags.job_log_dir else None
  # The --input of --mode=report is a job folder, which may hold the report.
  inputs = () if flags.mode == 'report' else ('input', 'task_dir', 'goldens')
  settings = {'--exp': flags.exp, '--against': flags.against, **flags.overrides.knobs}
  for flag, output in _outputs(flags):
    _check_job_folders(flag, output, home)
    if output.is_file():
      for name in inputs:
        if (place := getattr(flags, name)) and _is_part_of(output, place):
          raise _refusal(flag, output, f'--{name}')
      _check_settings(flag, output, settings)
      for place in filter(None, [flags.job_log_dir, *flags.folders]):
        _check_saved_job(flag, output, Path.of(place))


def check_job(flags: argparse.Namespace, job: Job, folder: JobFolder | None) -> None:
  """Checks the outputs against the job's folder, its source code, and the paths in its config."""
  for flag, output in _outputs(flags):
    _check_job_folders(flag, output, folder.path if folder else None)
    # A new --json file in a corpus's folder would be read as data from then on.
    if output.is_file() or flag == 'json':
      _check_datasets(flag, output, job.config.datasets)
    if not output.is_file():
      continue
    if folder:
      _check_saved_job(flag, output, folder.path)
    _check_settings(flag, output, knobs.values_of(job.experiment) | {'the config': job.config})
    if output.name.endswith('.py'):
      files = [vars(module).get('__file__') for module in list(sys.modules.values()) if module]
      _check_settings(flag, output, {"the experiment's code": files})


def _outputs(flags: argparse.Namespace) -> list[tuple[str, Path]]:
  return [(flag, Path.of(path)) for flag, path in outputs.named_by(flags).items()]


def _check_job_folders(flag: str, output: Path, home: Path | None) -> None:
  """Refuses a job's or a checkpoint's own file. `home` is this job's folder, which may be new."""
  for path in output, _real(output):
    while path != (folder := path.parent):
      is_home = home is not None and _real(folder) == _real(home)
      if is_own_name(path.name) and (is_home or (folder / saved.FILE_NAME).exists()):
        raise _refusal(flag, output, f'part of the job in {folder}')
      if path.name.startswith('checkpoint_') and (path / 'record').is_dir():
        raise _refusal(flag, output, f'part of the checkpoint {path}')
      path = folder


def _check_saved_job(flag: str, output: Path, folder: Path) -> None:
  """A job needs its own data to resume, whatever data this launch is given."""
  try:
    datasets = saved.File(folder / saved.FILE_NAME)['datasets']
  except UserError:  # The folder has no saved config yet, or a damaged one that the mode reports.
    return
  _check_datasets(flag, output, datasets, f' of the job in {folder}')


def _check_datasets(flag: str, output: Path, datasets: list[Any], whose: str = '') -> None:
  """Each dataset is a config, or the dict that a job folder saves for one."""
  for dataset in datasets:
    is_saved = isinstance(dataset, Mapping)
    get = dataset.get('fields', {}).get if is_saved else functools.partial(getattr, dataset)
    if any(_is_part_of(output, place) for place in _strings(get('data', None))):
      knob = 'TRAIN_DATA' if get('is_training', True) else 'EVAL_DATA'
      raise _refusal(flag, output, knob + whose)


def _check_settings(flag: str, output: Path, settings: Mapping[str, Any]) -> None:
  for name, value in settings.items():
    for text in _strings(value):
      file, is_code, _ = text.partition('.py:')
      place = _place(file + '.py' * bool(is_code), like=output)
      if place and _is_read_as(output, place):
        raise _refusal(flag, output, name)


def _refusal(flag: str, output: Path, what: str) -> UserError:
  return UserError(f'--{flag} would overwrite {what}: {output}. Name another place.')


def _strings(value: Any) -> Iterator[str]:
  """Every string in a value that may be a config, a dict or a list."""
  inner: Iterable[Any] = ()
  if isinstance(value, str | os.PathLike):
    yield os.fspath(value)
  elif isinstance(value, fdl.Buildable):
    inner = fdl.ordered_arguments(value).values()
  elif isinstance(value, Mapping):
    inner = [*value, *value.values()]
  elif isinstance(value, list | tuple):
    inner = value
  for child in inner:
    yield from _strings(child)


def _place(text: str, like: Path) -> Path | None:
  """The text as a path, if it could be one on the file system of `like`."""
  protocol = text.partition('://')[0] if '://' in text else 'file'
  protocols = [like.fs.protocol] if isinstance(like.fs.protocol, str) else like.fs.protocol
  return Path.of(text) if text and '\0' not in text and protocol in protocols else None


def _is_part_of(output: Path, data: str) -> bool:
  """Whether the output is among the data that a file, a folder, a glob or a Megatron stem names."""
  if (named := _place(data, like=output)) is None:
    return False
  for place in [named] if named.exists() else [named, *named.glob()]:
    stem = place.key.removesuffix('.bin').removesuffix('.idx')
    files = (Path(place.fs, key) for key in (place.key, f'{stem}.bin', f'{stem}.idx'))
    if any(_is_one_file(output, file) for file in files) or _is_inside(output, place):
      return True
  return False


def _is_read_as(output: Path, place: Path) -> bool:
  """Whether the output is the file `place`, or one that is read from a folder at `place`."""
  is_read = any(fnmatch.fnmatchcase(output.name, name) for name in _READ_FROM_A_FOLDER)
  return _is_one_file(output, place) or (is_read and _real(output.parent) == _real(place))


def _is_inside(output: Path, folder: Path) -> bool:
  """Whether the output lies in the folder, either as a symbolic link or as its target."""
  paths = (_real(output), _real(output.parent) / output.name)
  return any(path.key.startswith(f'{_real(folder).key}/') for path in paths)


def _is_one_file(first: Path, second: Path) -> bool:
  if (
    first.is_local and second.is_local and os.path.exists(first.key) and os.path.exists(second.key)
  ):
    # Only regular files can overwrite each other. Two outputs may both be /dev/stdout.
    return os.path.isfile(first.key) and os.path.samefile(first.key, second.key)
  return _real(first) == _real(second)


def _real(path: Path) -> Path:
  return Path(path.fs, os.path.realpath(path.key)) if path.is_local else path
