"""Runs a sweep in worker processes, so that it survives any crash, and can be resumed."""

import contextlib
import dataclasses
import gc
import hashlib
import importlib
import json
import logging
import multiprocessing
import pathlib
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

from paxml_moe import experiment_registry
from paxml_moe.config.job import Overrides
from paxml_moe.experiment_registry import Entry
from paxml_moe.hardware import host
from paxml_moe.storage import Path
from paxml_moe.sweep import pairs
from paxml_moe.sweep.checks import Checks
from paxml_moe.sweep.goldens import Golden
from paxml_moe.sweep.pairs import Crash, Task
from paxml_moe.sweep.results import CheckResult, explain, summary
from paxml_moe.sweep.subject import Subject

_log = logging.getLogger(__name__)
_SIMULATED_DEVICES = 32  # A scaled-down experiment's mesh can have five axes of size 2.
_TASKS_PER_WORKER = 12  # Workers are replaced regularly, because JAX never frees all compiled code.


@dataclasses.dataclass(frozen=True)
class Sweep:
  """What to check. `pattern` and `tags` select from the registry."""

  pattern: str | None
  tags: Sequence[str]
  tier: str
  overrides: Overrides
  goldens: str | None
  update_goldens: bool

  def entries(self) -> list[Entry]:
    return experiment_registry.select(self.pattern, self.tags)

  def run(self, progress_file: Path, num_workers: int) -> list[CheckResult]:
    """Runs the checks. Tasks that an interrupted, identical sweep recorded are not repeated."""
    entries = self.entries()
    names = [entry.name for entry in entries]
    options = self.tier, self.goldens, self.update_goldens
    with contextlib.closing(_Workers(self, num_workers, progress_file)) as workers:
      rows = workers.execute([Task(name, _check_tier, options, summary) for name in names])
      results = [result for found in map(pairs.as_results, names, rows) for result in found]
      results += pairs.check(names, workers.execute) if self.tier == 'full' else []
    progress_file.remove()
    order = [entry.experiment.__name__ for entry in entries]
    return sorted(results, key=lambda result: order.index(result.experiment))

  def digest(self) -> str:
    """A hash of the sweep's options, the package's and the user's code, and the golden files."""
    entries = self.entries()
    homes = {sys.modules[entry.experiment.__module__].__file__ or '' for entry in entries}
    roots = {'paxml_moe', *(f'paxml_moe.{name}' for name in ('layers', 'tasks', 'experiments'))}
    folders = [pathlib.Path(sys.modules[name].__file__ or '').parent for name in roots]
    files = {file for folder in folders for file in folder.rglob('*.py')}
    files |= {file for home in homes for file in pathlib.Path(home).parent.glob('*.py')}
    if not self.update_goldens:
      files |= {Golden.of(entry.experiment, self.goldens).path for entry in entries}
    contents = (file.read_bytes() for file in sorted(files) if file.exists())
    return hashlib.sha256(b''.join([repr(self).encode(), *contents])).hexdigest()


class _Workers:
  """Runs tasks in processes, and records each result as a line of JSON from which to resume.

  Each thread has a process of its own, so that a crash fails only one task.
  """

  def __init__(self, sweep: Sweep, count: int, progress_file: Path) -> None:
    self._sweep, self._digest, self._file = sweep, sweep.digest(), progress_file
    self._threads, self._lock, self._closed = ThreadPoolExecutor(count), threading.Lock(), False
    self._processes: dict[int, ProcessPoolExecutor] = {}  # Each thread's process, by thread id.
    *lines, _ = progress_file.read_text().split('\n')
    self._done = {row['task']: row for row in map(json.loads, lines)}

  def execute(self, tasks: Sequence[Task]) -> list[Any]:
    return list(self._threads.map(self._result_of, tasks))

  def close(self) -> None:
    self._closed = True
    for executor in [self._threads, *self._processes.values()]:
      executor.shutdown(wait=False, cancel_futures=True)

  def _result_of(self, task: Task) -> Any:
    key = f'{self._digest} {task.experiment} {task.function.__name__}{task.args}'
    if key in self._done:
      result, words = self._done[key]['result'], 'done before the sweep was stopped'
    elif isinstance(result := self._in_process(task), Crash):
      words = 'FAILED process'
    else:
      words = task.summarize(result) if task.summarize else ''
      with self._lock:
        self._done[key] = {'task': key, 'result': result}
        if not self._closed:
          self._file.replace(''.join(f'{json.dumps(row)}\n' for row in self._done.values()))
    if task.summarize:
      _log.info('%s: %s', pairs.short_name(task.experiment), words)
    return result

  def _in_process(self, task: Task) -> Any:
    if (thread := threading.get_ident()) not in self._processes:
      # Once Mosaic has compiled for one GPU generation, the process cannot compile for a later one.
      tasks = 1 if self._sweep.tier == 'compile' else _TASKS_PER_WORKER
      self._processes[thread] = ProcessPoolExecutor(
        1, multiprocessing.get_context('spawn'), _prepare_worker, max_tasks_per_child=tasks
      )
    try:
      return self._processes[thread].submit(_do, self._sweep, task).result()
    except BrokenProcessPool:
      del self._processes[thread]
      return Crash('The process that was checking it died.')


def _prepare_worker() -> None:
  host.exit_with_parent()
  host.favor_compile_time()
  # Collect garbage rarely: JAX's caches hold millions of live objects, which are slow to scan.
  gc.set_threshold(200_000, 20, 50)
  host.start_cpu_devices(_SIMULATED_DEVICES)
  importlib.import_module('paxml_moe.experiments').register_all()


def _do(sweep: Sweep, task: Task) -> Any:
  try:
    entry = next(entry for entry in sweep.entries() if entry.name == task.experiment)
    return task.function(Subject(entry.experiment, sweep.overrides), *task.args)
  except (Exception, SystemExit) as error:
    return Crash(explain(error))


def _check_tier(subject: Subject, tier: str, *golden_options: Any) -> list[CheckResult]:
  return list(Checks(subject, *golden_options).of_tier(tier))
