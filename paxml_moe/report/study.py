"""Chooses the runs of a scaling study that count, fits each series, and compares the series."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from paxml_moe.report import kinds, scaling_law
from paxml_moe.report.runs import RunSummary
from paxml_moe.report.scaling_law import Estimate

# Amounts of compute within this factor are one budget, since whole steps never match one exactly.
_SAME_BUDGET = 1.05
# A run has cooled down if its last learning rate is at most this share of its highest.
_COOLED = 0.5


class Point(NamedTuple):
  """Runs that differ only in their seeds, with their compute and their final held-out losses."""

  runs: list[RunSummary]
  compute: float
  losses: list[float]

  @property
  def loss(self) -> float:
    return statistics.fmean(self.losses)


class Comparison(NamedTuple):
  """A series against a baseline, inside the ranges that both have covered.

  Attributes:
    multipliers: At some losses, the baseline's compute for that loss over the series's.
    gaps: At some amounts of compute, the series's loss minus the baseline's.
  """

  baseline: str
  multipliers: dict[float, Estimate]
  gaps: dict[float, Estimate]


@dataclasses.dataclass
class Series:
  """The runs of one kind of model.

  Attributes:
    measure: What the losses were measured on.
    frontier: The points that are fitted, by rising compute and falling loss.
    dominated: The points that another beats with no more compute.
  """

  name: str
  measure: dict[str, str]
  frontier: list[Point]
  dominated: list[Point]
  law: scaling_law.ScalingLaw | None = None
  comparison: Comparison | None = None

  @property
  def fitted(self) -> list[RunSummary]:
    return [run for point in self.frontier for run in point.runs]

  @property
  def notes(self) -> list[str]:
    """What the runs are too few to tell."""
    if not (law := self.law):
      return ['No fit: a law needs runs at 2 amounts of compute.']
    notes = []
    if not law.has_interval:
      notes.append(f'No intervals: they need {scaling_law.BUDGETS_FOR_INTERVAL} budgets.')
    if not law.has_floor:
      needed = scaling_law.BUDGETS_FOR_FLOOR
      notes.append(
        f'No floor: it needs {needed} budgets. Without one the exponent is smaller, and the law '
        'overstates the gain from more compute.'
      )
    elif not Estimate.of(law.floor).low:
      notes.append('These runs do not tell the floor from 0.')
    if law.has_interval and (law.estimate_exponent().low or 0) <= 0:
      notes.append('The losses scatter too much to show that they fall with compute.')
    if law.is_too_steep:
      notes.append('The losses fall more steeply than any law that was tried, so it is a poor fit.')
    origins = [run.fork.job if run.fork else str(run.folder.path) for run in self.fitted]
    if law.has_interval and len(set(origins)) < len(origins):
      notes.append('Runs that share a trunk are not independent, so the intervals are too narrow.')
    if not _has_several_sizes(self.fitted):
      notes.append('All of one size: this is the law of longer training, and not of larger models.')
    return notes

  def to_json(self) -> dict[str, Any]:
    assert (law := self.law)
    against = self.comparison
    return {
      'series': self.name,
      'runs': [run.name for run in self.fitted],
      'flops_range': [self.frontier[0].compute, self.frontier[-1].compute],
      'reference_flops': law.reference,
      'floor': Estimate.of(law.floor)._asdict() if law.has_floor else None,
      'coefficient': Estimate.of(law.coefficient)._asdict(),
      'exponent': law.estimate_exponent()._asdict(),
      'baseline': against.baseline if against else None,
      'compute_multiplier': _listed('loss', against.multipliers) if against else [],
      'loss_gap': _listed('flops', against.gaps) if against else [],
      'notes': self.notes,
    }


class Study:
  """The scaling laws of some runs. It is empty for one size at fewer than three lengths.

  Attributes:
    groups: The series, in groups whose losses are comparable.
    left_out: Why a run is in no fit.
  """

  def __init__(self, runs: Sequence[RunSummary], series_by: Sequence[str] | None = None) -> None:
    kinds.check_knobs(runs, series_by or ())
    self.left_out = {run: reason for run in runs if (reason := _obstacle(run))}
    usable = [run for run in runs if run not in self.left_out]
    groups = kinds.grouped(usable, lambda run: frozenset(kinds.measure_of(run).items()))
    self.groups = [self._series_of(group, series_by) for group in groups]
    for number, group in enumerate(self.groups, 1) if len(groups) > 1 else ():
      for series in group:
        series.name += f', evaluation {number}'
    self._fit()
    has_lengths = any(series.law and series.law.has_interval for series in self.series)
    if not (_has_several_sizes(runs) or has_lengths):
      self.groups, self.left_out = [], {}

  @property
  def series(self) -> list[Series]:
    return [series for group in self.groups for series in group]

  def name_of(self, run: RunSummary) -> str:
    """The series that has the run among its fitted or its dominated points, or ''."""
    points = ((one.name, point) for one in self.series for point in one.frontier + one.dominated)
    return next((name for name, point in points if run in point.runs), '')

  def _series_of(self, runs: list[RunSummary], by: Sequence[str] | None) -> list[Series]:
    # A cooldown lowers the loss by about as much as a good deal more compute does. So runs with
    # none can be fitted only among themselves.
    if any(map(_has_cooled, runs)):
      reason = 'Its learning rate did not cool down, as that of other runs did.'
      self.left_out |= {run: reason for run in runs if not _has_cooled(run)}
    kept = [run for run in runs if run not in self.left_out]
    return [self._frontier(name, kind) for name, kind in kinds.kinds_of(kept, by).items()]

  def _frontier(self, name: str, runs: list[RunSummary]) -> Series:
    points = sorted(map(self._point, kinds.grouped(runs, kinds.recipe_of)), key=lambda p: p.loss)
    series = Series(name, kinds.measure_of(runs[0]), [], [])
    for point in points:
      rivals = [one for one in series.frontier if one.compute <= _SAME_BUDGET * point.compute]
      if rivals:
        series.dominated.append(point)
        reason = f'{rivals[-1].runs[0].name} has a lower loss, with no more compute.'
        self.left_out |= dict.fromkeys(point.runs, reason)
      else:
        series.frontier.insert(0, point)
    return series

  def _point(self, repeats: list[RunSummary]) -> Point:
    by_loss: dict[float, RunSummary] = {}
    for run in repeats:
      # A copy would pass for a repeat with no scatter, and make the intervals too narrow.
      if (first := by_loss.setdefault(run.history.last('eval_loss') or 0, run)) is not run:
        self.left_out[run] = f'It is the same run as {first.name}.'
    compute = statistics.fmean(run.history.total('flops') or 0 for run in repeats)
    return Point(list(by_loss.values()), compute, list(by_loss))

  def _fit(self) -> None:
    for group in self.groups:
      for seed, series in enumerate(group):
        if len(series.frontier) > 1:
          pairs = [(point.compute, loss) for point in series.frontier for loss in point.losses]
          compute, losses = np.array(pairs).T
          series.law = scaling_law.fit(compute, losses, seed)
        else:
          reason = 'Its series has no other amount of compute.'
          self.left_out |= dict.fromkeys(series.fitted, reason)
      fitted = [series for series in group if series.law]
      for series in fitted[1:]:
        series.comparison = _compare(series, fitted[0])


def _obstacle(run: RunSummary) -> str | None:
  """Why a run's last held-out loss cannot be set against its compute."""
  settings, history = run.settings, run.history
  if not run.steps:
    return 'It has not trained.'
  if (planned := settings.get('task.train.num_train_steps', '')).isdecimal() and (
    run.steps < int(planned)
  ):
    return f'It is unfinished, at step {run.steps:,} of {int(planned):,}.'
  if not history.at(run.steps, 'eval_loss'):
    return 'It has no held-out loss at its last step.'
  if settings.get('OBJECTIVE', "'next_token'") != "'next_token'":
    return 'Its objective is not the next token.'
  if settings.get('task.train.initial_weights', 'None') not in ('None', 'DrawnWeights'):
    return 'It began from trained weights, whose compute is not known.'
  return None if history.total('flops') else 'Its FLOPs are not recorded.'


def _has_cooled(run: RunSummary) -> bool:
  rates = run.history.columns.get('learning_rate')
  return rates is None or bool(rates[-1] <= _COOLED * np.nanmax(rates))


def _has_several_sizes(runs: Sequence[RunSummary]) -> bool:
  """Whether the runs with a held-out loss differ in the FLOPs of a token."""
  totals = ((run.history.total('flops'), run.history.total('tokens')) for run in runs
    if 'eval_loss' in run.history.columns)  # fmt: skip
  sizes = [flops / tokens for flops, tokens in totals if flops and tokens]
  return bool(sizes) and max(sizes) > _SAME_BUDGET * min(sizes)


def _compare(series: Series, baseline: Series) -> Comparison:
  assert series.law and baseline.law
  laws = ours, theirs = series.law, baseline.law
  spans = [[one.frontier[end].compute for end in (0, -1)] for one in (series, baseline)]
  reached = [
    [law.loss_at(compute)[0] for compute in span] for law, span in zip(laws, spans, strict=True)
  ]
  draws = None if ours.has_interval and theirs.has_interval else 1
  with np.errstate(all='ignore'):
    ratios = {
      loss: theirs.compute_for(loss)[:draws] / ours.compute_for(loss)[:draws]
      for loss in reversed(_across_overlap(reached))
    }
  gaps = {
    compute: ours.loss_at(compute)[:draws] - theirs.loss_at(compute)[:draws]
    for compute in _across_overlap(spans)
  }
  return Comparison(
    baseline.name,
    {loss: Estimate.of(ratio) for loss, ratio in ratios.items() if np.isfinite(ratio[0])},
    {compute: Estimate.of(gap) for compute, gap in gaps.items()},
  )


def _across_overlap(ranges: Sequence[Sequence[float]]) -> list[float]:
  """The lowest, middle and highest value that the ranges share. Empty if they share none."""
  low, high = float(max(map(min, ranges))), float(min(map(max, ranges)))
  return [low, math.sqrt(low * high), high] if low < high else []


def _listed(name: str, estimates: dict[float, Estimate]) -> list[dict[str, float | None]]:
  return [{name: at, **estimate._asdict()} for at, estimate in estimates.items()]
