"""The files of a job folder."""

import contextlib
import json
import logging
import os
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from paxml_moe import processes
from paxml_moe.config import saved, tree
from paxml_moe.config.job import Job
from paxml_moe.errors import RunError, UserError

_log = logging.getLogger(__name__)
_SETTINGS = 'model_params.txt'
_FULL_DISK_SIGNS = ('No space left on device', 'Disk quota exceeded', 'File too large')


class JobFolder:
  def __init__(self, path: str | os.PathLike[str]) -> None:
    self.path = epath.Path(path)
    self.is_local = '://' not in str(path)
    if self.is_local:
      self.path = epath.Path(os.path.abspath(os.path.expanduser(path)))
    self.checkpoints = self.path / 'checkpoints'
    self.summaries = self.path / 'summaries'
    self.metrics = StepLog(self.path / 'metrics.jsonl', self.is_local)
    self.layer_metrics = StepLog(self.path / 'layer_metrics.jsonl', self.is_local)

  def create(self) -> None:
    with self._explaining_refusal():
      self.path.mkdir(parents=True, exist_ok=True)

  @contextlib.contextmanager
  def locked(self) -> Iterator[None]:
    """Keeps a second launcher out. The system drops the lock however this process ends."""
    import filelock

    self.create()
    with contextlib.ExitStack() as held:
      in_use = False
      if self.is_local and processes.is_leader():
        with self._explaining_refusal():
          try:
            held.enter_context(filelock.FileLock(self.path / '.lock', blocking=False))
          except filelock.Timeout:
            in_use = True
      if any(processes.gather(in_use)):
        raise UserError(
          f'{self.path} is in use by another launcher. Stop it, or choose another --job_log_dir.'
        )
      self._check_shared()
      yield

  def write(self, name: str, text: str) -> None:
    """Replaces a file in one step."""
    if processes.is_leader():
      with explaining_write_errors(self.path / name):
        draft = self.path / f'.{name}.draft'
        draft.write_text(text)
        draft.replace(self.path / name)

  def write_config(self, job: Job) -> None:
    """Once for people to read, and once for `--exp` to run again."""
    self.write(_SETTINGS, ''.join(f'{path} : {text}\n' for path, text in job.settings().items()))
    self.write(saved.FILE_NAME, saved.dumps(job.name, job.config))

  def read_settings(self) -> dict[str, str]:
    path = self.path / _SETTINGS
    text = path.read_bytes().decode('utf-8-sig', 'replace') if path.exists() else ''
    lines = (line.rstrip('\r').partition(' : ') for line in text.split('\n'))
    return {name: value for name, colon, value in lines if colon}

  def record_changes(self, step: int, old: dict[str, str], new: dict[str, str]) -> None:
    """Logs how the config differs from the checkpoint's, and adds that to the folder's record."""
    # A knob that the checkpoint's release lacked shows in the tree, if it has any effect.
    new = {name: text for name, text in new.items() if name in old or not name.isupper()}
    if not (changes := tree.differences(old, new)):
      return
    _log.info('Changed since step %d:\n%s', step, tree.abridged(changes))
    steps = 'task.train.num_train_steps'
    if old[steps] != new[steps]:
      verb = 'stretched' if int(new[steps]) > int(old[steps]) else 'shrunk'
      _log.warning(
        'The learning-rate schedule has %s from %s to %s steps.', verb, old[steps], new[steps]
      )
    if any(change.startswith('task.train.initial_weights') for change in changes):
      _log.warning(
        'A run that resumes keeps its own weights. To start from other initial weights, such as '
        "INIT_FROM's, give a new --job_log_dir."
      )
    path = self.path / 'config_changes.txt'
    earlier = path.read_text() if path.exists() else ''
    entry = f'After step {step}:\n' + ''.join(f'  {change}\n' for change in changes)
    if not earlier.endswith(entry):
      self.write(path.name, earlier + entry)

  def _check_shared(self) -> None:
    """Otherwise each process would keep its part of a checkpoint where the others cannot see it."""
    if len(names := processes.gather(f'.probe-{uuid.uuid4().hex}')) == 1:
      return
    self.write(names[0], '')
    processes.gather('written')
    seen = processes.gather((self.path / names[0]).exists())
    if processes.is_leader():
      (self.path / names[0]).unlink()
    if not all(seen):
      raise UserError(
        f'Process {seen.index(False)} does not see the job folder of process 0. --job_log_dir must '
        'be one folder that all of them share.'
      )

  @contextlib.contextmanager
  def _explaining_refusal(self) -> Iterator[None]:
    try:
      yield
    except OSError as error:
      raise UserError(f'Cannot use {self.path} as the job folder: {error.strerror}.') from error


class StepLog:
  """A JSON Lines file whose lines have rising `step`s."""

  def __init__(self, path: epath.Path, is_local: bool) -> None:
    self.path, self._is_local = path, is_local
    self._unsent: list[str] = []  # An object store cannot append, so it gets lines in batches.

  def read(self) -> Iterator[dict[str, Any]]:
    return (row for row, _ in self._rows())

  def rewind(self, step: int) -> None:
    """Drops the lines after `step`, which the run is about to repeat."""
    size = max((end for row, end in self._rows() if row['step'] <= step), default=0)
    with explaining_write_errors(self.path):
      if not self._is_local:
        self.path.write_bytes(self.path.read_bytes()[:size] if size else b'')
      else:
        self.path.touch()
        os.truncate(self.path, size)

  def append(self, row: Mapping[str, Any]) -> None:
    line = json.dumps(row, allow_nan=False) + '\n'
    if not self._is_local:
      self._unsent.append(line)
      return
    with explaining_write_errors(self.path), open(self.path, 'a') as file:
      file.write(line)

  def make_durable(self) -> None:
    with explaining_write_errors(self.path):
      if self._is_local:
        with open(self.path, 'a') as file:
          os.fsync(file.fileno())
      elif self._unsent:
        self.path.write_text(self.path.read_text() + ''.join(self._unsent))
        self._unsent.clear()

  def _rows(self) -> Iterator[tuple[dict[str, Any], int]]:
    """Each row, and the offset at which it ends. A line that a kill cut short is no row."""
    if not self.path.exists():
      return
    end = 0
    with self.path.open('rb') as file:
      for line in file:
        end += len(line)
        with contextlib.suppress(ValueError):
          if line.endswith(b'\n'):
            yield json.loads(line), end


@contextlib.contextmanager
def explaining_write_errors(path: epath.Path, *kinds: type[Exception]) -> Iterator[None]:
  """`kinds` are what a library raises in the place of an `OSError`."""
  caught: tuple[type[Exception], ...] = (OSError, *kinds)
  try:
    yield
  except caught as error:
    text = f'{error} {error.__cause__ or ""}'.strip()
    sign = next((sign for sign in _FULL_DISK_SIGNS if sign in text), None)
    cause = f'the disk is full ({sign})' if sign else text.partition('\n')[0][:300]
    raise RunError(
      f'Cannot write {path}: {cause}. Every finished checkpoint is intact. Once that is put right, '
      'the same command resumes.'
    ) from error
