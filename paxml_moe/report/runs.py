"""What a report shows of a job folder."""

import collections
import itertools
import math
import os
from collections.abc import Sequence

import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.jobs import goodput
from paxml_moe.jobs.folder import JobFolder

_RECENT_SHARE = 0.1
_CURVES = ('loss', 'eval_loss', 'aux_loss', 'grad_norm', 'tokens_per_second_per_device')
_TASK_CURVES = ('eval_perplexity', 'eval_token_accuracy', 'reward', 'eval_reward')


class RunSummary:
  """The curves, expert loads and settings of one job folder.

  Attributes:
    curves: For each metric, an array [2, N] of steps and the finite values at those steps.
    loads: For each layer, the tokens [E] routed to each expert, summed over the logged steps in
      `load_steps`.
    load_steps: The first and last logged step in the last tenth of the run.
    time: The seconds spent on training, compiling and so on, from `goodput.totals`.
    completions: The first and the last line of sampled_completions.jsonl.
  """

  def __init__(self, name: str, folder: JobFolder) -> None:
    self.name, self.settings, self.steps = name, folder.read_settings(), 0
    points = collections.defaultdict(list)
    for row in folder.metrics.read():
      self.steps = row['step']
      for curve in _CURVES + _TASK_CURVES:
        if isinstance(value := row.get(curve), int | float) and math.isfinite(value):
          points[curve].append((self.steps, value))
    if not self.steps and b'\n' in folder.metrics.path.read_bytes():
      raise UserError(
        f'{folder.metrics.path} is not a metrics file of this trainer: no line has a step.'
      )
    self.curves = {curve: np.array(found).T for curve, found in points.items()}

    summarized = [row['step'] for row in folder.layer_metrics.read() if 'expert_load' in row]
    recent = [step for step in summarized if step >= (1 - _RECENT_SHARE) * summarized[-1]]
    self.loads: dict[str, np.ndarray] = {}
    for row in folder.layer_metrics.read() if recent else ():
      for layer, load in row.get('expert_load', {}).items() if row['step'] >= recent[0] else ():
        self.loads[layer] = self.loads.get(layer, 0) + np.array(load, float)
    self.load_steps = (recent[0], recent[-1]) if recent else None
    self.time = goodput.totals(folder)
    sampled = folder.completions.read()
    self.completions = [*itertools.islice(sampled, 1), *collections.deque(sampled, maxlen=1)]

  def last(self, curve: str) -> float | None:
    return float(self.curves[curve][1, -1]) if curve in self.curves else None

  @property
  def dead_experts(self) -> int:
    return sum(int((load == 0).sum()) for load in self.loads.values())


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
  return [
    RunSummary('/'.join(path.split('/')[len(shared) :]), job) for path, job in folders.items()
  ]


def _jobs_in(folder: JobFolder) -> list[JobFolder]:
  if folder.metrics.path.exists():
    return [folder]
  inside = map(JobFolder, folder.path.children())
  return [job for job in inside if job.metrics.path.exists()]
