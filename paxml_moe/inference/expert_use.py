"""Measures which experts serve some data: each one's load, and its mean routing weight."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from paxml_moe.base_layer.variables import ROUTING_WEIGHT
from paxml_moe.data.batch import Batch
from paxml_moe.data.inputs import PackedInput, Reader
from paxml_moe.data.sources import naming
from paxml_moe.distributed import processes
from paxml_moe.errors import UserError
from paxml_moe.inference.batching import rows_that_fit
from paxml_moe.kernels.expert_mlp.layout import round_up
from paxml_moe.metrics import Mean
from paxml_moe.model import routers
from paxml_moe.model.model import Weights
from paxml_moe.program import Program
from paxml_moe.sharding import axes
from paxml_moe.training.step.objective import context_of

_log = logging.getLogger(__name__)
_TOKENS_OF_ENDLESS_DATA = 2**20


@dataclasses.dataclass(frozen=True)
class _Tally:
  """What the routers did with one dataset.

  Attributes:
    routed: For each router, the sum [E] of each expert's routing weights, over its visits [E].
  """

  name: str
  tokens: int
  routed: list[Mean]


def measure(
  program: Program,
  weights: Weights,
  data: PackedInput,
  max_tokens: float | None = None,
  step: int | None = None,
) -> dict[str, Any]:
  """How the routers treat the data, as JSON that KEEP_EXPERTS takes. Every host must call this.

  Args:
    program: The model on its devices.
    weights: Its weights.
    data: Each entry of a list or a mixture is read once, in order, as a dataset of its own.
    max_tokens: Ends each dataset after the batch that reaches this many tokens. None reads all of
      it, or about a million tokens if it may be endless.
    step: The training step of the weights, for the result to state.

  Returns:
    `load[layer][expert]`, the expert's share of its layer's routed choices, and
    `weight[layer][expert]`, its mean routing weight when chosen, over all the data. The parts of a
    mixture count by their weights. `inputs` has the same result for each dataset.
  """
  return Survey(program, data, max_tokens)(weights, step)


class Survey:
  """`measure` in two steps. The constructor opens the data, so that errors show early."""

  def __init__(self, program: Program, data: PackedInput, max_tokens: float | None = None) -> None:
    self._program, self._routers = program, routers.routers_of(program.blueprint)
    if not self._routers:
      raise UserError('This model has no experts.')
    with program.tracing():
      self._rows = round_up(rows_that_fit(program, program.seq_len), axes.num_shards('batch'))
    # An RL job's input is a subclass that yields prompts, so only the common fields are taken.
    fields = {field.name: getattr(data, field.name) for field in dataclasses.fields(PackedInput)}
    fields |= {'batch_size': self._rows, 'seq_len': program.seq_len, 'num_epochs': None}
    parts = list(_datasets(data.data))
    self._inputs = [PackedInput(**fields | {'data': part}) for part in parts]
    self._shares = [data.data[part] for part in parts] if isinstance(data.data, Mapping) else None
    self._max_tokens, self._route = max_tokens, program.jit(self._routed)
    names = [processes.together(functools.partial(self._open, one))[0] for one in self._inputs]
    if twice := [name for name in names if names.count(name) > 1]:
      raise UserError(f'{twice[0]} is named twice, and would count double.')

  def __call__(self, weights: Weights, step: int | None = None) -> dict[str, Any]:
    tallies = [self._tally(weights, data) for data in self._inputs]
    fingerprint = routers.fingerprint(self._program.blueprint, weights)

    def described(tally: _Tally) -> dict[str, Any]:
      return {
        'data': tally.name,
        'step': step,
        'tokens': tally.tokens,
        'layers': [router.layer for router in self._routers],
        'load': [(one.weight / (one.weight.sum() or 1)).tolist() for one in tally.routed],
        'weight': [one.compute().tolist() for one in tally.routed],
        'top_k': [router.top_k for router in self._routers],
        'routers': [router.name for router in self._routers],
        'fingerprint': fingerprint,
      }

    return described(_total(tallies, self._shares)) | {'inputs': list(map(described, tallies))}

  def _open(self, data: PackedInput) -> tuple[str, Reader]:
    # The model's limits and not the task's, which may want pairs or further fields in each record.
    limits, rows = self._program.blueprint.limits, self._program.local_rows(self._rows)
    ((name, reader),) = data.open_each_part(limits, rows).items()
    return name, reader

  def _routed(self, weights: Weights, batch: Batch) -> tuple[jax.Array, dict[str, Any]]:
    """A batch's number of tokens, and each router's statistic by the prefix of its path."""
    ctx = dataclasses.replace(context_of(batch), runs_mtp=True)
    routes = batch.forced_routed_experts
    found = self._program.model(weights, ctx, forced_routes=routes, record_routes=True).summaries
    prefixes = {router.prefix for router in self._routers}
    if silent := sorted(prefix for prefix in prefixes if prefix + ROUTING_WEIGHT not in found):
      raise UserError(f'{silent[0][:-1]} reports no weights, as it is not in a MixtureOfExperts.')
    return ctx.token_mask.sum(), {prefix: found[prefix + ROUTING_WEIGHT] for prefix in prefixes}

  def _tally(self, weights: Weights, data: PackedInput) -> _Tally:
    name, reader = processes.together(lambda: self._open(data))
    most = self._max_tokens or (math.inf if data.has_epochs else _TOKENS_OF_ENDLESS_DATA)
    tokens, sums = 0, None
    while (batch := processes.together(lambda: next(reader, None))) is not None:
      if tokens >= most:
        _log.info('Read only the first %s tokens of %s.', f'{tokens:,}', name)
        break
      count, part = jax.device_get(self._route(weights, self._program.put_batch(batch, self._rows)))
      part = jax.tree.map(lambda field: np.atleast_2d(field).astype(np.float64), part)
      tokens, sums = tokens + int(count), part if sums is None else jax.tree.map(np.add, sums, part)
    if sums is None or not tokens:
      raise UserError(f'{name} has no tokens to route.')
    each = ((sums[router.prefix], router.place) for router in self._routers)
    return _Tally(name, tokens, [Mean(one.total[at], one.weight[at]) for one, at in each])


def _datasets(data: Any) -> Iterator[Any]:
  if not (isinstance(data, list | tuple) and data):
    yield from naming.parts_of(data)
    return
  for entry in data:
    if isinstance(entry, Mapping):
      raise UserError('A mixture must be the only input, since its weights decide the total.')
    yield from _datasets(entry)


def _total(tallies: Sequence[_Tally], shares: Sequence[float] | None) -> _Tally:
  """Each dataset counts by its tokens, or else by its share of a mixture."""
  scales = np.divide(shares, [tally.tokens for tally in tallies]) if shares else [1] * len(tallies)

  def summed(*fields: np.ndarray) -> np.ndarray:
    return np.dot(scales, fields)

  name, tokens = ', '.join(one.name for one in tallies), sum(one.tokens for one in tallies)
  return _Tally(name, tokens, jax.tree.map(summed, *(tally.routed for tally in tallies)))
