"""The report's page. It has no script and fetches nothing, and the template escapes all text."""

import colorsys
import importlib.resources
import math
from collections.abc import Sequence
from typing import NamedTuple

import jinja2
import numpy as np

from paxml_moe.jobs import goodput
from paxml_moe.report import charts, heat_maps, kinds, scaling_law
from paxml_moe.report.expert_use import ExpertUse
from paxml_moe.report.runs import RunSummary
from paxml_moe.report.scaling_law import Estimate
from paxml_moe.report.study import Study
from paxml_moe.utils.formatting import first_few

# The title of each curve, and whether its axis starts at zero.
_CHARTS = {
  'loss': ('Training loss', False),
  'eval_loss': ('Held-out loss', False),
  'eval_token_accuracy': ('Held-out token accuracy', False),
  'reward': ('Training reward', False),
  'eval_reward': ('Held-out reward', False),
  'learning_rate': ('Learning rate', True),
  'tokens_per_second_per_device': ('Tokens a second, on each device', True),
  'grad_norm': ('Gradient norm', True),
  'aux_loss': ('Auxiliary loss', True),
}
_AXES = {'steps': 'steps', 'tokens': 'tokens', 'flops': 'FLOPs', 'seconds': 'time'}
_COLORS = ('#1f6fc4', '#e07b1a', '#2a9358', '#c9364c', '#8458b8', '#7c5a48', '#d465b0', '#149fb0')
# Blue and orange come last, since the maps of loads beside these use them for low and high.
_DATA_COLORS = tuple(_COLORS[at] for at in (2, 4, 3, 7, 5, 6, 0, 1))
_DASHES = ('none', '7 3', '2 3', '9 3 2 3')
# With more heat map cells than this, each map becomes one image, with no tooltips.
_MOST_CELLS = 20_000


class _View(NamedTuple):
  """The charts against one axis, and the runs that cannot be put on it."""

  label: str
  charts: list[charts.LineChart]
  missing: list[str]


class _Routing(NamedTuple):
  run: RunSummary
  use: ExpertUse
  colors: list[str]
  maps: list[heat_maps.HeatMap]


def render(runs: Sequence[RunSummary], study: Study) -> str:
  trained = [run for run in runs if run.steps or not run.expert_use]
  differences = kinds.differing([run.settings for run in trained])
  loads = [heat_maps.training_load(run) for run in runs if run.loads]
  routings = [_routing(run, use) for run in runs for use in run.expert_use]
  cells = sum(one.values.size for one in loads + [m for one in routings for m in one.maps])
  pens = {
    run: (_COLORS[at % len(_COLORS)], _DASHES[at // len(_COLORS) % len(_DASHES)])
    for at, run in enumerate(runs)
  }
  series_names = [series.name for series in study.series]
  environment = jinja2.Environment(
    autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
  )
  environment.filters['estimate'] = _estimate
  template = importlib.resources.files(__package__).joinpath('page.html').read_text('utf-8')
  return environment.from_string(template).render(
    title=first_few([run.name for run in runs]),
    runs=trained,
    pens=pens,
    views={axis: _view(trained, axis) for axis in _AXES if any(run.steps for run in runs)},
    study=study,
    series_colors=dict(
      zip(series_names, _distinct_colors(len(series_names), _COLORS), strict=True)
    ),
    measures=kinds.differing([group[0].measure for group in study.groups]),
    confidence=scaling_law.CONFIDENCE,
    uses=goodput.USES,
    knobs=[name for name in differences if name.isupper()],
    fields=[name for name in differences if not name.isupper()],
    loads=loads,
    routings=routings,
    draws_cells=cells <= _MOST_CELLS,
    charts=charts,
    heat_maps=heat_maps,
  )


def _view(runs: Sequence[RunSummary], axis: str) -> _View:
  placed = [run for run in runs if axis in run.history.axes]
  found = [
    charts.LineChart(title, having, axis, metric, from_zero)
    for metric, (title, from_zero) in _CHARTS.items()
    if (having := [run for run in placed if metric in run.history.columns])
  ]
  missing = [run.name for run in runs if run.steps and run not in placed]
  return _View(_AXES[axis], [chart for chart in found if chart.lines], missing)


def _routing(run: RunSummary, use: ExpertUse) -> _Routing:
  colors = _distinct_colors(len(use.data), _DATA_COLORS)
  preferred = [heat_maps.preferences(use, colors)] if len(use.data) > 1 else []
  maps = [heat_maps.data_load(use, data) for data in range(len(use.data))]
  return _Routing(run, use, colors, preferred + maps)


def _distinct_colors(count: int, palette: Sequence[str]) -> list[str]:
  if count <= len(palette):
    return list(palette[:count])
  hues = (colorsys.hls_to_rgb(at / count, 0.35 + 0.2 * (at % 2), 0.7) for at in range(count))
  return [heat_maps.hex_color(255 * np.array(color)) for color in hues]


def _estimate(found: Estimate | np.ndarray, sign: str = '') -> str:
  """A value and its interval, with no more digits than the interval's width supports."""
  value, low, high = found if isinstance(found, Estimate) else Estimate.of(found)
  width = value if low is None or high is None else min(high - low, abs(value) or math.inf)
  digits = min(max(1 - math.floor(math.log10(abs(width) or 1e-9)), 0), 4)
  shown, *ends = (
    'unbounded' if one is None else f'{one:{sign}.{digits}f}' if abs(one) < 1e4 else f'{one:.0e}'
    for one in (value, low, high)
  )
  return shown if (low, high) == (None, None) else f'{shown} ({" to ".join(ends)})'
