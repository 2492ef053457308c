"""Runs a stack's pipelined layers, each on its own stage.

In shapes, S is the number of stages, R of circular repeats, and I of loop iterations in one chunk.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from paxml_moe import metrics, sharding
from paxml_moe.base_layer import handoff
from paxml_moe.base_layer.block_runner import BlockRunner, Keys, Variables, variables_at
from paxml_moe.base_layer.layer import Layer
from paxml_moe.base_layer.variables import FORCED_ROUTES, LAYER_OUTPUTS, ROUTES
from paxml_moe.context import TOKEN_AXES, Context
from paxml_moe.errors import UserError
from paxml_moe.kernels.derivatives import first_order_only
from paxml_moe.pipeline import schedule
from paxml_moe.pipeline.placement import Placement
from paxml_moe.sharding import axes, manual, ops
from paxml_moe.sharding.axes import PIPELINE
from paxml_moe.sharding.mesh import Pipeline
from paxml_moe.templates import Template

Layers = tuple[int, ...]
ByLayers = Mapping[Layers, Variables]
"""Stacked variables, keyed by the indices of the layers along their leading axis."""

_WITH_ROWS = (FORCED_ROUTES, ROUTES, LAYER_OUTPUTS)  # The collections with a value per token.
_IDLE_INPUT = 0.0  # What a block reads in a pipeline bubble, where its output is discarded.


class _Block(NamedTuple):
  """The inputs of one block of the stages' loop body. Inside a stage, the S * I axes are just I."""

  numbers: Any  # [R, S * I]: the layer that runs at each repeat, stage and iteration, or IDLE.
  repeats: Any  # For each circular repeat, the stacked variables [S * I, ...] of its layers.


def run(
  stack: Layer,
  placement: Placement,
  tpls: Sequence[Template],
  loop: Callable[..., Any],
  x: Any,
  ctx: Context,
  keys: Keys,
) -> Any:
  """Passes x through the pipelined layers, and stores their side outputs in `stack`.

  `tpls` has a template for each layer. `loop` is `jax.lax.scan`, or an unrolled equivalent.
  """
  paths: dict[Layers, tuple[str, str]] = {
    fold.layers(block): (f'stage_{index}', f'block_{block}')
    for index, fold in enumerate(placement.folds)
    if fold.first in placement.pipelined
    for block in range(fold.period)
  }
  variables = {layers: variables_at(stack, *path) for layers, path in paths.items()}
  policy = stack._options().remat
  runners = [BlockRunner.under(stack, tpls[kind], policy, ctx) for kind in placement.block_kinds]
  x = first_order_only('a pipeline', x, list(variables.values()))
  num_pipelines = sharding.num_shards('batch') // placement.pipeline.stages
  pipeline = placement.pipeline.for_rows(len(ctx.token_ids) // num_pipelines)
  stage = _Stage(pipeline, runners, loop, *_row_movers(x, ctx))
  blocks, routes = zip(
    *(_inputs(placement, at, variables) for at in range(len(runners))), strict=True
  )

  # The `shard_map` covers the data-parallel axis too, so that gradients are all-reduced once a
  # step, and not at every tick of the pipeline.
  replicas = axes.mesh_axes('replicas')
  manual_axes, by_stage, by_row = (*replicas, PIPELINE), P(PIPELINE), axes.spec(TOKEN_AXES)
  in_specs = P(manual_axes), by_stage, (_Block(P(None, PIPELINE), by_stage),) * len(runners), P()
  out_specs = by_row, by_row, P(replicas or None, None, PIPELINE)
  x, of_rows, others = manual.along(manual_axes, stage.run, in_specs, out_specs)(
    (stage.to_rows(x), ctx, routes), np.arange(pipeline.stages, dtype=np.int32), blocks, keys
  )

  others = _reduced(jax.tree.map(lambda leaf: ops.reshard(leaf, P()), others))
  written = {
    tuple(layers): jax.tree.map(functools.partial(_of_repeat, repeat), with_rows)
    | schedule.at(without, repeat)
    for table, with_rows, without in zip(placement.layer_table, of_rows, others, strict=True)
    for repeat, layers in enumerate(table.tolist())
  }
  for layers, (group, block) in paths.items():
    for collection, tree in _pick(written, layers).items():
      so_far: Variables = stack.get_variable(collection, group, {})
      stack.put_variable(collection, group, {**so_far, block: tree})
  return stage.from_rows(x)


def _inputs(placement: Placement, block: int, variables: ByLayers) -> tuple[_Block, Variables]:
  """The inputs of one block of the loop body, and its forced routes as [B, T, R, S * I, K]."""
  numbers = placement.layer_table[block]
  # An idle block still needs weights of the right shapes, so it borrows those of a similar layer.
  spare = placement.kinds.index(placement.block_kinds[block], placement.pipelined.start)
  repeats = (_pick(variables, tuple(row)) for row in np.where(numbers < 0, spare, numbers).tolist())
  routes, weights = zip(*map(_split_per_token, repeats), strict=True)
  routes = jax.tree.map(lambda *each: jnp.moveaxis(jnp.stack(each), (2, 3), (0, 1)), *routes)
  return _Block(numbers, weights), routes


@dataclasses.dataclass(frozen=True)
class _Stage:
  """The code that every stage runs."""

  pipeline: Pipeline
  runners: Sequence[BlockRunner]
  loop: Callable[..., Any]
  to_rows: Callable[[Any], Any]
  from_rows: Callable[[Any], Any]

  def run(self, rows: Any, number: jax.Array, blocks: Sequence[_Block], keys: Keys) -> Any:
    """Returns this stage's shard of x, and each block's side outputs in two groups.

    Those with a value per token are [sequences, T, S, R, I, ...], and the rest [1, R, I, ...].
    """
    (x, *given), stage = rows, number[0]
    given = schedule.gather_rows(given, self.pipeline.microbatches)
    sinks = [jax.tree.map(lambda *repeats: jnp.stack(repeats), *block.repeats) for block in blocks]
    chunk = functools.partial(self._chunk, stage, jax.lax.stop_gradient(blocks), given, keys)
    x, written = schedule.run(self.pipeline, stage, chunk, x, sinks)

    of_rows, others = zip(*map(_split_per_token, written), strict=True)
    of_rows = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, (3, 4), (1, 2)), of_rows)
    of_rows = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, 2), schedule.return_rows(of_rows))
    return x, of_rows, jax.tree.map(lambda leaf: leaf[None], _reduced(others))

  def _chunk(
    self,
    stage: jax.Array,
    blocks: Sequence[_Block],
    given: Any,
    keys: Keys,
    x: Any,
    sinks: list[Variables],
    tick: schedule.Tick,
  ) -> tuple[Any, list[Variables], list[Variables]]:
    ctx, routes = schedule.at(given, tick.microbatch)
    routes, count = schedule.at(routes, tick.repeat, axis=2), blocks[0].numbers.shape[1]

    def run_iteration(carry: Any, iteration: jax.Array) -> tuple[Any, list[Variables]]:
      x, sinks, written = carry[0], list(carry[1]), []
      for index, (runner, block) in enumerate(zip(self.runners, blocks, strict=True)):
        layer = block.numbers[tick.repeat, iteration]
        place = tick.repeat, iteration, tick.is_live & (layer >= 0)
        forced = schedule.at(routes[index], stage * count + iteration, axis=2)
        run_block = runner.rematted(functools.partial(_run_block, runner), prevent_cse=False)
        x, sinks[index], wrote = run_block(
          x, sinks[index], block.repeats, forced, place, layer, ctx, keys
        )
        written.append(wrote)
      return (x, sinks), written

    iterations = np.arange(count, dtype=np.int32)
    (x, sinks), written = self.loop(run_iteration, (self.from_rows(x), sinks), iterations, count)
    return self.to_rows(x), sinks, written


def _run_block(
  runner: BlockRunner,
  x: Any,
  sinks: Variables,
  repeats: Sequence[Variables],
  forced: Variables,
  place: tuple[jax.Array, jax.Array, jax.Array],
  layer: jax.Array,
  ctx: Context,
  keys: Keys,
) -> tuple[Any, Variables, Variables]:
  """Runs one block. Its weights are selected inside remat, so that no tick saves a copy of them."""
  repeat, iteration, is_live = place
  # `select_n` picks this repeat's weights. `lax.switch` would make a GPU wait for the host, and
  # stacking all repeats' weights to index them would copy them.
  weights = jax.tree.map(
    functools.partial(jax.lax.select_n, repeat), *schedule.at(repeats, iteration)
  )
  leaves, structure = jax.tree.flatten(weights)
  pairs = [_with_sink(*pair, *place) for pair in zip(jax.tree.leaves(sinks), leaves, strict=True)]
  sinks, weights = (jax.tree.unflatten(structure, [pair[at] for pair in pairs]) for at in (0, 1))

  # During a bubble all tokens are marked as padding, so that the experts have no work to do.
  ctx = dataclasses.replace(ctx, segment_ids=jnp.where(is_live, ctx.segment_ids, 0))
  idle = jax.tree.map(lambda leaf: jnp.asarray(_IDLE_INPUT).astype(leaf.dtype), x)
  y, written = runner(schedule.select(is_live, x, idle), weights | forced, layer, ctx, keys)
  return schedule.select(is_live, y, x), sinks, written


@jax.custom_vjp
def _with_sink(
  sink: jax.Array, weight: jax.Array, repeat: jax.Array, iteration: jax.Array, is_live: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """Returns `sink` and `weight` unchanged. Backward, adds the weight's gradient into the sink's.

  The sink [R, I, ...] is a loop carry that accumulates gradients over ticks. Its value is never
  read, so only its gradient takes memory.
  """
  return sink, weight


def _add_gradient(place: Any, grads: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
  (repeat, iteration, is_live), (sums, grad) = place, grads
  start = (repeat, iteration, *[0] * grad.ndim)
  total = jax.lax.dynamic_slice(sums, start, (1, 1, *grad.shape)) + jnp.where(is_live, grad, 0)
  return jax.lax.dynamic_update_slice(sums, total, start), None, None, None, None


_with_sink.defvjp(lambda sink, weight, *place: ((sink, weight), place), _add_gradient)


def _pick(stacks: ByLayers, layers: Layers) -> Variables:
  """Stacks the variables of these layers, which must all have the same template."""
  if layers in stacks:
    return stacks[layers]
  homes = {layer: (own, index) for own in stacks for index, layer in enumerate(own)}
  each = (schedule.at(stacks[own], index) for own, index in map(homes.__getitem__, layers))
  return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)


def _split_per_token(variables: Variables) -> tuple[Variables, Variables]:
  """Splits the collections into those with a value per token, and the others."""
  of_rows = {name: tree for name, tree in variables.items() if name in _WITH_ROWS}
  return of_rows, {name: tree for name, tree in variables.items() if name not in of_rows}


def _reduced(parts: Any) -> Any:
  """Merges statistics, and sums losses, along their leading axis."""

  def reduce(node: Any) -> Any:
    return node.reduce() if metrics.is_statistic(node) else node.sum(0)

  return jax.tree.map(reduce, parts, is_leaf=metrics.is_statistic)


def _of_repeat(repeat: int, x: jax.Array) -> jax.Array:
  """Selects one repeat: [B, T, S, R, I, ...] to [S * I, B, T, ...]."""
  x = jnp.moveaxis(x[:, :, :, repeat], (2, 3), (0, 1))
  return sharding.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]), (None, *TOKEN_AXES))


def _row_movers(x: Any, ctx: Context) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
  """Returns functions that move the [B, T] axes of each array in x to the front, and back again."""
  dims = handoff.row_dims(x)
  for dim, leaf in zip(jax.tree.leaves(dims), jax.tree.leaves(x), strict=True):
    if leaf.shape[dim : dim + 2] != ctx.token_ids.shape:
      container = type(x.hidden if isinstance(x, handoff.Carry) else x).__name__
      raise UserError(
        'A pipeline must find the batch axis of every array passed between blocks, and one has the '
        f'shape {leaf.shape}. Make each [B, T, ...], or give {container} a method row_dims.'
      )

  def to_front(dim: int, leaf: jax.Array) -> jax.Array:
    return sharding.constrain(jnp.moveaxis(leaf, (dim, dim + 1), (0, 1)), TOKEN_AXES)

  def back(dim: int, leaf: jax.Array) -> jax.Array:
    return jnp.moveaxis(leaf, (0, 1), (dim, dim + 1))

  return (lambda x: jax.tree.map(to_front, dims, x)), (lambda x: jax.tree.map(back, dims, x))
