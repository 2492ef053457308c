"""The loss on held-out data."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any

import jax

from paxml_moe.data.inputs import PackedInput, Reader
from paxml_moe.errors import UserError
from paxml_moe.execution.program import Program
from paxml_moe.metrics import Mean
from paxml_moe.model.forward import Weights
from paxml_moe.sharding import axes
from paxml_moe.system import processes
from paxml_moe.trainer import feed

_log = logging.getLogger(__name__)


class Evaluator:
  """Sees each example once. Making one checks the data, so a mistake shows before training."""

  def __init__(self, program: Program, data: PackedInput) -> None:
    self._program, self._data = program, data
    with program.tracing():
      rows, length = axes.num_shards('batch'), axes.num_shards('length')
    if data.batch_size % rows or data.seq_len % length:
      raise UserError(
        f'The mesh needs evaluation batches with a multiple of {rows} rows and of {length} tokens, '
        f'not {data.batch_size} and {data.seq_len}.'
      )
    data.open_each_part(program.limits, [])

  def __call__(
    self, weights: Weights, watching: Callable[[], Any] = contextlib.nullcontext
  ) -> dict[str, float]:
    """`eval_loss`, over all targets, and `eval_loss/<name>` if the data has parts.

    Each batch is evaluated inside `watching()`. A fault in one host's data is raised in all.
    """
    program, data = self._program, self._data
    rows = program.local_rows(data.batch_size)
    readers = processes.together(lambda: data.open_each_part(program.limits, rows))
    parts = {name: self._loss(weights, name, reader, watching) for name, reader in readers.items()}
    has_parts = len(parts) > 1 or isinstance(data.data, Mapping)
    each = {f'eval_loss/{name}': loss.compute() for name, loss in parts.items() if has_parts}
    return {'eval_loss': functools.reduce(Mean.merge, parts.values()).compute(), **each}

  def _loss(self, weights: Weights, name: str, reader: Reader, watching: Callable[[], Any]) -> Mean:
    loss, batches = Mean(0.0, 0.0), feed.prefetch(self._program, reader, self._data.batch_size)
    while True:
      with watching():
        if (fed := processes.together(lambda: next(batches, None))) is None:
          break
        part = jax.device_get(self._program.eval_step(weights, fed.batch))
      loss = loss.merge(jax.tree.map(float, part))
    if not loss.weight:
      _log.warning('Every target of the evaluation data %s is masked, so its loss is 0.', name)
    return loss
