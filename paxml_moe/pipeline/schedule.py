"""The circular GPipe schedule, written for one stage inside a `shard_map` over the stages.

There are M microbatches and R repeats. At tick t, stage s does work item n = t - s, which is
microbatch n % M in repeat n // M. A tick where n is outside 0 <= n < M * R is a bubble.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from paxml_moe.context import TOKEN_AXES
from paxml_moe.sharding.axes import PIPELINE
from paxml_moe.sharding.mesh import Pipeline
from paxml_moe.sharding.ops import per_shard

_BY_MICROBATCH = (None, *TOKEN_AXES)


class Tick(NamedTuple):
  microbatch: jax.Array
  repeat: jax.Array
  is_live: jax.Array  # False in a pipeline bubble, where the indices are valid but arbitrary.


Chunk = Callable[[Any, Any, Tick], tuple[Any, Any, Any]]
"""A stage's layers: (x, state, tick) to (x, state, outputs). A bubble must keep x and state."""


def run(pipeline: Pipeline, stage: jax.Array, chunk: Chunk, x: Any, state: Any) -> tuple[Any, Any]:
  """Runs all microbatches through the pipeline. x [sequences, T, ...] is this stage's batch shard.

  Returns:
    The last layer's result for that shard, and `chunk`'s outputs [M, R, ...] without the bubbles.
  """
  stages, count = pipeline.stages, pipeline.microbatches
  live_ticks = count * pipeline.repeats
  ring = [(source, (source + 1) % stages) for source in range(stages)]
  send = per_shard(lambda x: jax.lax.ppermute(x, PIPELINE, ring), (TOKEN_AXES,), TOKEN_AXES)

  def tick_at(n: jax.Array) -> Tick:
    repeat, microbatch = jnp.divmod(jnp.clip(n, 0, live_ticks - 1), count)
    return Tick(microbatch, repeat, (n >= 0) & (n < live_ticks))

  # The carry `waiting` holds each microbatch's activations until it enters the first stage, at the
  # start or for another circular repeat. Only the first stage's copy is used.
  def step(carry: Any, time: jax.Array) -> tuple[Any, Any]:
    (arrived, waiting, state), own = carry, tick_at(time - stage)
    x = select(stage == 0, at(waiting, own.microbatch), arrived)
    x, state, outputs = chunk(x, state, own)
    arrived, last = send(x), tick_at(time - stages + 1)
    kept = select(last.is_live, arrived, at(waiting, last.microbatch))
    waiting = jax.tree.map(
      lambda old, new: jax.lax.dynamic_update_index_in_dim(old, new, last.microbatch, 0),
      waiting,
      kept,
    )
    return (arrived, waiting, state), outputs

  def without_bubbles(by_tick: jax.Array) -> jax.Array:
    live = jax.lax.dynamic_slice_in_dim(by_tick, stage, live_ticks)
    return live.reshape(pipeline.repeats, count, *live.shape[1:]).swapaxes(0, 1)

  waiting = gather_rows(x, count)
  start = jax.tree.map(jnp.zeros_like, at(waiting, 0)), waiting, state
  (_, waiting, _), outputs = jax.lax.scan(step, start, jnp.arange(pipeline.ticks))
  return at(return_rows(waiting), 0), jax.tree.map(without_bubbles, outputs)


def gather_rows(x: Any, count: int) -> Any:
  """All-gathers the batch over the stages, as `count` microbatches: [count, sequences, T, ...]."""

  def gather(x: jax.Array) -> jax.Array:
    return jax.lax.all_gather(x, PIPELINE, tiled=True).reshape(count, -1, *x.shape[1:])

  return per_shard(lambda x: jax.tree.map(gather, x), (TOKEN_AXES,), _BY_MICROBATCH)(x)


def return_rows(x: Any) -> Any:
  """Sends each sequence back to the stage that owns it. Returns [sending stage, sequences, ...]."""

  def exchange(x: jax.Array) -> jax.Array:
    by_owner = x.reshape(jax.lax.axis_size(PIPELINE), -1, *x.shape[2:])
    return jax.lax.all_to_all(by_owner, PIPELINE, 0, 0, tiled=True)

  return per_shard(lambda x: jax.tree.map(exchange, x), (_BY_MICROBATCH,), _BY_MICROBATCH)(x)


def at(tree: Any, index: jax.Array | int, axis: int = 0) -> Any:
  return jax.tree.map(lambda x: jax.lax.dynamic_index_in_dim(x, index, axis, False), tree)


def select(condition: jax.Array, chosen: Any, otherwise: Any) -> Any:
  return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)
