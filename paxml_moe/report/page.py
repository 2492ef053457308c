"""The report's page. It has no script and fetches nothing, and the template escapes all text."""

import importlib.resources
from collections.abc import Sequence

import jinja2

from paxml_moe.jobs import goodput
from paxml_moe.report import charts
from paxml_moe.report.runs import RunSummary

# The title of each curve, and whether its axis starts at zero.
_CHARTS = {
  'loss': ('Training loss', False),
  'eval_loss': ('Held-out loss', False),
  'eval_token_accuracy': ('Held-out token accuracy', False),
  'reward': ('Training reward', False),
  'eval_reward': ('Held-out reward', False),
  'tokens_per_second_per_device': ('Tokens a second, on each device', True),
  'grad_norm': ('Gradient norm', True),
  'aux_loss': ('Auxiliary loss', True),
}
_COLORS = ('#1f6fc4', '#e07b1a', '#2a9358', '#c9364c', '#8458b8', '#7c5a48', '#d465b0', '#149fb0')
_DASHES = ('none', '7 3', '2 3', '9 3 2 3')


def render(runs: Sequence[RunSummary]) -> str:
  lines = [
    charts.LineChart(title, curves, from_zero)
    for name, (title, from_zero) in _CHARTS.items()
    if (curves := {at: run.curves[name] for at, run in enumerate(runs) if name in run.curves})
  ]
  names = dict.fromkeys(name for run in runs for name in run.settings)
  settings = {name: [run.settings.get(name) for run in runs] for name in names}
  differences = {name: texts for name, texts in settings.items() if len(set(texts)) > 1}
  line_styles = [
    (_COLORS[at % len(_COLORS)], _DASHES[at // len(_COLORS) % len(_DASHES)])
    for at in range(len(runs))
  ]
  environment = jinja2.Environment(
    autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
  )
  template = importlib.resources.files(__package__).joinpath('page.html').read_text('utf-8')
  return environment.from_string(template).render(
    runs=runs,
    pens=line_styles,
    uses=goodput.USES,
    lines=lines,
    charts=charts,
    knobs={name: texts for name, texts in differences.items() if name.isupper()},
    fields={name: texts for name, texts in differences.items() if not name.isupper()},
  )
