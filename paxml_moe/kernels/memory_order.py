"""The order of an array's numbers in a GPU's memory."""

from jax import Array
from jax.experimental.layout import Layout, with_layout_constraint


def by_rows(x: Array) -> Array:
  """Pins x to row-major order. Else XLA may transpose all that x is made from, for one kernel."""
  return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))
