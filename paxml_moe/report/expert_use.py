"""Which experts serve which data, from the files that `--mode=experts` saves."""

import collections
import dataclasses
from typing import Any, NamedTuple

import numpy as np

from paxml_moe.errors import prefixed
from paxml_moe.jobs.folder import JobFolder
from paxml_moe.storage import Path
from paxml_moe.utils import nesting

_MOST_SPECIALISTS = 5


class Specialist(NamedTuple):
  layer: str
  expert: int
  load: float
  load_elsewhere: float


@dataclasses.dataclass(frozen=True)
class ExpertUse:
  """The routing of D datasets by one model, which has L layers of at most E experts.

  Attributes:
    step: The step of the model's checkpoint, if it has one.
    load: Each expert's share [D, L, E] of its layer's choices. NaN pads a layer with fewer experts.
    weight: The mean routing weight [D, L, E] of an expert when it is chosen.
  """

  step: int | None
  layers: list[str]
  data: list[str]
  tokens: list[int]
  load: np.ndarray
  weight: np.ndarray

  @property
  def affinity(self) -> np.ndarray:
    """Each dataset's share [D, L, E] of an expert's work, if all had equally many tokens."""
    total = self.load.sum(axis=0)
    return self.load / np.where(total == 0, 1, total)

  def specialists(self, data: int) -> list[Specialist]:
    """The experts whose load on this dataset is furthest above their mean on the others."""
    own, others = self.load[data], np.delete(self.load, data, axis=0).mean(axis=0)
    gain = np.nan_to_num(own - others)
    best = np.argsort(-gain, axis=None, kind='stable')[:_MOST_SPECIALISTS]
    return [
      Specialist(self.layers[layer], int(expert), own[layer, expert], others[layer, expert])
      for layer, expert in zip(*np.unravel_index(best, gain.shape), strict=True)
      if gain[layer, expert] > 0
    ]


def files_in(folder: JobFolder) -> list[Path]:
  home = JobFolder(folder.path / 'experts')
  files = [file for file in home.path.children() if file.name.endswith('.json')]
  # In a folder of runs, one may be called `experts`.
  return [] if not files or home.has_job or home.metrics.path.exists() else files


def read(folder: JobFolder) -> list[ExpertUse]:
  """The folder's measurements. Those of different steps or routers are kept apart."""
  groups = collections.defaultdict(list)
  for file in files_in(folder):
    with prefixed(f'{file} is not a record of expert use:', ValueError, TypeError, KeyError):
      saved = nesting.parse_json(file.read_text())
      layers = tuple(map(str, saved['layers']))
      load, weight = _padded(saved['load']), _padded(saved['weight'])
      if len(load) != len(layers) or load.shape != weight.shape:
        raise ValueError('its layers, load and weight differ in length')
      measured = str(saved['data']), int(saved['tokens']), load, weight
      routers = repr([saved.get('fingerprint'), saved.get('top_k'), load.shape])
      groups[saved['step'], layers, routers].append(measured)
  found = []
  for (step, layers, _), members in groups.items():
    data, tokens, loads, weights = map(list, zip(*members, strict=True))
    found.append(ExpertUse(step, list(layers), data, tokens, np.stack(loads), np.stack(weights)))
  return found


def _padded(rows: list[list[Any]]) -> np.ndarray:
  width = max(map(len, rows))
  return np.array([[*row, *[None] * (width - len(row))] for row in rows], float)
