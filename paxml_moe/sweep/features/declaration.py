"""How a feature declares itself to the sweep."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from fiddle import selectors

from paxml_moe.config.job import Job
from paxml_moe.errors import UserError
from paxml_moe.sweep.evidence import Evidence

_Acted = Callable[[Evidence], bool]


@dataclasses.dataclass(frozen=True)
class Feature:
  """A value of a knob may be a function of the experiment's own value.

  Attributes:
    acted: Whether a run shows that the feature took effect. Its docstring says what it looks for.
    same_result: Knobs that the reference run lacks, since they must not change the result.
    other_result: Knobs that do change it, so the reference run gets them too.
    axis: A mesh axis that gets two devices.
    needs: A run with this feature has one of each group of these as well.
    excludes: Features that the product refuses beside this one.
    rounds: Its `same_result` lowers the precision, so the result is only nearly the same.
    bits: If it rounds, the width of its format, 16 or 8. That decides the tolerance.
    forces_routes: The batches bring their own routes, to the reference run too.
    cost: The factor by which it lengthens a step's compilation. The design keeps costly ones apart.
    suits: Whether it applies to an experiment that reads its first knob.
  """

  acted: _Acted
  same_result: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  other_result: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  axis: str | None = None
  needs: Sequence[Sequence[str]] = ()
  excludes: Sequence[str] = ()
  rounds: bool = False
  forces_routes: bool = False
  cost: float = 1.05
  suits: Callable[[Job], bool] = lambda job: True
  bits: Literal[8, 16] = 8

  @property
  def knobs(self) -> dict[str, Any]:
    return {**self.other_result, **self.same_result}

  @property
  def changes_reference(self) -> bool:
    return bool(self.other_result) or self.forces_routes

  @property
  def takes_an_axis(self) -> bool:
    return bool(self.axis) or 'DCN_MESH_SHAPE' in self.knobs

  @property
  def sign(self) -> str:
    return ' '.join((self.acted.__doc__ or 'It gives no description.').split())

  def applies_to(self, job: Job) -> bool:
    first = next(iter(self.knobs), 'ICI_MESH_SHAPE')
    return first in job.knobs_in_use and self.suits(job)


FEATURES: dict[str, Feature] = {}


def feature(**fields: Any) -> Callable[[_Acted], _Acted]:
  """Declares a feature under the name of the function that finds its evidence.

  The arguments are the attributes of `Feature`.
  """

  def declare(acted: _Acted) -> _Acted:
    if acted.__name__ in FEATURES:
      raise UserError(f'The sweep has a feature called {acted.__name__} already.')
    FEATURES[acted.__name__] = Feature(acted, **fields)
    return acted

  return declare


def in_order(names: Iterable[str]) -> tuple[str, ...]:
  return tuple(sorted(set(names), key=list(FEATURES).index))


def layers_in(job: Job, layer: type) -> list[Any]:
  """The templates of this class in the job's model."""
  return list(selectors.select(job.config.task.model, layer, check_nonempty=False))
