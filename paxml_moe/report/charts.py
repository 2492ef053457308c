"""The geometry of the line charts. The page's template turns it into SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from paxml_moe.report.runs import RunSummary
from paxml_moe.report.scaling_law import Estimate
from paxml_moe.report.study import Series

WIDTH, HEIGHT = 460, 220
# The points of a curve, and of all curves in one chart, which keep the page small.
_MOST_POINTS, _MOST_POINTS_IN_CHART = 300, 5000
_MOST_DOTS = 20
_TICKS = 5
_POINTS_OF_A_LAW = 30
_TIME_UNITS = {'days': 86400, 'hours': 3600, 'minutes': 60, 'seconds': 1}


class Axis:
  """A range of values along the pixels from `start` to `end`, with round numbers as its ticks."""

  def __init__(
    self,
    span: Sequence[float],
    start: int,
    end: int,
    is_log: bool = False,
    least_unit: float = 0,
    label: Callable[[float], str] | None = None,
  ) -> None:
    low, high = min(span), max(span)
    self._scale: Callable[[np.ndarray], np.ndarray] = np.log if is_log else np.asarray
    if is_log:
      margin = (high / low) ** 0.04 if high > 1.05 * low else 1.03
      ends = np.array([low / margin, high * margin])
      ticks = _log_ticks(*ends)
    else:
      ticks = _even_ticks(low, high, least_unit)
      ends = ticks[[0, -1]]
    self._range, self._pixels = self._scale(ends), (start, end)
    self.ticks = list(zip(self.pixels(ticks).tolist(), map(label or _plain, ticks), strict=True))

  def pixels(self, values: Sequence[float] | np.ndarray) -> np.ndarray:
    """Values outside the range are put at its ends."""
    return np.interp(self._scale(np.asarray(values)), self._range, self._pixels).round(1)


class Line(NamedTuple):
  """A run's curve in pixels: its polyline, its dots if it has few points, and where it forked."""

  points: str
  dots: list[list[float]]
  fork: list[float] | None


class LineChart:
  """One metric of several runs against `steps`, `tokens`, `flops` or `seconds`."""

  def __init__(
    self, title: str, runs: Sequence[RunSummary], axis: str, metric: str, from_zero: bool
  ) -> None:
    most, is_log = min(max(_MOST_POINTS_IN_CHART // len(runs), 20), _MOST_POINTS), axis == 'flops'
    curves = {}
    for run in runs:
      after = run.fork.step if run.fork and run.trunk in runs else None
      if (curve := run.history.curve(axis, metric, after)).size:
        curves[run] = _thinned(curve, most, is_log)
    forks = {run: at for run in curves if run.fork and (at := run.history.at(run.fork.step, axis))}
    places, heights = np.concatenate([*curves.values(), np.zeros((2, 0))], axis=1)
    self.title, self.lines = title, dict[RunSummary, Line]()
    if not curves:
      return
    self.x, self.x_title = _x_axis(axis, [places.min(), places.max()])
    self.y = Axis([heights.min(), heights.max(), *[0] * from_zero], HEIGHT, 0)
    drawn = {
      run: np.stack([self.x.pixels(x), self.y.pixels(y)], axis=1) for run, (x, y) in curves.items()
    }
    joints = {run: self._joint(run, at, drawn) for run, at in forks.items()}
    for run, points in drawn.items():
      joint = joints.get(run)
      start = [joint] if joint and run.trunk in drawn else []
      dots = points.tolist() if len(points) <= _MOST_DOTS else []
      self.lines[run] = Line(_polyline([*start, *points.tolist()]), dots, joint)

  def _joint(
    self, run: RunSummary, place: float, drawn: Mapping[RunSummary, np.ndarray]
  ) -> list[float] | None:
    """The fork's point on the trunk's line, or with no trunk on the branch's own."""
    line, x = drawn.get(run.trunk or run, drawn[run]), float(self.x.pixels([place])[0])
    if x < line[0, 0]:
      return None
    return line[-1].tolist() if x > line[-1, 0] else [x, round(np.interp(x, *line.T), 1)]


class Mark(NamedTuple):
  x: float
  y: float
  is_fitted: bool
  label: str


class Curve(NamedTuple):
  """A series in pixels: its runs, its law's polyline, and the polygon of the law's interval."""

  marks: list[Mark]
  points: str
  band: str


class ScalingChart:
  """Final held-out loss against compute for comparable series, on logarithmic axes."""

  title, x_title = 'Final held-out loss against compute', 'training FLOPs'

  def __init__(self, group: Sequence[Series]) -> None:
    fitted = [loss for series in group for point in series.frontier for loss in point.losses]
    points = [point for series in group for point in series.frontier + series.dominated]
    # A run that diverged must not flatten the others, so it is put on the upper edge.
    ceiling = max(fitted) * max(max(fitted) / min(fitted), 1.1) ** 0.5
    highest = min(max(loss for point in points for loss in point.losses), ceiling)
    margin = (highest / min(fitted)) ** 0.05
    self.x = Axis([point.compute for point in points], 0, WIDTH, is_log=True, label=power_of_ten)
    self.y = Axis([min(fitted) / margin, highest * margin], HEIGHT, 0, is_log=True)
    self.curves = {series.name: self._curve(series) for series in group}

  def _curve(self, series: Series) -> Curve:
    marks = [
      Mark(self.x.pixels([point.compute])[0], self.y.pixels([loss])[0], is_fitted, label)
      for is_fitted, points in ((False, series.dominated), (True, series.frontier))
      for point in points
      for run, loss in zip(point.runs, point.losses, strict=True)
      for label in [f'{run.name}: {loss:.4f} at {power_of_ten(point.compute)} FLOPs']
    ]
    if not (law := series.law):
      return Curve(marks, '', '')
    compute = np.geomspace(
      series.frontier[0].compute, series.frontier[-1].compute, _POINTS_OF_A_LAW
    )
    losses = np.array([Estimate.of(law.loss_at(one)) for one in compute], float).T
    middle, low, high = (
      np.stack([self.x.pixels(compute), self.y.pixels(np.maximum(one, 1e-9))], axis=1).tolist()
      for one in losses
    )
    return Curve(marks, _polyline(middle), _polyline(low + high[::-1]) if law.has_interval else '')


def abbreviated(count: float) -> str:
  """As in 950, 1.35M or 15T."""
  for suffix, size in (('T', 1e12), ('B', 1e9), ('M', 1e6), ('k', 1e3)):
    if count >= 0.9995 * size:
      return f'{float(f"{count / size:.3g}"):g}{suffix}'
  return f'{count:.3g}'


def power_of_ten(value: float) -> str:
  """As in 2.5e12."""
  digits, _, exponent = f'{value:.2e}'.partition('e')
  return f'{float(digits):g}e{int(exponent)}'


def _x_axis(axis: str, span: list[float]) -> tuple[Axis, str]:
  """The axis and its title."""
  if axis == 'flops':  # Models of several sizes span orders of magnitude.
    return Axis(span, 0, WIDTH, is_log=True, label=power_of_ten), 'training FLOPs'
  if axis == 'seconds':
    name, unit = next(one for one in _TIME_UNITS.items() if span[1] >= 3 * one[1] or one[1] == 1)
    ticks = _even_ticks(0, span[1] / unit) * unit
    even = Axis([0, ticks[-1]], 0, WIDTH, least_unit=ticks[1], label=lambda at: _plain(at / unit))
    return even, f'{name} of training'
  label = abbreviated if axis == 'tokens' else None
  return Axis([0, *span], 0, WIDTH, least_unit=1, label=label), axis


def _even_ticks(low: float, high: float, least_unit: float = 0, most: int = _TICKS) -> np.ndarray:
  """Round numbers from at most `low` to at least `high`."""
  wanted = max(high - low, 1e-4 * abs(high)) / most or 1
  power = 10 ** math.floor(math.log10(wanted))
  unit = max(next(power * n for n in (1, 2, 5, 10) if power * n >= wanted), least_unit)
  first = math.floor(low / unit)
  return unit * np.arange(first, max(math.ceil(high / unit), first + 1) + 1)


def _log_ticks(low: float, high: float) -> np.ndarray:
  """Round numbers between `low` and `high`."""
  decades = math.log10(high / low)
  if decades < 0.9:
    ticks = _even_ticks(low, high, most=_TICKS + 2)
  else:
    powers = 10.0 ** np.arange(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    digits = (1, 2, 5) if decades < 2 else (1, 3) if decades < 3 else (1,)
    ticks = np.outer(powers, digits).ravel()[:: math.ceil(decades / 6)]
  return ticks[(low <= ticks) & (ticks <= high)]


def _thinned(curve: np.ndarray, most: int, is_log: bool) -> np.ndarray:
  """Averages a curve [2, N] down to at most `most` points. Its ends stay where they are in x."""
  if (count := curve.shape[1]) <= most:
    return curve
  spaced = np.geomspace(1, count, most) - 1 if is_log else np.linspace(0, count, most + 1)[:-1]
  starts = np.unique(spaced.astype(int))
  starts = starts[:-1] if is_log else starts  # The last part would be a single, noisy step.
  means = np.add.reduceat(curve, starts, axis=1) / np.diff(starts, append=count)
  means[0, [0, -1]] = curve[0, [0, -1]]
  return means


def _polyline(points: Sequence[Sequence[float]]) -> str:
  return ' '.join(f'{x:g},{y:g}' for x, y in points)


def _plain(value: float) -> str:
  return f'{value:,.0f}' if 1000 <= abs(value) < 1e7 else f'{value:.6g}'
