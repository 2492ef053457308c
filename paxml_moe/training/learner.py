"""The optimizer's settings, and which weights it trains."""

import dataclasses

import jax
import numpy as np

from paxml_moe.errors import UserError, check_range, suggest
from paxml_moe.model.blueprint import Blueprint
from paxml_moe.training.optimizers import Optimizer
from paxml_moe.training.schedules import Schedule
from paxml_moe.training.spikes import SpikeGuard
from paxml_moe.weights import WeightSpec


@dataclasses.dataclass(frozen=True)
class Learner:
  """An optimizer with its learning rate, gradient clipping and frozen weights.

  Attributes:
    learning_rate: The schedule's peak.
    clip_norm: Gradients are scaled down to this global norm. None does not clip.
    frozen: Globs over weights' names, or over the paths that `describe` prints. These weights do
      not change. An array whose layers are all frozen has no optimizer state.
    spike_guard: If set, skips a step whose loss or gradient norm is far above recent ones.
    qk_clip: A limit on attention logits. After each update, a head whose largest logit exceeded it
      has its query and key weights scaled down to meet it.
    rate_multipliers: Maps globs, as in `frozen`, to factors on those weights' learning rate, and so
      on their weight decay too. A weight that several globs match gets the product.
  """

  optimizer: Optimizer
  learning_rate: float
  schedule: Schedule = dataclasses.field(default_factory=Schedule)
  clip_norm: float | None = 1.0
  frozen: list[str] = dataclasses.field(default_factory=list)
  _: dataclasses.KW_ONLY
  spike_guard: SpikeGuard | None = None
  qk_clip: float | None = None
  rate_multipliers: dict[str, float] = dataclasses.field(default_factory=dict)

  def __post_init__(self) -> None:
    check_range('learning_rate', self.learning_rate, at_least=0)
    check_range('clip_norm', self.clip_norm, above=0)
    check_range('QK_CLIP', self.qk_clip, above=0)
    for pattern, multiplier in self.rate_multipliers.items():
      check_range(f'LR_MULTIPLIERS[{pattern!r}]', multiplier, at_least=0)

  def rate(self, step: jax.Array, num_steps: int) -> jax.Array:
    return self.learning_rate * self.schedule(step, num_steps)

  def multipliers(self, blueprint: Blueprint) -> dict[str, np.ndarray]:
    """The factors on the rate of each trained weight that has any: [layers, 1, ...], or []."""
    if not self.rate_multipliers:
      return {}
    trained, by_name = self.trained(blueprint), dict[str, float]()
    moving = {name for path in trained for name in blueprint.layer_names(path)}
    moving -= self._frozen_names(blueprint)
    for pattern, multiplier in self.rate_multipliers.items():
      if not (names := moving.intersection(_matches(blueprint, pattern, 'LR_MULTIPLIERS'))):
        raise UserError(f'The LR_MULTIPLIERS pattern {pattern!r} matches no weight that trains.')
      by_name |= {name: by_name.get(name, 1) * multiplier for name in names}
    found = {}
    for path, spec in trained.items():
      factors = np.array([by_name.get(name, 1) for name in blueprint.layer_names(path)], np.float32)
      if (factors != 1).any():
        found[path] = factors.reshape(() if spec.layers is None else (-1, *[1] * len(spec.shape)))
    return found

  def unfrozen(self, blueprint: Blueprint) -> dict[str, WeightSpec]:
    """The weights that have at least one layer which `frozen` does not match."""
    frozen = self._frozen_names(blueprint)
    return {
      path: spec
      for path, spec in blueprint.weights.items()
      if not frozen.issuperset(blueprint.layer_names(path))
    }

  def frozen_layers(self, blueprint: Blueprint) -> dict[str, np.ndarray]:
    """For each weight that is frozen in only some layers, a mask of those: [layers, 1, ...]."""
    frozen, masks = self._frozen_names(blueprint), {}
    for path, spec in self.unfrozen(blueprint).items():
      if any(mask := [name in frozen for name in blueprint.layer_names(path)]):
        masks[path] = np.reshape(mask, (-1, *[1] * len(spec.shape)))
    return masks

  def trained(self, blueprint: Blueprint) -> dict[str, WeightSpec]:
    """The weights that get a gradient."""
    specs = {
      path: spec for path, spec in self.unfrozen(blueprint).items() if spec.role == 'trained'
    }
    if self.frozen and not specs:
      raise UserError(f'The frozen patterns {self.frozen} leave no weight to train.')
    return specs

  def frozen_but_adapted(self, blueprint: Blueprint) -> list[str]:
    """The names that `frozen` matches, of weights that change all the same, through an adapter."""
    frozen, names = self._frozen_names(blueprint), blueprint.layer_names
    return [
      name
      for path, adapter in blueprint.adapters.items()
      for name, own in zip(names(path), names(adapter.b), strict=True)
      if name in frozen and own not in frozen
    ]

  def count_trainable(self, blueprint: Blueprint) -> int:
    """The number of parameters that the optimizer updates."""
    frozen = {path: mask.mean() for path, mask in self.frozen_layers(blueprint).items()}
    specs = self.trained(blueprint)
    return sum(round(spec.size * (1 - frozen.get(path, 0))) for path, spec in specs.items())

  def _frozen_names(self, blueprint: Blueprint) -> set[str]:
    return {name for pattern in self.frozen for name in _matches(blueprint, pattern, 'frozen')}


def _matches(blueprint: Blueprint, pattern: str, kind: str) -> list[str]:
  if not (names := blueprint.names_matching(pattern)):
    hint = suggest(pattern, [*blueprint.weights, *blueprint.names])
    raise UserError(f'The {kind} pattern {pattern!r} matches no weight. {hint}')
  return names
