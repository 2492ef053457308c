"""Learning-rate schedules. Steps count from 1, so no step is spent at a rate of zero."""

import dataclasses

import jax
import jax.numpy as jnp

from paxml_moe.errors import check_range


@dataclasses.dataclass(frozen=True)
class Schedule:
  """A linear warm-up, and then a constant rate. Subclasses decay it."""

  warmup_steps: int = 0

  def __post_init__(self) -> None:
    check_range('warmup_steps', self.warmup_steps, at_least=0)

  def __call__(self, step: jax.Array, num_steps: int) -> jax.Array:
    """The fraction of the peak rate at `step` of `num_steps`."""
    peak = max(self.warmup_steps, 1)
    progress = jnp.clip((step - peak) / max(num_steps - peak, 1), 0, 1)
    return jnp.minimum(step / peak, 1) * self.decay(progress)

  def decay(self, progress: jax.Array) -> jax.Array | float:
    """The fraction of the peak rate, as `progress` after the warm-up goes from 0 to 1."""
    return 1.0


@dataclasses.dataclass(frozen=True)
class Cosine(Schedule):
  final_share: float = 0.1

  def decay(self, progress: jax.Array) -> jax.Array:
    return self.final_share + (1 - self.final_share) * (1 + jnp.cos(jnp.pi * progress)) / 2


@dataclasses.dataclass(frozen=True)
class Linear(Schedule):
  final_share: float = 0.1

  def decay(self, progress: jax.Array) -> jax.Array:
    return 1 - (1 - self.final_share) * progress


@dataclasses.dataclass(frozen=True)
class WarmupStableDecay(Schedule):
  """Holds the peak, and then falls linearly.

  The fall takes the last `decay_steps`, or else the last `decay_share` of the steps after warm-up.
  """

  final_share: float = 0.1
  decay_share: float = 0.2
  _: dataclasses.KW_ONLY
  decay_steps: int | None = None

  def __post_init__(self) -> None:
    super().__post_init__()
    check_range('decay_share', self.decay_share, above=0, at_most=1)
    check_range('decay_steps', self.decay_steps, at_least=1)

  def __call__(self, step: jax.Array, num_steps: int) -> jax.Array:
    if self.decay_steps is None:
      return super().__call__(step, num_steps)
    fallen = jnp.clip(1 - (num_steps - step) / self.decay_steps, 0, 1)
    return Schedule(self.warmup_steps)(step, num_steps) * (1 - (1 - self.final_share) * fallen)

  def decay(self, progress: jax.Array) -> jax.Array:
    remaining = jnp.minimum((1 - progress) / self.decay_share, 1)
    return self.final_share + (1 - self.final_share) * remaining
