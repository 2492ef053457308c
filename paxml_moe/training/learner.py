"""Which weights learn, and by what rule."""

import dataclasses
import fnmatch

import jax

from paxml_moe.errors import UserError, check_range, suggest
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.training.optimizers import Optimizer
from paxml_moe.training.schedules import Schedule
from paxml_moe.weights import WeightSpec


@dataclasses.dataclass(frozen=True)
class Learner:
  """An optimizer with its rate, its clipping and the weights that it leaves alone.

  Attributes:
    learning_rate: The schedule's peak.
    clip_norm: Gradients are scaled down to this global norm. None leaves them.
    frozen: Globs over weights' paths, as `describe` prints them. These weights do not change, and
      have no optimizer state.
  """

  optimizer: Optimizer
  learning_rate: float
  schedule: Schedule = dataclasses.field(default_factory=Schedule)
  clip_norm: float | None = 1.0
  frozen: list[str] = dataclasses.field(default_factory=list)

  def __post_init__(self) -> None:
    check_range('learning_rate', self.learning_rate, at_least=0)
    check_range('clip_norm', self.clip_norm, above=0)

  def rate(self, step: jax.Array, num_steps: int) -> jax.Array:
    return self.learning_rate * self.schedule(step, num_steps)

  def unfrozen(self, blueprint: Blueprint) -> dict[str, WeightSpec]:
    specs = dict(blueprint.weights)
    for pattern in self.frozen:
      if not (matches := fnmatch.filter(blueprint.weights, pattern)):
        raise UserError(
          f'The frozen pattern {pattern!r} matches no weight. {suggest(pattern, blueprint.weights)}'
        )
      specs = {path: spec for path, spec in specs.items() if path not in matches}
    return specs

  def trained(self, blueprint: Blueprint) -> dict[str, WeightSpec]:
    """The weights that get a gradient."""
    specs = {
      path: spec for path, spec in self.unfrozen(blueprint).items() if spec.role == 'trained'
    }
    if not specs:
      raise UserError(f'The frozen patterns {self.frozen} leave no weight to train.')
    return specs
