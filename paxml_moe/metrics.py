"""Statistics that merge exactly across microbatches, replicas and layers, as CLU metrics."""

from collections.abc import Iterable
from typing import Any, Self

import jax
import numpy as np
from clu import metrics
from flax import struct

from paxml_moe.errors import UserError

# The metrics that the trainer itself writes. A model or a task may not use these names.
_RESERVED_NAMES = frozenset({
  *('step', 'loss', 'aux_loss', 'eval_loss', 'grad_norm', 'learning_rate', 'total_weights'),
  *('step_seconds', 'tokens_per_second_per_device', 'tflops_per_second_per_device'),
  *('skipped_steps', 'skipped_records', 'peak_expert_load', 'idle_experts'),
})  # fmt: skip


class Statistic(metrics.Metric):
  """A metric whose fields add up. They hold JAX arrays in the step and NumPy arrays after it."""

  def merge(self, other: Self) -> Self:
    return jax.tree.map(lambda ours, theirs: ours + theirs, self, other)

  def reduce(self) -> Self:
    """Merges along the leading axis."""
    return jax.tree.map(lambda field: field.sum(0), self)


@struct.dataclass
class Sum(Statistic):
  """A count or a total. Keep it in integers or float32."""

  total: Any

  def compute(self) -> Any:
    return self.total


@struct.dataclass
class Mean(Statistic):
  """A weighted mean, which is 0 when there is no weight."""

  total: Any
  weight: Any

  @classmethod
  def of(cls, values: jax.Array, weights: jax.Array) -> Self:
    weights = weights.astype(np.float32)
    return cls((values * weights).sum(), weights.sum())

  def compute(self) -> Any:
    return self.total / (self.weight + (self.weight == 0))


@struct.dataclass
class Perplexity(Mean):
  """The exponential of a weighted mean of cross-entropies, in nats."""

  def compute(self) -> Any:
    with np.errstate(over='ignore'):
      return np.exp(super().compute())


@struct.dataclass
class Max(Statistic):
  value: Any

  def merge(self, other: Self) -> Self:
    arrays = self.value.__array_namespace__()
    return type(self)(arrays.maximum(self.value, other.value))

  def reduce(self) -> Self:
    return type(self)(self.value.max(0))

  def compute(self) -> Any:
    return self.value


def check_names(names: Iterable[str]) -> None:
  """Raises if a name is repeated, or is that of one of the trainer's own metrics."""
  taken = set(_RESERVED_NAMES)
  for name in names:
    if name in taken:
      raise UserError(
        f'A summary or an auxiliary loss is called {name!r}, and would replace the metric of that '
        'name. Rename it.'
      )
    taken.add(name)


def is_statistic(node: object) -> bool:
  return isinstance(node, Statistic)


def reduce_tree(stacked: Any) -> Any:
  return jax.tree.map(lambda statistic: statistic.reduce(), stacked, is_leaf=is_statistic)
