"""A run's metrics.jsonl as columns, with each step's place on the axes of the charts."""

import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.jobs.folder import JobFolder

_ROWS_AT_ONCE = 2000
_SPEEDS = ('tflops_per_second_per_device', 'tokens_per_second_per_device')
_FOR_THE_AXES = ('step', 'tokens_seen', 'flops_seen', 'step_seconds', *_SPEEDS)


class History:
  """The values of some metrics at each of the N logged steps.

  Attributes:
    columns: An array [N] for each metric that has a value. It is NaN at the steps that have none.
    axes: Arrays [N] of the `steps`, `tokens`, `flops` and `seconds` of training up to each step.
      An axis that the folder does not determine is absent.
  """

  def __init__(self, folder: JobFolder, settings: Mapping[str, str], names: Sequence[str]) -> None:
    found = _read(folder, [*dict.fromkeys([*_FOR_THE_AXES, *names])])
    self.columns = {name: found[name] for name in names if not np.isnan(found[name]).all()}
    steps = found['step']
    # Releases up to 0.2.0 logged no totals. The ratio of their two speeds is the FLOPs of a token.
    batch = np.diff(steps, prepend=0) * _tokens_per_step(folder, settings, steps)
    with np.errstate(divide='ignore', invalid='ignore'):
      flops_per_token = 1e12 * found[_SPEEDS[0]] / found[_SPEEDS[1]]
    axes = {
      'steps': steps,
      'tokens': _filled(found['tokens_seen'], batch.cumsum()),
      'flops': _filled(found['flops_seen'], (batch * flops_per_token).cumsum()),
      'seconds': found['step_seconds'].cumsum(),
    }
    self.axes = {
      name: axis for name, axis in axes.items() if (np.isfinite(axis) & (axis > 0)).all()
    }
    self.axes = self.axes | {'steps': steps} if len(steps) else {}

  def total(self, axis: str) -> float | None:
    return float(self.axes[axis][-1]) if axis in self.axes else None

  def last(self, metric: str) -> float | None:
    """The metric's latest finite value."""
    column = self.columns.get(metric)
    return None if column is None else float(column[~np.isnan(column)][-1])

  def at(self, step: int, name: str) -> float | None:
    """A metric or an axis at this step. None if it has no value there."""
    if (column := self.columns.get(name, self.axes.get(name))) is None:
      return None
    found = column[(self.axes['steps'] == step) & ~np.isnan(column)]
    return float(found[0]) if len(found) else None

  def curve(self, axis: str, metric: str, after_step: int | None = None) -> np.ndarray:
    """The points [2, n] at which the metric has a value."""
    column = self.columns[metric]
    shown = ~np.isnan(column) & (after_step is None or self.axes['steps'] > after_step)
    return np.stack([self.axes[axis][shown], column[shown]])


def _read(folder: JobFolder, names: Sequence[str]) -> dict[str, np.ndarray]:
  rows, parts = folder.metrics.read(), [np.zeros((len(names), 0))]
  while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
    parts.append(np.stack([_numbers([row.get(name) for row in chunk]) for name in names]))
  if not parts[1:] and '\n' in folder.metrics.path.read_text():
    raise UserError(
      f'{folder.metrics.path} is not a metrics file of this trainer: no line has a step.'
    )
  return {name: np.concatenate([part[at] for part in parts]) for at, name in enumerate(names)}


def _numbers(values: list[Any]) -> np.ndarray:
  """The values as floats, with NaN for any that is not a finite number."""
  if values.count(None) == len(values):
    return np.full(len(values), np.nan)
  if not set(map(type, values)) <= {float, int, type(None)}:
    values = [value if isinstance(value, int | float) else None for value in values]
  array = np.array(values, float)
  return np.where(np.isfinite(array), array, np.nan)


def _filled(logged: np.ndarray, derived: np.ndarray) -> np.ndarray:
  return np.where(np.isnan(logged), derived, logged)


def _tokens_per_step(
  folder: JobFolder, settings: Mapping[str, str], steps: np.ndarray
) -> np.ndarray:
  """Batch size times length [N], from the settings and their changes. NaN if these do not tell."""
  changes, tokens = folder.read_changes(), np.ones(len(steps))
  for path in 'datasets[0].batch_size', 'datasets[0].seq_len':
    own = [(step, *texts[path]) for step, texts in changes if path in texts]
    now = settings.get(path, '')
    sizes = np.full(len(steps), _size(own[0][1] if own else now))
    for step, _, new in own:
      sizes[steps > step] = _size(new)
    # A rollback can undo a change and leave its entry. Then the entries do not add up.
    follows = [new for _, _, new in own] == [*(old for _, old, _ in own), now][1:]
    tokens *= sizes if follows else np.nan
  return tokens


def _size(text: str) -> float:
  return float(text) if re.fullmatch(r'[0-9]+', text) else np.nan
