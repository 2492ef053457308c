"""Runs a device's tokens, or its experts, in chunks, so that its buffers stay small."""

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
from paxml_moe.sharding.storage import InStack, Stored, map_weights

Serve = Callable[[jax.Array, Routing, Bank], Served]
"""Runs the layer on one device's tokens [n, D], their routing [n, K] and its expert shard."""


def by_tokens(serve: Serve, limit: int | None, remat: Remat) -> Serve:
  """Runs `serve` on equal chunks of at most `limit` tokens. The weights are gathered only once."""

  def chunked(tokens: jax.Array, routing: Routing, experts: Bank) -> Served:
    if not limit or (count := -(-len(tokens) // limit)) == 1:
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
  """Runs `serve` on `count` chunks of the device's experts, gathering one chunk at a time."""

  def chunked(tokens: jax.Array, routing: Routing, experts: Bank) -> Served:
    size = experts.shape[0] // count

    def step(inputs: Any, total: Served, chunk: Any) -> tuple[Served, None]:
      (tokens, (ids, weights), packed), (index, some) = inputs, chunk

      def unpacked(weight: Stored, stack: InStack | None) -> Stored:
        return (
          weight.replace(value=stack.take(index * size + jnp.arange(size))) if stack else weight
        )

      some = map_weights(unpacked, some, packed)
      # Renumber the experts as if each device had only this chunk. Other experts' ids become -1.
      device, chunk_of, within = ids // (count * size), ids // size % count, ids % size
      ids = jnp.where((ids >= 0) & (chunk_of == index), device * size + within, -1)
      part = serve(tokens, Routing(ids, weights), map_weights(gathered, some))
      return jax.tree.map(jnp.add, total, part), None

    parts = jax.tree.map(lambda weight: weight.reshape(count, size, *weight.shape[1:]), experts)
    nothing = Served(jnp.zeros_like(tokens), jnp.int32(0), jnp.int32(0))
    # Quantized experts are unpacked from their bytes a chunk at a time, and not read from `parts`.
    packed = map_weights(lambda weight: weight.in_stack if weight.is_quantized else None, experts)
    return _scan(step, remat, (tokens, routing, packed), nothing, (jnp.arange(count), parts))[0]

  return chunked if count > 1 else serve


def count_expert_chunks(own: int, limit: int | None) -> int:
  """The number of chunks of at most `limit` experts, for a device that has `own` experts."""
  if limit is not None and limit < own and own % limit:
    raise UserError(f"MOE_CHUNK_EXPERTS={limit} does not divide a device's {own} experts.")
  return max(own // (limit or own), 1)


def _scan(step: Callable[..., Any], remat: Remat, shared: Any, carry: Any, parts: Any) -> Any:
  """Scans `step(shared, carry, part)`, under the same remat policy as the transformer block."""
  if remat.recomputes:
    step = jax.checkpoint(step, policy=remat.on_device(), prevent_cse=False)

  def loop(shared: Any, carry: Any, parts: Any) -> Any:
    return jax.lax.scan(functools.partial(step, shared), carry, parts)

  # An outer remat policy cannot see the checkpoint names inside an inner `jax.checkpoint`. This
  # custom VJP differentiates the loop first, which exposes them.
  differentiated = jax.custom_vjp(loop)
  differentiated.defvjp(functools.partial(jax.vjp, loop), lambda pullback, grads: pullback(grads))
  return differentiated(shared, carry, parts)
