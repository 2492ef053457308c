"""The two layouts of a buffer of rows: flat, [R, D], and 3D, [R, D / 128, 128].

A TPU can copy a single row only in the 3D layout. XLA keeps that layout through collectives only
if D is a multiple of 1024, so rows are padded with zeros to one.
"""

import math

import jax.numpy as jnp
from jax import Array

LANES = 128
WIDTH_UNIT = 8 * LANES

RowShape = tuple[int, ...]


def round_up(size: int, unit: int) -> int:
  return -(-size // unit) * unit


def flatten(rows: Array, width: int) -> Array:
  """[R, ...] in either layout to [R, width]."""
  return rows.reshape(len(rows), -1)[:, :width]


def unflatten(rows: Array, shape: RowShape) -> Array:
  """[R, width] to [R, *shape]."""
  if missing := math.prod(shape) - rows.shape[1]:
    rows = jnp.concatenate([rows, jnp.zeros((len(rows), missing), rows.dtype)], axis=1)
  return rows.reshape(len(rows), *shape)


def convert(rows: Array, width: int, three_d: bool) -> Array:
  """Puts rows of `width` numbers into the given layout. On a TPU, a change is a full copy."""
  shape = (round_up(width, WIDTH_UNIT) // LANES, LANES) if three_d else (width,)
  return rows if rows.shape[1:] == shape else unflatten(flatten(rows, width), shape)


def per_row(values: Array, rows: Array) -> Array:
  """Shapes `values` [R] to broadcast against `rows` [R, ...]."""
  return jnp.expand_dims(values, range(1, rows.ndim))
