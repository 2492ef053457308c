"""Upcycling: turns any dense model into an MoE whose experts start as copies of its MLPs."""

import logging
from typing import Any

import fiddle as fdl
from fiddle import selectors

from paxml_moe.config.values import Amount, Size
from paxml_moe.errors import UserError
from paxml_moe.experiments.moe import MoeTransformer
from paxml_moe.experiments.transformer import Config
from paxml_moe.layers.moe.mixture import MixtureOfExperts
from paxml_moe.model.growing import UpcycledWeights

_log = logging.getLogger(__name__)


class Upcycled(MoeTransformer):
  """The mixin that UPCYCLE_EXPERTS adds to an experiment."""

  UPCYCLE_SHARDS: Size = 1  # Cuts each copy of an MLP into this many fine-grained experts.
  UPCYCLE_REDRAW: Amount = 0.0  # The share of each expert's units that is reinitialized.

  @property
  def NUM_EXPERTS(self) -> Size:  # type: ignore[override]
    return self.UPCYCLE_EXPERTS

  @property
  def EXPERTS_PER_TOKEN(self) -> Size:  # type: ignore[override]
    return min(2 * self.UPCYCLE_SHARDS, self.NUM_EXPERTS)

  @property
  def EXPERT_DIMS(self) -> Size:
    return self.HIDDEN_DIMS // self.UPCYCLE_SHARDS

  def task(self) -> Config:
    task = super().task()
    if not list(selectors.select(task.model, MixtureOfExperts, check_nonempty=False)):
      raise UserError(
        f'UPCYCLE_EXPERTS gives {type(self).__name__} no experts. It needs a layer that '
        'FFN_PATTERN calls moe, and that no ffn() of your own replaces.'
      )
    return task

  def derived_weights(self, weights: Config | None) -> Config:
    self._check()
    return fdl.Config(
      UpcycledWeights,
      source=super().derived_weights(weights),
      shards=self.UPCYCLE_SHARDS,
      redrawn=self.UPCYCLE_REDRAW,
      seed=self.SEED,
      init_std=self.INIT_STD,
    )

  def experts(self) -> Config:
    experts = super().experts()
    return fdl.copy_with(experts, use_bias=True) if self.MLP_BIAS else experts

  def shared_expert(self) -> Config:
    return self.gated(super().shared_expert())

  def mini(self) -> dict[str, Any]:
    derived = ('NUM_EXPERTS', 'EXPERTS_PER_TOKEN', 'EXPERT_DIMS')
    return {name: value for name, value in super().mini().items() if name not in derived}

  def _check(self) -> None:
    others = (base for base in type(self).__mro__ if not issubclass(base, Upcycled))
    if any(issubclass(base, MoeTransformer) and base is not MoeTransformer for base in others):
      raise UserError(
        f'UPCYCLE_EXPERTS is for a dense family, and {type(self).__name__} has experts.'
      )
    if self.KEEP_EXPERTS is not None:
      raise UserError('UPCYCLE_EXPERTS starts from a dense model, which KEEP_EXPERTS cannot prune.')
    shards = self.UPCYCLE_SHARDS
    for name in ('HIDDEN_DIMS', 'UPCYCLE_EXPERTS', 'EXPERTS_PER_TOKEN'):
      if getattr(self, name) % shards:
        raise UserError(f'UPCYCLE_SHARDS={shards} must divide {name}={getattr(self, name)}.')
    if (self.NUM_EXPERTS, self.EXPERT_DIMS * shards) != (self.UPCYCLE_EXPERTS, self.HIDDEN_DIMS):
      raise UserError('UPCYCLE_EXPERTS and UPCYCLE_SHARDS decide NUM_EXPERTS and EXPERT_DIMS.')
    if not self.RENORMALIZE_ROUTES:
      _log.warning(
        'Without RENORMALIZE_ROUTES, the upcycled model does not start as the dense one.'
      )
