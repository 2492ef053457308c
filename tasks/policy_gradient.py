"""The clipped policy-gradient loss, on rollouts that have advantages."""

import dataclasses
from typing import ClassVar

import jax
import jax.numpy as jnp

from paxml_moe.base_task import BaseTask
from paxml_moe.data.batch import Batch
from paxml_moe.errors import UserError, check_range
from paxml_moe.metrics import Mean, Statistic


@dataclasses.dataclass(frozen=True)
class PolicyGradientTask(BaseTask):
  """PPO's surrogate -min(r * A, clip(r) * A), where A is the advantage.

  The ratio r is the trained policy's probability of a token divided by the sampler's.

  Attributes:
    clip_low: r is clipped below at 1 minus this.
    clip_high: r is clipped above at 1 plus this.
  """

  clip_low: float = 0.2
  clip_high: float = 0.2

  reads_temperatures: ClassVar[bool] = True

  def __post_init__(self) -> None:
    check_range('clip_low', self.clip_low, at_least=0, at_most=1)
    check_range('clip_high', self.clip_high, at_least=0)

  def token_losses(
    self, logprobs: jax.Array, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    self.check_rollouts(batch)
    # Masked targets may hold any log-probability. Zero their log-ratios, or exp could overflow.
    log_ratios = jnp.where(batch.weights > 0, logprobs - batch.sampler_logprobs, 0)
    return self.clipped_losses(log_ratios, batch)

  def check_rollouts(self, batch: Batch) -> None:
    if batch.advantages is None or batch.sampler_logprobs is None:
      raise UserError('A policy-gradient task needs `advantages` and `logprobs` in its examples.')

  def clipped_losses(
    self, log_ratios: jax.Array, batch: Batch
  ) -> tuple[jax.Array, dict[str, Statistic]]:
    ratio = jnp.exp(log_ratios)
    plain = ratio * batch.advantages
    clipped = jnp.clip(ratio, 1 - self.clip_low, 1 + self.clip_high) * batch.advantages
    is_clipped = clipped < plain
    return -jnp.where(is_clipped, clipped, plain), {
      'clipped_share': Mean.of(is_clipped, batch.weights)
    }
