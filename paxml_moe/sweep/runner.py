"""Runs a sweep in worker processes, so that it survives any crash, and can be resumed."""

import concurrent.futures
import dataclasses
import hashlib
import importlib
import json
import logging
import multiprocessing
import os
import pathlib
import queue
import sys
import threading
from collections.abc import Sequence
from concurrent.futures.process import BrokenProcessPool

from paxml_moe import experiment_registry
from paxml_moe.config.job import Overrides
from paxml_moe.experiment_registry import Entry
from paxml_moe.storage import Path
from paxml_moe.sweep import tiers
from paxml_moe.sweep.goldens import Golden
from paxml_moe.sweep.results import Result, summary
from paxml_moe.system import host

_log = logging.getLogger(__name__)
_SIMULATED_DEVICES = 32  # Enough for a mini mesh with all five axes.
_EXPERIMENTS_PER_WORKER = 4  # Compiled code is never quite freed.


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

  def run(self, progress_file: Path | os.PathLike[str], num_workers: int) -> list[Result]:
    """Experiments that `progress_file` holds from the same, unfinished sweep are not run again."""
    entries = self.entries()
    progress = _Progress(file := Path.of(progress_file), self._digest(entries))
    idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
    workers = [_Worker(self) for _ in range(min(num_workers, len(entries)))]
    for worker in workers:
      idle.put(worker)

    def check(entry: Entry) -> list[Result]:
      if entry.name in progress.done:
        _log.info('%s: done before the sweep was stopped', entry.experiment.__name__)
        return progress.done[entry.name]
      results = (worker := idle.get()).check(entry)
      idle.put(worker)
      progress.add(entry.name, results)
      _log.info('%s: %s', entry.experiment.__name__, summary(results))
      return results

    threads = concurrent.futures.ThreadPoolExecutor(len(workers))
    try:
      results = [result for found in threads.map(check, entries) for result in found]
    finally:
      progress.closed = True
      threads.shutdown(wait=False, cancel_futures=True)
      for worker in workers:
        worker.close()
    file.remove()
    return results

  def _digest(self, entries: Sequence[Entry]) -> str:
    """Changes with the request, with our code or the user's, and with the goldens."""
    homes = {sys.modules[entry.experiment.__module__].__file__ or '' for entry in entries}
    roots = {'paxml_moe', *(f'paxml_moe.{name}' for name in ('layers', 'tasks', 'experiments'))}
    folders = [pathlib.Path(sys.modules[name].__file__ or '').parent for name in roots]
    files = {file for folder in folders for file in folder.rglob('*.py')}
    files |= {file for home in homes for file in pathlib.Path(home).parent.glob('*.py')}
    if not self.update_goldens:
      files |= {Golden.of(entry.experiment, self.goldens).path for entry in entries}
    contents = (file.read_bytes() for file in sorted(files) if file.exists())
    return hashlib.sha256(b''.join([repr(self).encode(), *contents])).hexdigest()


class _Progress:
  """One line for each experiment that is done."""

  def __init__(self, file: Path, digest: str) -> None:
    self._file, self._digest, self.closed = file, digest, False
    self._lines = lines = file.read_text().split('\n')[:-1]  # Without one that was cut short.
    self._lock = threading.Lock()
    file.replace(''.join(f'{line}\n' for line in lines))
    self.done = {
      row['name']: [Result(**result) for result in row['results']]
      for row in map(json.loads, lines)
      if row['digest'] == digest
    }

  def add(self, name: str, results: list[Result]) -> None:
    if not self.closed:
      row = {'digest': self._digest, 'name': name, 'results': list(map(vars, results))}
      with self._lock:
        self._lines.append(json.dumps(row))
        self._file.replace(''.join(f'{line}\n' for line in self._lines))


class _Worker:
  def __init__(self, sweep: Sweep) -> None:
    self._sweep = sweep
    self._pool = self._start()

  def check(self, entry: Entry) -> list[Result]:
    try:
      return self._pool.submit(_check, self._sweep, entry.name).result()
    except BrokenProcessPool:
      self._pool = self._start()
      detail = 'The process that was checking it died.'
    except Exception as error:
      detail = f'{type(error).__name__}: {error}'
    return [Result(entry.experiment.__name__, 'process', False, detail)]

  def close(self) -> None:
    self._pool.shutdown(wait=False, cancel_futures=True)

  def _start(self) -> concurrent.futures.ProcessPoolExecutor:
    context = multiprocessing.get_context('spawn')
    # Once Mosaic has compiled for one generation of GPUs, it fails for a later one.
    tasks = 1 if self._sweep.tier == 'compile' else _EXPERIMENTS_PER_WORKER
    return concurrent.futures.ProcessPoolExecutor(
      1, context, _prepare_worker, max_tasks_per_child=tasks
    )


def _prepare_worker() -> None:
  host.exit_with_parent()
  host.favor_compile_time()
  host.start_cpu_devices(_SIMULATED_DEVICES)
  importlib.import_module('paxml_moe.experiments').register_all()


def _check(sweep: Sweep, name: str) -> list[Result]:
  entry = next(entry for entry in sweep.entries() if entry.name == name)
  options = (sweep.tier, sweep.overrides, sweep.goldens, sweep.update_goldens)
  return list(tiers.check_experiment(entry.experiment, *options))
