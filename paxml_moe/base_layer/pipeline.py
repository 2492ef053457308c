"""Runs the layers that a placement gives to a pipeline, each on its own stage."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from paxml_moe import metrics, sharding
from paxml_moe.base_layer.slot import Keys, Slot, Variables
from paxml_moe.base_layer.variables import FORCED_ROUTES, LAYER_OUTPUTS, ROUTES
from paxml_moe.context import TOKEN_AXES, Context
from paxml_moe.errors import UserError
from paxml_moe.sharding import axes, manual, ops, ticks
from paxml_moe.sharding.axes import PIPELINE
from paxml_moe.sharding.placement import Placement

Layers = tuple[int | None, ...]
ByLayers = Mapping[Layers, Variables]
"""Variables whose leading axis is over these layers."""

_WITH_ROWS = (FORCED_ROUTES, ROUTES, LAYER_OUTPUTS)  # Their arrays are [B, T, ...] in one layer.
_IDLE_INPUT = 0.0  # What a block gets in a bubble. Nothing that it makes of this is kept.


def run(
  placement: Placement,
  slots: Sequence[Slot],
  loop: Callable[..., Any],
  x: Any,
  variables: ByLayers,
  ctx: Context,
  keys: Keys,
) -> tuple[Any, ByLayers]:
  """Returns the last layer's result, and what the layers wrote, stacked as `variables` are.

  There is a slot for each block of the frame. `loop` is as `jax.lax.scan`, for a chunk's turns.
  """
  replicas = axes.mesh_axes('replicas')
  by_hand = (*replicas, PIPELINE)  # With the replicas, so that gradients cross them once a step.
  lines = sharding.num_shards('batch') // placement.pipeline.stages
  pipeline = placement.pipeline.for_rows(len(ctx.token_ids) // lines)
  to_rows, from_rows = _row_movers(x, ctx)
  blocks = [slot.rematted(functools.partial(_run_block, slot), False) for slot in slots]
  turns = np.arange(placement.turns, dtype=np.int32)

  def on_stage(rows: Any, own: Any, keys: Keys) -> Any:
    (x, ctx, routes), (stage, numbers, weights) = rows, own
    stage = stage[0]
    ctx, routes = ticks.gather_rows((ctx, routes), pipeline.microbatches)

    def chunk(x: Any, sinks: Any, tick: ticks.Tick) -> tuple[Any, Any, Any]:
      part, forced = ticks.at((ctx, routes), tick.microbatch)

      def turn(carry: Any, turn: jax.Array) -> tuple[Any, Any]:
        (x, sinks), written = carry, []
        sinks = list(sinks)
        for index, block in enumerate(blocks):
          layer = numbers[index][tick.lap, turn]
          place = tick.lap, turn, tick.is_live & (layer >= 0)
          given = ticks.at(ticks.at(forced[index], tick.lap, 2), stage * len(turns) + turn, 2)
          inputs = weights[index], given, place, layer, part, keys
          x, sinks[index], outputs = block(x, sinks[index], *inputs)
          written.append(outputs)
        return (x, sinks), written

      (x, sinks), written = loop(turn, (from_rows(x), sinks), turns, len(turns))
      return to_rows(x), sinks, written

    sinks = [jax.tree.map(lambda *laps: jnp.stack(laps), *laps) for laps in weights]
    weights = jax.lax.stop_gradient(weights)
    x, written = ticks.run(pipeline, stage, chunk, x, sinks)
    of_rows, others = zip(*map(_parted, written), strict=True)
    others = jax.tree.map(lambda leaf: leaf[None], _reduced(others))
    # [M, R, turns, rows, T, ...] to [rows, T, S, R, turns, ...]
    of_rows = ticks.return_rows(
      jax.tree.map(lambda leaf: jnp.moveaxis(leaf, (3, 4), (1, 2)), of_rows)
    )
    return x, jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, 2), of_rows), others

  def variables_of(layers: Layers, kind: int) -> tuple[Variables, Variables]:
    spare = placement.kinds.index(kind, placement.piped.start)  # For a block with no layer.
    return _parted(_pick(variables, tuple(spare if one is None else one for one in layers)))

  frame = zip(placement.slots, placement.frame, strict=True)
  given = [[variables_of(lap, kind) for lap in slot] for slot, kind in frame]
  weights = [[others for _, others in slot] for slot in given]
  # [S * turns, B, T, K] for each lap to [B, T, R, S * turns, K]
  routes = [
    jax.tree.map(
      lambda *laps: jnp.moveaxis(jnp.stack(laps), (2, 3), (0, 1)), *(one for one, _ in slot)
    )
    for slot in given
  ]
  numbers = [
    np.array([[-1 if layer is None else layer for layer in lap] for lap in slot], np.int32)
    for slot in placement.slots
  ]
  by_stage, by_row = PartitionSpec(PIPELINE), axes.spec(TOKEN_AXES)
  x, of_rows, others = manual.along(
    by_hand,
    on_stage,
    in_specs=(
      PartitionSpec(by_hand),
      (by_stage, PartitionSpec(None, PIPELINE), by_stage),
      PartitionSpec(),
    ),
    out_specs=(by_row, by_row, PartitionSpec(replicas or None, None, PIPELINE)),
  )((to_rows(x), ctx, routes), (np.arange(pipeline.stages, dtype=np.int32), numbers, weights), keys)

  others = _reduced(jax.tree.map(lambda leaf: ops.lay_out(leaf, PartitionSpec()), others))
  written = {
    layers: jax.tree.map(functools.partial(_of_lap, lap), of_rows[index])
    | ticks.at(others[index], lap)
    for index, slot in enumerate(placement.slots)
    for lap, layers in enumerate(slot)
  }
  return from_rows(x), {layers: _pick(written, layers) for layers in variables}


def _run_block(
  slot: Slot,
  x: Any,
  sinks: Variables,
  laps: list[Variables],
  forced: Variables,
  place: tuple[jax.Array, jax.Array, jax.Array],
  layer: jax.Array,
  ctx: Context,
  keys: Keys,
) -> tuple[Any, Variables, Variables]:
  """Takes its weights itself, under remat, so that no tick keeps a copy of them."""
  lap, turn, is_live = place
  # A switch would make a GPU wait for the host, and stacking the laps would copy them.
  weights = jax.tree.map(functools.partial(jax.lax.select_n, lap), *ticks.at(laps, turn))
  leaves, structure = jax.tree.flatten(weights)
  pairs = [_collect(*pair, *place) for pair in zip(jax.tree.leaves(sinks), leaves, strict=True)]
  sinks, weights = (jax.tree.unflatten(structure, [pair[at] for pair in pairs]) for at in (0, 1))

  # As padding, a bubble's tokens give the experts no work.
  ctx = dataclasses.replace(ctx, segment_ids=jnp.where(is_live, ctx.segment_ids, 0))
  idle = jax.tree.map(lambda leaf: jnp.asarray(_IDLE_INPUT).astype(leaf.dtype), x)
  y, written = slot(ticks.select(is_live, x, idle), weights | forced, layer, ctx, keys)
  return ticks.select(is_live, y, x), sinks, written


@jax.custom_vjp
def _collect(
  sink: jax.Array, weight: jax.Array, lap: jax.Array, turn: jax.Array, is_live: jax.Array
) -> tuple[jax.Array, jax.Array]:
  """Both as they are. The weight's gradient is added in place to that of `sink` [R, turns, ...].

  The loops carry the sink. Nothing reads its value, so only its gradient takes memory.
  """
  return sink, weight


def _add_gradient(place: Any, grads: tuple[jax.Array, jax.Array]) -> tuple[Any, ...]:
  (lap, turn, is_live), (sums, grad) = place, grads
  start = (lap, turn, *[0] * grad.ndim)
  total = jax.lax.dynamic_slice(sums, start, (1, 1, *grad.shape)) + jnp.where(is_live, grad, 0)
  return jax.lax.dynamic_update_slice(sums, total, start), None, None, None, None


_collect.defvjp(lambda sink, weight, *place: ((sink, weight), place), _add_gradient)


def _pick(stacks: ByLayers, layers: Layers) -> Variables:
  """The variables of these layers, which are alike, stacked."""
  if layers in stacks:
    return stacks[layers]
  homes = {layer: (own, index) for own in stacks for index, layer in enumerate(own)}
  each = (ticks.at(stacks[own], index) for own, index in map(homes.__getitem__, layers))
  return jax.tree.map(lambda *leaves: jnp.stack(leaves), *each)


def _parted(variables: Variables) -> tuple[Variables, Variables]:
  """The collections that have rows, and the others."""
  of_rows = {name: tree for name, tree in variables.items() if name in _WITH_ROWS}
  return of_rows, {name: tree for name, tree in variables.items() if name not in of_rows}


def _reduced(parts: Any) -> Any:
  """Statistics merged, and losses summed, along their leading axis."""

  def reduce(node: Any) -> Any:
    return node.reduce() if metrics.is_statistic(node) else node.sum(0)

  return jax.tree.map(reduce, parts, is_leaf=metrics.is_statistic)


def _of_lap(lap: int, x: jax.Array) -> jax.Array:
  """[B, T, S, R, turns, ...] to [S * turns, B, T, ...]."""
  x = jnp.moveaxis(x[:, :, :, lap], (2, 3), (0, 1))
  return sharding.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:]), (None, *TOKEN_AXES))


def _row_movers(x: Any, ctx: Context) -> tuple[Callable[[Any], Any], Callable[[Any], Any]]:
  """Functions that bring [B, T] to the front of each array in x, and put them back."""
  dims = x.row_dims() if hasattr(x, 'row_dims') else jax.tree.map(lambda _: 0, x)
  for dim, leaf in zip(jax.tree.leaves(dims), jax.tree.leaves(x), strict=True):
    if leaf.shape[dim : dim + 2] != ctx.token_ids.shape:
      raise UserError(
        'A pipeline has to find the rows in what passes from block to block, and one array has the '
        f'shape {leaf.shape}. Make each [B, T, ...], or give {type(x).__name__} a method row_dims.'
      )

  def to_front(dim: int, leaf: jax.Array) -> jax.Array:
    return sharding.constrain(jnp.moveaxis(leaf, (dim, dim + 1), (0, 1)), TOKEN_AXES)

  def back(dim: int, leaf: jax.Array) -> jax.Array:
    return jnp.moveaxis(leaf, (0, 1), (dim, dim + 1))

  return (lambda x: jax.tree.map(to_front, dims, x)), (lambda x: jax.tree.map(back, dims, x))
