"""Finds job folders, and reads what a report shows of each."""

import collections
import itertools
import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.jobs import goodput
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.report import expert_use
from paxml_moe.report.history import History

_RECENT_SHARE = 0.1
_RESULTS = ('loss', 'eval_loss', 'eval_perplexity', 'eval_token_accuracy')
_CURVES = ('learning_rate', 'aux_loss', 'grad_norm', 'tokens_per_second_per_device')
_REWARDS = ('reward', 'eval_reward')


class RunSummary:
  """The curves, expert loads and settings of one job folder.

  Attributes:
    facts: The parameter counts and data fingerprints. Releases up to 0.2.0 recorded none.
    fork: For a branch, the job and the step from which it began.
    trunk: That job, if it is in the report and still has the steps up to the fork.
    loads: For each layer, the tokens [E] routed to each expert, summed over the logged steps in
      `load_steps`.
    load_steps: The first and last logged step in the last tenth of the run.
    expert_use: What `--mode=experts` has measured, in groups of datasets that can be compared.
    time: The seconds spent on training, compiling and so on, from `goodput.totals`.
    completions: The first and the last line of sampled_completions.jsonl.
  """

  def __init__(self, name: str, folder: JobFolder) -> None:
    self.name, self.folder, self.settings = name, folder, folder.read_settings()
    self.history = History(folder, self.settings, _RESULTS + _CURVES + _REWARDS)
    self.steps = int(self.history.total('steps') or 0)
    self.facts, self.fork = folder.read_facts(), folder.trunk()
    self.trunk: RunSummary | None = None
    self.loads: dict[str, np.ndarray] = {}
    self.load_steps: tuple[int, int] | None = None
    self._read_loads()
    self.expert_use = expert_use.read(folder)
    self.time = goodput.totals(folder)
    sampled = folder.completions.read()
    self.completions = [*itertools.islice(sampled, 1), *collections.deque(sampled, maxlen=1)]

  @property
  def dead_experts(self) -> int:
    return sum(int((load == 0).sum()) for load in self.loads.values())

  def to_json(self) -> dict[str, Any]:
    return {
      'name': self.name,
      'step': self.steps,
      **{metric: self.history.last(metric) for metric in _RESULTS},
      'tokens_seen': self.history.total('tokens'),
      'flops_seen': self.history.total('flops'),
      'parameters': self.facts and self.facts.parameters,
      'active_parameters': self.facts and self.facts.active_parameters,
      'dead_experts': self.dead_experts,
      'time': self.time,
    }

  def _read_loads(self) -> None:
    recent = collections.deque[tuple[int, dict[str, np.ndarray]]]()
    first = (1 - _RECENT_SHARE) * self.steps
    for row in self.folder.layer_metrics.read():
      if 'expert_load' in row:
        # The latest row stays in any case, since a short run may have none in its last tenth.
        while recent and recent[0][0] < first:
          recent.popleft()
        loads = {layer: np.array(load, float) for layer, load in row['expert_load'].items()}
        recent.append((row['step'], loads))
    for _, loads in recent:
      self.loads |= {layer: self.loads.get(layer, 0) + load for layer, load in loads.items()}
    self.load_steps = (recent[0][0], recent[-1][0]) if recent else None


def find(places: Sequence[str]) -> list[RunSummary]:
  """Reads the runs in these places, each a job folder, a folder of them, or a glob."""
  folders: dict[str, JobFolder] = {}
  for place in places:
    matches = [path] if (path := JobFolder(place).path).exists() else path.glob()
    jobs = [job for match in matches for job in _jobs_in(JobFolder(match))]
    if not jobs:
      raise UserError(f'{place} is no job folder, and holds none: there is no metrics.jsonl.')
    folders |= {str(job.path): job for job in jobs}
  # A run's name is its path, without the leading folders that all runs share.
  shared = os.path.commonprefix([os.path.dirname(path).split('/') for path in folders])
  found = [
    RunSummary('/'.join(path.split('/')[len(shared) :]), job) for path, job in folders.items()
  ]
  _link_branches(found)
  return found


def _jobs_in(folder: JobFolder) -> list[JobFolder]:
  if folder.metrics.path.exists():
    return [folder]
  candidates = [folder, *map(JobFolder, folder.path.children())]
  return [job for job in candidates if job.metrics.path.exists() or expert_use.files_in(job)]


def _link_branches(found: Sequence[RunSummary]) -> None:
  """Sets each branch's `trunk`. The id finds a trunk that has moved."""
  ids = {run: run.folder.read_run_id() for run in found} if any(run.fork for run in found) else {}
  for branch in found:
    if not (fork := branch.fork):
      continue
    named = [run for run in found if str(run.folder.path) == fork.job]
    named += [run for run in found if fork.run_id and ids[run] == fork.run_id]
    # A trunk that was rolled back or replaced since has other steps than the branch has copied.
    copied = _mark(branch, fork.step)
    same = (run for run in named if run is not branch and _mark(run, fork.step) == copied)
    branch.trunk = next(same, None) if copied[0] else None


def _mark(run: RunSummary, step: int) -> list[float | None]:
  return [run.history.at(step, name) for name in ('steps', 'loss', 'seconds')]
