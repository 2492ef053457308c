"""Reads KEEP_EXPERTS as an order of each layer's experts, and picks the best of them."""

import contextlib
import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from paxml_moe.errors import UserError, prefixed
from paxml_moe.model.routers import LayerRouter
from paxml_moe.storage import Path
from paxml_moe.utils import nesting


@dataclasses.dataclass(frozen=True)
class ExpertRanking:
  """Which experts are the most useful. As a dict, it is itself a valid KEEP_EXPERTS.

  Attributes:
    ranking: For each router, the ids of all its experts, with the most useful first.
    routers: The name of each of those routers. None means the model's, in order.
    fingerprint: The `routers.fingerprint` of the model that was measured. It may be empty.
    file: Where this was read from, if from a file.
  """

  ranking: list[list[int]]
  routers: list[str] | None
  fingerprint: dict[str, list[float]]
  file: str | None

  @classmethod
  def of(cls, use: str | Mapping[str, Any]) -> Self:
    """Reads a result of `--mode=experts`, or the file that holds one.

    An expert's use is its load times its mean weight: its share of the routing weight of all
    tokens. A `ranking` in place of those two is taken as it is.
    """
    file, content = (use, _read(use)) if isinstance(use, str) else (use.get('file'), use)
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
      rows = content['ranking'] if 'ranking' in content else _by_use(content)
      ranking = [list(map(operator.index, row)) for row in rows]
      names = content.get('routers')
      samples = content.get('fingerprint', {})
      samples = {name: list(map(float, values)) for name, values in samples.items()}
      is_complete = all(sorted(row) == list(range(len(row))) for row in ranking)
      if ranking and is_complete and (names is None or len(set(names)) == len(ranking)):
        return cls(ranking, names and list(map(str, names)), samples, file)
    raise UserError(
      f'{_label(file)} is not a result of --mode=experts. For each MoE layer, it needs a `load` '
      'and a `weight` of every expert, or else a `ranking` that has the id of every expert once.'
    )

  def __str__(self) -> str:
    return _label(self.file)

  def for_routers(self, routers: Sequence[LayerRouter]) -> dict[LayerRouter, list[int]]:
    """The ranking for each of a model's routers."""
    if self.routers is None:
      if len(self.ranking) != len(routers):
        raise UserError(
          f'{self} is for another model: it has {len(self.ranking)} MoE layers, not {len(routers)}.'
        )
      return dict(zip(routers, self.ranking, strict=True))
    by_name = dict(zip(self.routers, self.ranking, strict=True))
    if absent := [router.name for router in routers if router.name not in by_name]:
      how = 'with this MTP_DEPTH' if absent[0].startswith('mtp_') else 'on this model'
      raise UserError(f'{self} is for another model: it lacks {absent[0]}. Measure again, {how}.')
    return {router: by_name[router.name] for router in routers}

  def check_measured_on(self, fingerprint: Mapping[str, Sequence[float]], source: object) -> None:
    """Raises if the routers differ by more than an export in bfloat16 would make them."""
    for name in sorted(self.fingerprint.keys() & fingerprint.keys()):
      ours, theirs = self.fingerprint[name], fingerprint[name]
      if len(ours) != len(theirs) or not np.allclose(ours, theirs, rtol=2**-7, atol=1e-7):
        raise UserError(
          f'{self} is for another model, or another checkpoint: it was measured with another '
          f'{name} than that of {source}. Run --mode=experts on the weights that you prune.'
        )


def best_of(ranking: Sequence[int], router: LayerRouter) -> list[int]:
  """The ids of the experts that a pruned `router` keeps, in their old order.

  Every group keeps equally many, so that each expert stays in its group.
  """
  before, groups = len(ranking), router.groups
  if before <= router.num_experts:
    raise UserError(
      f'KEEP_EXPERTS describes {before} experts in layer {router.layer}, so NUM_EXPERTS must be '
      f'below that, and it is {router.num_experts}.'
    )
  if before % groups:
    raise UserError(f'KEEP_EXPERTS describes {before} experts, which do not form {groups} groups.')
  members = ([e for e in ranking if e // (before // groups) == group] for group in range(groups))
  return sorted(expert for own in members for expert in own[: router.num_experts // groups])


def _by_use(content: Mapping[str, Any]) -> list[np.ndarray]:
  ranking = []
  for load, weight in zip(content['load'], content['weight'], strict=True):
    use = np.abs(np.array([load, weight], float).prod(0))
    if use.ndim != 1 or not np.isfinite(use).all():
      raise ValueError
    ranking.append(np.argsort(-use, kind='stable'))
  return ranking


def _read(file: str) -> Any:
  with prefixed(f'Cannot read {_label(file)}:', OSError):
    content = Path.of(file).read_bytes()
  with prefixed(f'{_label(file)} is not JSON:', ValueError):
    return nesting.parse_json(content)


def _label(file: str | None) -> str:
  return f'KEEP_EXPERTS={file}' if file else 'KEEP_EXPERTS'
