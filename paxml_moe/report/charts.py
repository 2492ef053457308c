"""The geometry of the charts. The page's template turns it into SVG."""

import math
from collections.abc import Mapping

import numpy as np

WIDTH, HEIGHT = 460, 220
_MOST_POINTS = 300
_TICKS = 5
# The heat map's colour scale, in multiples of the mean expert load.
LOAD_STOPS = (0, 1, 2, 4)
_LOAD_COLORS = ((49, 104, 178), (240, 240, 236), (240, 160, 70), (170, 40, 30))


class ChartAxis:
  """A range of values, widened to round numbers, along the pixels from `start` to `end`."""

  def __init__(self, low: float, high: float, start: int, end: int, least_unit: float = 0) -> None:
    wanted = max(high - low, 1e-4 * abs(high)) / _TICKS or 1
    power = 10 ** math.floor(math.log10(wanted))
    unit = max(next(power * n for n in (1, 2, 5, 10) if power * n >= wanted), least_unit)
    first = math.floor(low / unit)
    ticks = unit * np.arange(first, max(math.ceil(high / unit), first + 1) + 1)
    self._range, self._pixels = ticks[[0, -1]], (start, end)
    self.ticks = list(zip(self.pixels(ticks), map(_label, ticks), strict=True))

  def pixels(self, values: np.ndarray) -> list[float]:
    return np.interp(values, self._range, self._pixels).round(1).tolist()


class LineChart:
  """A chart of curves [2, N], each under its run's index. `lines` has their points in pixels."""

  def __init__(self, title: str, curves: Mapping[int, np.ndarray], from_zero: bool) -> None:
    thinned = {index: _thinned(curve) for index, curve in curves.items()}
    steps, heights = np.concatenate(list(thinned.values()), axis=1)
    self.title, self.x = title, ChartAxis(0, steps.max(), 0, WIDTH, least_unit=1)
    lowest = min(heights.min(), 0) if from_zero else heights.min()
    self.y = ChartAxis(lowest, heights.max(), HEIGHT, 0)
    self.lines = {
      index: list(zip(self.x.pixels(x), self.y.pixels(y), strict=True))
      for index, (x, y) in thinned.items()
    }


def heat_color(share: float) -> str:
  """The colour of an expert whose load is this multiple of the mean."""
  channels = zip(*_LOAD_COLORS, strict=True)
  return '#' + ''.join(f'{int(np.interp(share, LOAD_STOPS, channel)):02x}' for channel in channels)


def _thinned(curve: np.ndarray) -> np.ndarray:
  """Downsamples a curve [2, N] by averaging, so that a long run does not make a large page."""
  size = math.ceil(curve.shape[1] / _MOST_POINTS)
  parts = np.split(curve, range(size, curve.shape[1], size), axis=1)
  return np.stack([part.mean(axis=1) for part in parts], axis=1)


def _label(value: float) -> str:
  return f'{value:,.0f}' if 1000 <= abs(value) < 1e7 else f'{value:.6g}'
