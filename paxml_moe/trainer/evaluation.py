"""The loss on held-out data."""

import logging

import jax

from paxml_moe.data.inputs import PackedInput
from paxml_moe.errors import UserError
from paxml_moe.execution.program import Program
from paxml_moe.metrics import Mean
from paxml_moe.model.forward import Weights
from paxml_moe.sharding import axes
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
    data.batch_fields(program.limits)

  def __call__(self, weights: Weights) -> float:
    program, size = self._program, self._data.batch_size
    reader = self._data.open(program.limits, program.local_rows(size))
    loss = Mean(0.0, 0.0)
    for fed in feed.prefetch(program, reader, size):
      part = jax.device_get(program.eval_step(weights, fed.batch))
      loss = loss.merge(jax.tree.map(float, part))
    if not loss.weight:
      _log.warning('Every target of the evaluation data is masked, so its loss is 0.')
    return loss.compute()
