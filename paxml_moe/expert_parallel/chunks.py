"""Takes a device's tokens, or its experts, a few at a time, so that its buffers stay small."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from paxml_moe.base_layer.remat import Remat
from paxml_moe.errors import UserError
from paxml_moe.expert_parallel.overflow import Served
from paxml_moe.expert_parallel.weights import gathered
from paxml_moe.kernels.expert_mlp.params import Bank, Routing
from paxml_moe.sharding.storage import map_weights

Serve = Callable[[jax.Array, Routing, Bank], Served]
"""On one device: from tokens [n, D], their routing [n, K] and its piece of the experts."""


def by_tokens(serve: Serve, most: int, remat: Remat) -> Serve:
  """In equal chunks of at most this many tokens. The experts are gathered once for all."""

  def chunked(tokens: jax.Array, routing: Routing, experts: Bank) -> Served:
    if (count := -(-len(tokens) // most)) == 1:
      return serve(tokens, routing, experts)

    def cut(x: jax.Array, fill: int) -> jax.Array:
      x = jnp.pad(x, [(0, -len(x) % count), (0, 0)], constant_values=fill)
      return x.reshape(count, -1, x.shape[1])

    def step(experts: Bank, _: None, chunk: tuple[jax.Array, Routing]) -> tuple[None, Served]:
      return None, serve(*chunk, experts)

    parts = cut(tokens, 0), Routing(cut(routing.ids, -1), cut(routing.weights, 0))
    _, (y, *counts) = _scan(step, remat, map_weights(gathered, experts), None, parts)
    return Served(y.reshape(-1, y.shape[-1])[: len(tokens)], *map(jnp.sum, counts))

  return chunked


def by_experts(serve: Serve, count: int, remat: Remat) -> Serve:
  """In this many chunks of the device's experts. Only one chunk's weights are whole at a time."""

  def chunked(tokens: jax.Array, routing: Routing, experts: Bank) -> Served:
    size = experts.shape[0] // count

    def step(inputs: tuple[jax.Array, Routing], total: Served, chunk: Any) -> tuple[Served, None]:
      (tokens, (ids, weights)), (index, some) = inputs, chunk
      # They are numbered as if each device had only these experts.
      device, chunk_of, within = ids // (count * size), ids // size % count, ids % size
      ids = jnp.where((ids >= 0) & (chunk_of == index), device * size + within, -1)
      part = serve(tokens, Routing(ids, weights), map_weights(gathered, some))
      return jax.tree.map(jnp.add, total, part), None

    parts = jax.tree.map(lambda weight: weight.reshape(count, size, *weight.shape[1:]), experts)
    nothing = Served(jnp.zeros_like(tokens), jnp.int32(0), jnp.int32(0))
    return _scan(step, remat, (tokens, routing), nothing, (jnp.arange(count), parts))[0]

  return chunked if count > 1 else serve


def count_expert_chunks(own: int, most: int | None) -> int:
  """For a device that has `own` experts."""
  if most is not None and most < own and own % most:
    raise UserError(f"MOE_CHUNK_EXPERTS={most} does not divide a device's {own} experts.")
  return max(own // (most or own), 1)


def _scan(step: Callable[..., Any], remat: Remat, shared: Any, carry: Any, parts: Any) -> Any:
  """A scan of `step(shared, carry, part)`, whose turns keep only what the block keeps."""
  if remat.recomputes:
    step = jax.checkpoint(step, policy=remat.on_device(), prevent_cse=False)

  def loop(shared: Any, carry: Any, parts: Any) -> Any:
    return jax.lax.scan(functools.partial(step, shared), carry, parts)

  # A block's policy sees no names inside another checkpoint, unless that is differentiated first.
  at_once = jax.custom_vjp(loop)
  at_once.defvjp(functools.partial(jax.vjp, loop), lambda pullback, grads: pullback(grads))
  return at_once(shared, carry, parts)
