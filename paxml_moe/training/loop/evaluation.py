"""The loss on held-out data."""

import contextlib
import functools
import logging
from collections.abc import Callable, Mapping
from typing import Any, cast

import jax
import numpy as np

from paxml_moe.data.inputs import PackedInput, Reader
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.metrics import Mean, Statistic
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.sharding import axes
from paxml_moe.training.loop import feed

_log = logging.getLogger(__name__)
_Stats = dict[str, Statistic]
_FOR_EACH_PART = ('loss', 'perplexity', 'token_accuracy')


class Evaluator:
  """Evaluates each example once. The constructor opens the data, so that errors show early."""

  def __init__(self, program: Program, data: PackedInput) -> None:
    self._program, self._data = program, data
    with program.tracing():
      rows, length = axes.num_shards('batch'), axes.num_shards('length')
    if data.batch_size % rows or data.seq_len % length:
      raise UserError(
        f'The mesh needs evaluation batches with a multiple of {rows} sequences and of {length} '
        f'tokens, not {data.batch_size} and {data.seq_len}.'
      )
    data.open_each_part(program.limits, [])

  def __call__(
    self, weights: Weights, watching: Callable[[], Any] = contextlib.nullcontext
  ) -> dict[str, float]:
    """`eval_loss`, `eval_<name>` for the other statistics, and `eval_loss/<part>` and the like.

    A part is one dataset of a mixture. `watching()` gives the watchdog's context for each batch.
    A data error on one host is raised on all.
    """
    program, data = self._program, self._data
    rows = program.local_rows(data.batch_size)
    readers = processes.together(lambda: data.open_each_part(program.limits, rows))
    parts = {
      name: self._evaluate_part(weights, name, reader, watching) for name, reader in readers.items()
    }
    has_parts = len(parts) > 1 or isinstance(data.data, Mapping)
    total = functools.reduce(_merged, parts.values())
    named = {f'eval_{name}': statistic for name, statistic in total.items()}
    for name in _FOR_EACH_PART if has_parts else ():
      named |= {f'eval_{name}/{part}': own[name] for part, own in parts.items() if name in own}
    return {name: np.asarray(statistic.compute()).tolist() for name, statistic in named.items()}

  def _evaluate_part(
    self, weights: Weights, name: str, reader: Reader, watching: Callable[[], Any]
  ) -> _Stats:
    stats: _Stats = {'loss': Mean(0.0, 0.0)}
    batches = feed.prefetch(self._program, reader, self._data.batch_size)
    while True:
      with watching():
        if (inputs := processes.together(lambda: next(batches, None))) is None:
          break
        part = jax.device_get(self._program.eval_step(weights, inputs.batch))
      stats = _merged(stats, jax.tree.map(lambda value: np.asarray(value, np.float64)[()], part))
    if not cast(Mean, stats['loss']).weight:
      _log.warning('Every target of the evaluation data %s is masked, so its loss is 0.', name)
    return stats


def _merged(first: _Stats, second: _Stats) -> _Stats:
  both = {name: first[name].merge(second[name]) for name in first if name in second}
  return first | second | both
