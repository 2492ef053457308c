"""Dropless routing with a fixed buffer: what overflows the buffer is run in further passes.

A slot is one of a token's K choices of expert.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels.expert_mlp.params import Routing
from paxml_moe.sharding.axes import split_by

# The named scope of the extra passes that run the tokens that overflowed the experts' buffer. HLO
# analysis skips this scope, since most steps have no overflow.
SCOPE = 'moe_overflow'

# Runs the experts once, given expert ids [n, K] and a tuple (tokens, routing weights, experts).
Pass = Callable[[Array, Any], Array]


class Served(NamedTuple):
  """The experts' output, with statistics that cover all devices."""

  y: Array
  dropped: Array | int = 0  # The number of (token, expert) pairs dropped on overflow.
  extra_passes: Array | int = 0


def token_peers() -> tuple[str, ...]:
  """The mesh axes of the devices that must agree on a pass count. Call it outside `per_shard`."""
  return tuple(dict.fromkeys(sum(split_by((*TOKEN_AXES, 'experts')), ())))


def serve(
  run: Callable[..., Array], inputs: Any, capacity: int, drops: bool, peers: tuple[str, ...]
) -> Served:
  """Calls `run(tokens, routing, experts)` in passes that give no device over `capacity` slots.

  `inputs` are those three for all the slots. If `drops` is set, only the first pass is made.
  """
  tokens, (ids, weights), experts = inputs
  inputs = tokens, weights, experts

  def one_pass(ids: Array, inputs: Any) -> Array:
    tokens, weights, experts = inputs
    return run(tokens, Routing(ids, weights), experts)

  none = jnp.zeros((), jnp.int32)
  if capacity >= ids.size * sharding.num_shards('experts'):
    return Served(one_pass(ids, inputs), none, none)
  pass_of = _pass_of_slot(ids // experts.shape[0], capacity)
  if drops:
    dropped = jax.lax.psum(jnp.sum(pass_of > 0), peers)
    return Served(one_pass(jnp.where(pass_of > 0, -1, ids), inputs), dropped, none)
  extra = jax.lax.pmax(pass_of.max(), peers)
  return Served(_sum(jax.jit(one_pass), _Passes(ids, pass_of, 1 + extra), inputs), none, extra)


def _pass_of_slot(receivers: Array, capacity: int) -> Array:
  """The pass that each slot is in, such that no device gets more than `capacity` slots a pass.

  `receivers` [n, K] is the device that each slot is for, or negative for none. A device serves its
  slots by sender, then by choice, then by token.
  """
  axes = sharding.mesh_axes('experts')
  devices = jnp.arange(jax.lax.axis_size(axes))[:, None]
  is_for = receivers.T.reshape(-1) == devices
  counts = jax.lax.all_gather(is_for.sum(axis=1)[None], axes, tiled=True)
  earlier = jnp.sum(counts, axis=0, where=devices < jax.lax.axis_index(axes))
  rank = earlier[:, None] + jnp.cumsum(is_for, axis=1) - 1
  return jnp.sum(rank, axis=0, where=is_for).reshape(receivers.T.shape).T // capacity


class _Passes(NamedTuple):
  """Each slot's expert id and pass, both [n, K], and the number of passes."""

  ids: Array
  passes: Array
  total: Array

  def ids_of(self, index: Array | int) -> Array:
    return jnp.where(self.passes == index, self.ids, -1)

  def add_later_passes(self, first: Any, term: Callable[[Array], Any]) -> Any:
    def add(index: Array, total: Any) -> Any:
      # Without the barrier, XLA accumulates unsharded gradients and reduce-scatters after the loop.
      return jax.tree.map(jnp.add, total, jax.lax.optimization_barrier(term(self.ids_of(index))))

    with jax.named_scope(SCOPE):
      return jax.lax.fori_loop(1, self.total, add, first)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _sum(one_pass: Pass, schedule: _Passes, inputs: Any) -> Array:
  """The sum of `one_pass` over all passes. Devices that communicate must make equally many.

  Only the first pass saves activations. The others are recomputed in the backward pass, so memory
  does not grow with their number.
  """
  first = one_pass(schedule.ids_of(0), inputs)
  return schedule.add_later_passes(first, lambda ids: one_pass(ids, inputs))


def _forward(one_pass: Pass, schedule: _Passes, inputs: Any) -> tuple[Array, Any]:
  first, pullback = jax.vjp(functools.partial(one_pass, schedule.ids_of(0)), inputs)
  total = schedule.add_later_passes(first, lambda ids: one_pass(ids, inputs))
  return total, (pullback, schedule, inputs)


def _backward(one_pass: Pass, saved: Any, grad: Array) -> tuple[None, Any]:
  pullback, schedule, inputs = saved

  def gradient(ids: Array) -> Any:
    return jax.vjp(functools.partial(one_pass, ids), inputs)[1](grad)[0]

  return None, schedule.add_later_passes(pullback(grad)[0], gradient)


_sum.defvjp(_forward, _backward)
