"""Runs a function over any number of rows, in batches of one shape that the mesh divides."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.program import Program
from paxml_moe.sharding import axes


def round_up(number: int, multiple: int) -> int:
  return number + -number % multiple


def map_rows(program: Program, fn: Callable[[Any], Any], arrays: Any, max_rows: int) -> Any:
  """`fn` on NumPy arrays [B, ...], which every host has whole. Added rows are zeros."""
  total = len(jax.tree.leaves(arrays)[0])
  with program.tracing():
    size = round_up(max(min(total, max_rows), 1), axes.num_shards('batch'))
    by_row = NamedSharding(program.mesh, axes.spec(('batch',)))

  def put(rows: np.ndarray) -> jax.Array:
    padded = np.pad(rows, [(0, size - len(rows))] + [(0, 0)] * (rows.ndim - 1))
    return jax.make_array_from_callback(padded.shape, by_row, padded.__getitem__)

  results = [
    jax.device_get(fn(jax.tree.map(lambda array, at=start: put(array[at : at + size]), arrays)))
    for start in range(0, max(total, 1), size)
  ]
  return jax.tree.map(lambda *parts: np.concatenate(parts)[:total], *results)
