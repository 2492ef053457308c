"""Runs a compiled function over any number of sequences, in padded batches of one shape."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from paxml_moe.kernels.expert_mlp.layout import round_up
from paxml_moe.program import Program
from paxml_moe.sharding import axes


def map_rows(program: Program, fn: Callable[[Any], Any], arrays: Any, rows: int) -> Any:
  """Applies `fn` to a tree of NumPy arrays [B, ...], and concatenates its results.

  Every host must pass the same arrays. Each call gets `rows` sequences, rounded up to a multiple of
  the batch shards and padded with zeros.
  """
  total = len(jax.tree.leaves(arrays)[0])
  with program.tracing():
    size = round_up(max(rows, 1), axes.num_shards('batch'))
    by_row = NamedSharding(program.mesh, axes.spec(('batch',)))

  def put(part: np.ndarray) -> jax.Array:
    padded = np.pad(part, [(0, size - len(part))] + [(0, 0)] * (part.ndim - 1))
    return jax.make_array_from_callback(padded.shape, by_row, padded.__getitem__)

  results = []
  for start in range(0, max(total, 1), size):
    part = jax.tree.map(lambda array, at=start: put(array[at : at + size]), arrays)
    results.append(jax.device_get(fn(part)))
  return jax.tree.map(lambda *parts: np.concatenate(parts)[:total], *results)


def rows_that_fit(program: Program, length: int) -> int:
  """How many sequences of this length have the tokens of a training microbatch, and so fit."""
  return program.batch_size * program.seq_len // (program.task.train.accumulation_steps * length)
