"""Writes a mode's results, and checks the output flags before the work begins.

An output must be writable, and must not overwrite an input, another output or a job's own file. It
may overwrite anything else, such as the result of the same command.
"""

import argparse
import fnmatch
import functools
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

import fiddle as fdl

from paxml_moe.config import knobs, saved
from paxml_moe.config.job import Job
from paxml_moe.errors import RunError, UserError
from paxml_moe.jobs.folder import JobFolder, is_own_name
from paxml_moe.storage import Path

_WRITES_A_FOLDER = ('export', 'tokenize')
# The files that are read from the folder of a model, adapters, a tokenizer or a tokenized corpus.
# An output with any other name may be written to such a folder.
_READ_FROM_A_FOLDER = (
  *('config.json', '*_config.json', '*.safetensors', '*.safetensors.index.json', '*.bin'),
  *('tokenize*', '*.model', 'vocab.*', 'merges.txt', '*_tokens*.json', 'chat_template*'),
)


def write(file: str, content: bytes | str) -> None:
  try:
    Path.of(file).write(content)
  except OSError as error:
    raise RunError(f'Cannot write {file}: {error.strerror or error}.') from error


def named_by(flags: argparse.Namespace) -> dict[str, Path]:
  """The path given to each output flag, by the flag's name."""
  given = {flag: getattr(flags, flag) for flag in ('output', 'json', 'junit')}
  return {flag: Path.of(path) for flag, path in given.items() if path}


def check_writable(flags: argparse.Namespace) -> None:
  for flag, path in named_by(flags).items():
    try:
      _try_writing(path, is_folder=flag == 'output' and flags.mode in _WRITES_A_FOLDER)
    except (OSError, NotImplementedError) as error:
      reason = getattr(error, 'strerror', None) or str(error) or 'it is read-only'
      raise UserError(f'Cannot write {getattr(flags, flag)}: {reason.rstrip(".")}.') from error


def _try_writing(path: Path, is_folder: bool) -> None:
  if path.is_dir() and not is_folder:
    raise OSError('it is a folder')
  folder = path if path.is_dir() else path.parent
  if not path.is_local:
    (trial := folder / f'.trial-{uuid.uuid4().hex}').write('')
    trial.remove()
  elif is_folder or not os.path.exists(path.key):
    folder.make_dir()
    tempfile.TemporaryFile(dir=folder.key).close()
  elif not os.access(path.key, os.W_OK):
    raise OSError('it is read-only')


def check_overwrites(
  flags: argparse.Namespace, job: Job | None = None, folder: JobFolder | None = None
) -> None:
  """Checks the outputs against the flags, and against the job and its folder if these are known."""
  folder = folder or (JobFolder(flags.job_log_dir) if flags.job_log_dir else None)
  for flag, output in named_by(flags).items():
    if what := next(_overwritten(flags, flag, job, folder.path if folder else None), None):
      raise UserError(f'--{flag} would overwrite {what}: {output}. Name another place.')


def _overwritten(
  flags: argparse.Namespace, flag: str, job: Job | None, home: Path | None
) -> Iterator[str]:
  """Names all that an output flag would overwrite. `home` is the job folder, which may be new."""
  output = (others := named_by(flags)).pop(flag)
  yield from (f'--{other}' for other, place in others.items() if _is_read_as(output, place))
  yield from _jobs_holding(output, home)
  # A new --json file in a corpus's folder would be read as data from then on.
  if job and (output.is_file() or flag == 'json'):
    yield from _datasets_holding(output, job.config.datasets)
  if not output.is_file():
    return
  # The --input of --mode=report is a job folder, which may hold the report.
  for name in () if flags.mode == 'report' else ('input', 'task_dir', 'goldens'):
    if any(_is_part_of(output, place) for place in _strings(getattr(flags, name))):
      yield f'--{name}'
  settings = {'--exp': flags.exp, '--against': flags.against, **flags.overrides.knobs}
  if job:
    settings |= knobs.values_of(job.experiment) | {'the config': job.config}
  if job and output.name.endswith('.py'):
    modules = filter(None, list(sys.modules.values()))
    settings["the experiment's code"] = [vars(module).get('__file__') for module in modules]
  for name, value in settings.items():
    for file, is_code, _ in (text.partition('.py:') for text in _strings(value)):
      if (place := _place(file + '.py' * bool(is_code), output)) and _is_read_as(output, place):
        yield name
  # Also protect the data that each job's saved config names, since the job needs it to resume.
  for folder in map(Path.of, filter(None, [home, *flags.folders])):
    try:
      datasets = saved.File(folder / saved.FILE_NAME)['datasets']
    except UserError:  # The folder has no saved config yet, or a damaged one that the mode reports.
      continue
    yield from (f'{knob} of the job in {folder}' for knob in _datasets_holding(output, datasets))


def _jobs_holding(output: Path, home: Path | None) -> Iterator[str]:
  """Names each job or checkpoint that has the output among its own files."""
  for path in output, _real(output):
    while path != (folder := path.parent):
      is_home = home is not None and _real(folder) == _real(home)
      if is_own_name(path.name) and (is_home or (folder / saved.FILE_NAME).exists()):
        yield f'part of the job in {folder}'
      if path.name.startswith('checkpoint_') and (path / 'record').is_dir():
        yield f'part of the checkpoint {path}'
      path = folder


def _datasets_holding(output: Path, datasets: list[Any]) -> Iterator[str]:
  """The knobs of the datasets that read the output. Each is a config, or a saved config's dict."""
  for dataset in datasets:
    is_saved = isinstance(dataset, Mapping)
    get = dataset.get('fields', {}).get if is_saved else functools.partial(getattr, dataset)
    if any(_is_part_of(output, place) for place in _strings(get('data', None))):
      yield 'TRAIN_DATA' if get('is_training', True) else 'EVAL_DATA'


def _strings(value: Any) -> list[str]:
  """Every string in a value that may be a config, a dict or a list."""
  if isinstance(value, fdl.Buildable):
    return _strings(list(fdl.ordered_arguments(value).values()))
  if isinstance(value, Mapping):
    return _strings([*value, *value.values()])
  if isinstance(value, list | tuple):
    return [text for child in value for text in _strings(child)]
  return [os.fspath(value)] if isinstance(value, str | os.PathLike) else []


def _place(text: str, like: Path) -> Path | None:
  """The text as a path, if it could be one on the file system of `like`."""
  protocol = text.partition('://')[0] if '://' in text else 'file'
  protocols = [like.fs.protocol] if isinstance(like.fs.protocol, str) else like.fs.protocol
  return Path.of(text) if text and '\0' not in text and protocol in protocols else None


def _is_part_of(output: Path, data: str) -> bool:
  """Whether the output is among the data that a file, a folder, a glob or a Megatron stem names."""
  if (named := _place(data, like=output)) is None:
    return False
  # The output may be a symbolic link, so check both where it points and where the link itself is.
  spellings = (_real(output).key, (_real(output.parent) / output.name).key)
  for place in [named] if named.exists() else [named, *named.glob()]:
    stem = place.key.removesuffix('.bin').removesuffix('.idx')
    files = (Path(place.fs, key) for key in (place.key, f'{stem}.bin', f'{stem}.idx'))
    is_inside = any(key.startswith(f'{_real(place).key}/') for key in spellings)
    if is_inside or any(_is_one_file(output, file) for file in files):
      return True
  return False


def _is_read_as(output: Path, place: Path) -> bool:
  """Whether the output is the file `place`, or one that is read from a folder at `place`."""
  is_read = any(fnmatch.fnmatchcase(output.name, name) for name in _READ_FROM_A_FOLDER)
  return _is_one_file(output, place) or (is_read and _real(output.parent) == _real(place))


def _is_one_file(first: Path, second: Path) -> bool:
  if all(path.is_local and os.path.exists(path.key) for path in (first, second)):
    # Only regular files can overwrite each other. Two outputs may both be /dev/stdout.
    return os.path.isfile(first.key) and os.path.samefile(first.key, second.key)
  return _real(first) == _real(second)


def _real(path: Path) -> Path:
  return Path(path.fs, os.path.realpath(path.key)) if path.is_local else path
