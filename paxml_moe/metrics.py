"""Statistics that merge exactly over microbatches, replicas and layers, as CLU metrics."""

from typing import Any, Self

import jax
import numpy as np
from clu import metrics
from flax import struct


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
class Max(Statistic):
  value: Any

  def merge(self, other: Self) -> Self:
    arrays = self.value.__array_namespace__()
    return type(self)(arrays.maximum(self.value, other.value))

  def reduce(self) -> Self:
    return type(self)(self.value.max(0))

  def compute(self) -> Any:
    return self.value


def is_statistic(node: object) -> bool:
  return isinstance(node, Statistic)


def reduce_tree(stacked: Any) -> Any:
  return jax.tree.map(lambda statistic: statistic.reduce(), stacked, is_leaf=is_statistic)
