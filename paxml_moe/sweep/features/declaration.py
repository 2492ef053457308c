"""The registry of features: groups of settings that the full tier combines in its runs."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

from fiddle import selectors

from paxml_moe.config.job import Job
from paxml_moe.errors import UserError
from paxml_moe.layers.stack import Stack
from paxml_moe.sweep.trial import Trial

_Acted = Callable[[Trial], bool]


@dataclasses.dataclass(frozen=True)
class Feature:
  """Settings that the sweep tests by comparing a run that has them with a single-device reference.

  In place of a knob's value, a function may be given, which maps the experiment's value to it.

  Attributes:
    same_result: Knobs that must not change the result. The reference does not get them.
    other_result: Knobs that do change the result, so the reference gets them too.
    axis: A mesh axis that gets size 2.
    needs: Groups of other features. A run with this feature also gets one from each group.
    excludes: Features that cannot be used together with this one.
    rounds: Whether `same_result` lowers the precision, so that the result is only nearly the same.
    forces_routes: Whether the batches dictate each token's experts, in the reference too.
    cost: The factor by which it lengthens compilation. Costly features go into separate runs.
    suits: Whether it applies to a job. The job must also read the feature's first knob.
    bits: With `rounds`, the width of its dtype, which decides the tolerance.
    acted: Whether a run shows that the feature took effect. Its docstring says what it looks for.
      Without it, the sweep checks that `same_result` and `axis` change the experiment's config.
  """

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
  acted: _Acted | None = None

  @property
  def knobs(self) -> dict[str, Any]:
    return {**self.other_result, **self.same_result}

  @property
  def takes_an_axis(self) -> bool:
    return bool(self.axis) or 'DCN_MESH_SHAPE' in self.knobs

  @property
  def wanted_evidence(self) -> str:
    if self.acted is None:
      return "Each of the feature's settings changes the experiment's config."
    return ' '.join((self.acted.__doc__ or 'It gives no description.').split())

  def has_acted(self, run: Trial) -> bool:
    assert self.acted is not None
    try:
      return bool(self.acted(run))
    except KeyError:  # A feature that had no effect may leave its metric out of the results.
      return False

  def applies_to(self, job: Job) -> bool:
    first = next(iter(self.knobs), 'ICI_MESH_SHAPE')
    return first in job.knobs_in_use and self.suits(job)


FEATURES: dict[str, Feature] = {}


def feature(**fields: Any) -> Callable[[_Acted], _Acted]:
  """Decorates an `acted` function, and registers a feature under its name.

  The arguments are the other attributes of `Feature`.
  """

  def declare(acted: _Acted) -> _Acted:
    if acted.__name__ in FEATURES:
      raise UserError(f'The sweep has a feature called {acted.__name__} already.')
    FEATURES[acted.__name__] = Feature(acted=acted, **fields)
    return acted

  return declare


def in_order(names: Iterable[str]) -> tuple[str, ...]:
  return tuple(sorted(set(names), key=list(FEATURES).index))


def layers_in(job: Job, layer: type) -> list[Any]:
  """The templates of this class in the job's model."""
  return list(selectors.select(job.config.task.model, layer, check_nonempty=False))


def has_stack(job: Job) -> bool:
  return bool(layers_in(job, Stack))
