"""The files of a job folder."""

import contextlib
import difflib
import logging
import os
import uuid
from collections.abc import Iterator

from etils import epath

from paxml_moe.config import recipe, saved, tree
from paxml_moe.config.job import Job
from paxml_moe.errors import UserError
from paxml_moe.jobs.step_log import StepLog
from paxml_moe.jobs.write_errors import explaining_write_errors
from paxml_moe.system import processes

_log = logging.getLogger(__name__)
_SETTINGS = 'model_params.txt'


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

  @property
  def has_job(self) -> bool:
    return (self.path / saved.FILE_NAME).exists()

  @property
  def owner(self) -> 'JobFolder':
    """The job folder that this is, or whose checkpoint or checkpoints/ it is."""
    inside = (path for path in (self.path, self.path.parent) if path.name == self.checkpoints.name)
    is_own = self.has_job or self.checkpoints.is_dir()
    return self if is_own else JobFolder(next((one.parent for one in inside), self.path))

  def nearest_job(self) -> str:
    """A sentence on the job folder whose path is most like this one, if there is any near."""
    home = next((path for path in self.path.parents if path.is_dir()), self.path)
    pattern = '*/' * (len(self.path.parts) - len(home.parts)) + saved.FILE_NAME
    found = [str(file.parent) for file in home.glob(pattern) if file.parent != self.path]
    nearest = difflib.get_close_matches(str(self.path), found, n=1, cutoff=0)
    return f' The nearest job folder is {nearest[0]}.' if nearest else ''

  def read_recipe(self) -> recipe.Recipe:
    if not self.owner.has_job:
      raise UserError(f'There is no job in {self.path}, so --exp is needed.{self.nearest_job()}')
    return recipe.load(self.owner.path)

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

  def write_config(self, job: Job, cpu_devices: int | None = None) -> None:
    """For people to read, for `--exp` to run again, and for the folder to run alone."""
    self.write(_SETTINGS, ''.join(f'{path} : {text}\n' for path, text in job.settings().items()))
    self.write(saved.FILE_NAME, saved.dumps(job.name, job.config))
    self.write(recipe.FILE_NAME, recipe.dumps(job, cpu_devices))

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
