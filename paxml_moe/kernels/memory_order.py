"""The order of an array's numbers in a GPU's memory."""

from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint


def by_rows(x: Array) -> Array:
  """Where a kernel or a gather wants x turned, XLA would otherwise turn all that x is made from."""
  return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))
