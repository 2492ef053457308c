"""The files of a job folder."""

import contextlib
import difflib
import fnmatch
import json
import logging
import os
import pathlib
import re
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from paxml_moe.config import recipe, saved, tree
from paxml_moe.config.job import Job
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError, explaining_write_errors, prefixed
from paxml_moe.jobs.step_log import StepLog
from paxml_moe.storage import Path, lock, paths, sharing
from paxml_moe.storage.lease import Lease
from paxml_moe.storage.mirror import Mirror
from paxml_moe.utils import nesting

_log = logging.getLogger(__name__)
_SETTINGS = 'model_params.txt'
_FACTS = 'facts.json'
ROLLBACKS, PHASES, TRUNK = 'rollbacks.json', 'phases.json', 'trunk.json'
DATA = 'given_data'  # The folder for the records that Python gave in memory.
_PROTOCOLS = ('file', 'local', 'gs', 'gcs')  # The URL schemes that Orbax can write to.
_OWN_NAMES = (
  *(saved.FILE_NAME, saved.LAUNCH_FILE_NAME, _SETTINGS, ROLLBACKS, 'config_changes.txt'),
  *('run_id.txt', PHASES, 'launches.json', 'progress.jsonl', TRUNK, '.lock', '.lease'),
  *(f'{layer}metrics{old}.jsonl' for layer in ('', 'layer_') for old in ('', '.[0-9]*')),
  *('sampled_completions.jsonl', 'sampled_completions.[0-9]*.jsonl'),
  *('checkpoints', 'rolled_back', 'summaries', 'hangs', _FACTS, DATA),
)


class Facts(NamedTuple):
  """What a comparison of runs needs to know beside their settings. The texts are fingerprints."""

  parameters: int
  active_parameters: int
  tokenizer: str
  training_data: str
  held_out_data: str | None


def is_own_name(name: str) -> bool:
  """Whether a job writes the file or folder of this name in its folder."""
  return any(fnmatch.fnmatchcase(name, pattern) for pattern in _OWN_NAMES)


class Trunk(NamedTuple):
  """The job that a branch began from."""

  job: str  # The path or URL of its folder.
  run_id: str  # Empty if it had no metric writer.
  step: int


class JobFolder:
  """The folder that holds a run's checkpoints, logs and config, on a disk or in a bucket.

  Attributes:
    local: Where process 0 appends to logs while the folder is locked. It is the folder itself, or
      for a bucket a local directory that is uploaded periodically.
  """

  def __init__(self, path: str | os.PathLike[str] | Path) -> None:
    protocol, is_url, _ = str(path).partition('://')
    if is_url and protocol not in _PROTOCOLS:
      raise UserError(
        f'A job folder cannot be at {protocol}://. Give a path, or a file:// or gs:// URL.'
      )
    self.path = Path.of(path)
    self.local = pathlib.Path(self.path.key)
    self.checkpoints = self.path / 'checkpoints'
    self.rolled_back = self.path / 'rolled_back'
    self.metrics = StepLog(self.path / 'metrics.jsonl')
    self.layer_metrics = StepLog(self.path / 'layer_metrics.jsonl')
    self.completions = StepLog(self.path / 'sampled_completions.jsonl')
    self.step_logs = (self.metrics, self.layer_metrics, self.completions)
    self._lease: Lease | None = None
    self._mirror: Mirror | None = None

  @property
  def has_job(self) -> bool:
    return (self.path / saved.FILE_NAME).exists()

  @property
  def owner(self) -> 'JobFolder':
    """This folder, or the job folder above it if this path is checkpoints/ or a checkpoint."""
    inside = (path for path in (self.path, self.path.parent) if path.name == self.checkpoints.name)
    is_own = self.has_job or self.checkpoints.is_dir()
    return self if is_own else JobFolder(next((path.parent for path in inside), self.path))

  def trunk(self) -> Trunk | None:
    """Where the job began, if it is a branch. The path follows a project that has been moved."""
    if not (text := (self.path / TRUNK).read_text()):
      return None
    with prefixed(f'{self.path / TRUNK} is damaged:', ValueError, TypeError):
      found = Trunk(**nesting.parse_json(text))
    if not self.has_job:
      return found
    return found._replace(job=saved.File(self.path / saved.FILE_NAME).move(found.job))

  def nearest_job(self) -> str:
    """A sentence that names the job folder whose path is most like this one, if there is one."""
    home, depth = self.path.parent, 1
    while not home.is_dir() and home.parent != home:
      home, depth = home.parent, depth + 1
    level = [home] if home.is_dir() else []
    for _ in range(depth + 1):
      level = [child for parent in level for child in _readable_children(parent)]
    jobs = (file.parent for file in level if file.name == saved.FILE_NAME)
    found = [str(job) for job in jobs if job != self.path]
    nearest = difflib.get_close_matches(str(self.path), found, n=1, cutoff=0)
    return f' The nearest job folder is {nearest[0]}.' if nearest else ''

  def read_recipe(self) -> recipe.Recipe:
    if not self.owner.has_job:
      raise UserError(f'There is no job in {self.path}, so --exp is needed.{self.nearest_job()}')
    return recipe.load(self.owner.path)

  def create(self) -> None:
    with self._explaining_refusal():
      self.path.make_dir()

  @contextlib.contextmanager
  def locked(self) -> Iterator[None]:
    """Locks out other launchers, and checks that the folder is writable and shared by all hosts."""
    self._check_place()
    self.create()
    with contextlib.ExitStack() as held:
      if processes.from_leader(lambda: self._take(held)) and self.path.is_local:
        paths.bucket_mounts().add(os.path.realpath(self.path.key))
      if (outsider := sharing.first_outsider(self.path)) is not None:
        raise UserError(
          f'Process {outsider} does not see the job folder of process 0. --job_log_dir must be one '
          'folder that all of them share.'
        )
      yield

  def check(self) -> None:
    """Raises if the lease is lost, or an upload has failed."""
    if self._lease:
      self._lease.check()
    if self._mirror:
      self._mirror.check()

  def confirm_lease(self) -> None:
    if self._lease:
      self._lease.confirm()

  def upload(self) -> None:
    if self._mirror:
      self._mirror.upload()

  def write(self, name: str, text: str) -> None:
    """Replaces a file atomically. Only process 0 writes."""
    if processes.is_leader():
      with explaining_write_errors(self.path / name):
        (self.path / name).replace(text)

  def write_list(self, name: str, entries: list[dict[str, Any]]) -> None:
    self.write(name, json.dumps(entries, indent=1) + '\n')

  def read_list(self, name: str, **kinds: type) -> list[dict[str, Any]]:
    """A JSON list of objects that have fields of these kinds. It is empty if there is no file."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
      listed = list(nesting.parse_json((self.path / name).read_text() or '[]'))
      if all(isinstance(entry[field], kind) for entry in listed for field, kind in kinds.items()):
        return listed
    raise UserError(
      f'{self.path / name} is damaged. Repair it, or remove it and lose what it lists.'
    )

  def run_id(self) -> str:
    """An id that is the same for every launch in this folder. Only process 0 may call this."""
    if not (found := self.read_run_id()):
      self.write('run_id.txt', (found := uuid.uuid4().hex[:12]) + '\n')
    return found

  def read_run_id(self) -> str:
    return (self.path / 'run_id.txt').read_text().strip()

  def write_config(self, job: Job, cpu_devices: int | None = None) -> None:
    """Saves the config as readable text, as a tree for `--exp`, and as a recipe for relaunching."""
    self.write(_SETTINGS, ''.join(f'{path} : {text}\n' for path, text in job.settings().items()))
    self.write(saved.FILE_NAME, saved.signed(saved.encode_tree(job.name, job.config), self.path))
    self.write(saved.LAUNCH_FILE_NAME, saved.signed(recipe.encode(job, cpu_devices), self.path))

  def read_settings(self) -> dict[str, str]:
    text = (self.path / _SETTINGS).read_text()
    lines = (line.rstrip('\r').partition(' : ') for line in text.split('\n'))
    return {name: value for name, colon, value in lines if colon}

  def write_facts(self, facts: Facts) -> None:
    self.write(_FACTS, json.dumps(facts._asdict(), indent=1) + '\n')

  def read_facts(self) -> Facts | None:
    """None for a job that only releases up to 0.2.0 have trained."""
    text = (self.path / _FACTS).read_text()
    with prefixed(f'{self.path / _FACTS} is damaged:', ValueError, TypeError):
      return Facts(**nesting.parse_json(text)) if text else None

  def read_changes(self) -> list[tuple[int, dict[str, tuple[str, str]]]]:
    """Each entry of `record_changes`: its step, and the old and new text of each setting."""
    text = (self.path / 'config_changes.txt').read_text()
    entries = re.findall(r'^After step (\d+):\n((?:  .*\n)*)', text, re.MULTILINE)
    change = re.compile(r'  (\S+): (.*?) -> (.*)')
    return [
      (int(step), {path: (old, new) for path, old, new in change.findall(lines)})
      for step, lines in entries
    ]

  def record_changes(self, step: int, old: dict[str, str], new: dict[str, str]) -> None:
    """Logs how the config differs from the checkpoint's, and adds that to the folder's record."""
    trunk = None if self.has_job else self.trunk()  # A new branch has its trunk's settings.
    old = recipe.with_paths_as_now(Path.of(trunk.job) if trunk else self.path, old, new)
    # Skip knobs (upper-case names) that the checkpoint did not record. If such a knob has an
    # effect, it is reported as a change in the config field that it sets.
    new = {name: text for name, text in new.items() if name in old or not name.isupper()}
    if not (changes := tree.differences(old, new)):
      return
    _log.info('Changed since step %d:\n%s', step, tree.abridged(changes))
    if any(line.startswith('task.train.initial_') for line in changes):
      _log.warning(
        'A run that resumes keeps its own weights. To start from other initial weights, such as '
        "INIT_FROM's, give a new --job_log_dir."
      )
    if any(line.startswith(('task.frozen_models', 'task.reference')) for line in changes):
      _log.warning(
        'A run that resumes keeps the teacher or the reference that it began with, which under '
        'LoRA is the base. For another, give a new --job_log_dir.'
      )
    path = self.path / 'config_changes.txt'
    earlier = path.read_text()
    entry = f'After step {step}:\n' + ''.join(f'  {change}\n' for change in changes)
    if not earlier.endswith(entry):
      self.write(path.name, earlier + entry)

  def _check_place(self) -> None:
    """Refuses a path under which checkpoints would be written to some other place."""
    # TensorStore reads a backslash as a slash. Orbax takes any path that contains `gs:/` for a URL,
    # and truncates a URL at ? or #.
    for text in ('\\', 'gs:/') if self.path.is_local else ('?', '#'):
      if text in self.checkpoints.key:
        raise UserError(f'The path of a job folder cannot contain {text}, as {self.path} does.')
    link = self.checkpoints.key
    if self.path.is_local and os.path.islink(link) and not os.path.isdir(link):
      raise UserError(f'{link} links to {os.readlink(link)}, which is not there. Is it mounted?')
    if self.path.is_local and os.path.islink(link) and self.has_job:
      original = JobFolder(saved.File(self.path / saved.FILE_NAME).move.old or self.path)
      is_copy = os.path.realpath(original.path.key) != os.path.realpath(self.path.key)
      if is_copy and os.path.realpath(original.checkpoints.key) == os.path.realpath(link):
        raise UserError(
          f'{self.path} is a copy of {original.path}, and {link} still links to the checkpoints '
          'of that job, which training here would prune. Copy them too, as `cp -rL` does.'
        )

  def _take(self, held: contextlib.ExitStack) -> bool:
    """Takes the folder's lock, and its lease unless the lock is enough. Returns `is_in_bucket`."""
    with self._explaining_refusal(), contextlib.suppress(BlockingIOError):
      if not self.path.is_in_bucket and not paths.renames_folders(self.path, self.path):
        paths.bucket_mounts().add(os.path.realpath(self.path.key))
      if not self.path.is_in_bucket and lock.take(self.path / '.lock', held):
        return False
      if (lease := Lease(self.path / '.lease')).take():
        held.callback(lease.release)
        self._lease = lease
        if self.path.is_in_bucket:
          self._mirror = held.enter_context(Mirror(self.path, lease.confirm))
          self.local = self._mirror.local
        return self.path.is_in_bucket
    raise UserError(
      f'{self.path} is in use by another launcher. Stop it, or choose another --job_log_dir.'
    )

  def _explaining_refusal(self) -> contextlib.AbstractContextManager[None]:
    return prefixed(f'Cannot use {self.path} as the job folder:', OSError)


def _readable_children(folder: Path) -> list[Path]:
  with contextlib.suppress(OSError):
    return folder.children()
  return []
