"""Where each launch of a job spent its time, and the goodput of all of them."""

import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from paxml_moe.distributed import processes
from paxml_moe.jobs.folder import JobFolder

_FILE_NAME = 'launches.json'
_WRITE_EVERY_SECONDS = 5
USES = ('training', 'start_up', 'compiling', 'input', 'evaluation', 'saves', 'lost_steps')


class GoodputLog:
  """Records how one launch spends its time.

  The launch started at the Unix time `began`, resumes after `step`, and has so far spent
  `compiling` seconds in compilation.
  """

  def __init__(self, folder: JobFolder, began: float, step: int, compiling: float = 0.0) -> None:
    self._local = JobFolder(folder.local)
    so_far = {'start_up': time.time() - began - compiling, 'compiling': compiling}
    self._seconds: dict[str, float] = collections.defaultdict(float, so_far)
    self._launch = {'began': began, 'after_step': step, 'last_step': step, 'seconds': self._seconds}
    self._earlier = _read(folder) if processes.is_leader() else []
    self.write()

  @contextlib.contextmanager
  def spent_on(self, use: str) -> Iterator[None]:
    began = time.monotonic()
    try:
      yield
    finally:
      self._seconds[use] += time.monotonic() - began

  def add_step(self, step: int, seconds: float, input_seconds: float) -> None:
    self._launch['last_step'] = step
    self._seconds['training'] += seconds - input_seconds
    self._seconds['input'] += input_seconds
    if time.monotonic() > self._written + _WRITE_EVERY_SECONDS:
      self.write()

  def write(self) -> None:
    self._written = time.monotonic()
    self._local.write_list(_FILE_NAME, [*self._earlier, self._launch])


def totals(folder: JobFolder) -> dict[str, float] | None:
  """Seconds by use over all launches, and `launches` and `goodput`. None if none is recorded."""
  seconds, launches = dict.fromkeys(USES, 0.0), _read(folder)
  for number, launch in enumerate(launches):
    first, last, spent = launch['after_step'], launch['last_step'], launch['seconds']
    kept_until = min([last, *(later['after_step'] for later in launches[number + 1 :])])
    lost = spent.get('training', 0) * (last - max(kept_until, first)) / max(last - first, 1)
    for use in USES:
      seconds[use] += spent.get(use, 0) + {'training': -lost, 'lost_steps': lost}.get(use, 0)
  if not (total := sum(seconds.values())):
    return None
  return seconds | {'launches': len(launches), 'goodput': seconds['training'] / total}


def _read(folder: JobFolder) -> list[dict[str, Any]]:
  return folder.read_list(_FILE_NAME, after_step=int, last_step=int, seconds=dict)
