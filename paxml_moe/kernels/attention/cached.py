"""Attention of one new token for each sequence over its KV cache, read where it lies."""

from typing import Any

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.kernels import precision
from paxml_moe.kernels.attention import KEY_AXES, QUERY_AXES
from paxml_moe.kernels.attention.selection import MASKED

_BLOCK = 128


def attend_cached(
  query: jax.Array,
  cache: jax.Array,
  filled: jax.Array,
  value_channels: tuple[int, int],
  sinks: jax.Array | None = None,
) -> jax.Array:
  """softmax(query · key) · value over the filled slots of a cache.

  Args:
    query: [B, 1, N, H], already scaled.
    cache: [B, S, K, C], where K divides N. The keys are its first H channels.
    filled: [B], the number of slots in use, from slot 0. A sequence with none gets zeros.
    value_channels: Where the V channels of the values start and stop. They may overlap the keys.
    sinks: [N] float32: for each head, a logit that takes a share of the softmax and adds nothing.

  Returns:
    [B, 1, N, V].
  """

  def local(query: jax.Array, cache: jax.Array, filled: jax.Array, sinks: Any) -> jax.Array:
    batch, _, heads, dims = query.shape
    grouped = query.reshape(batch, cache.shape[2], -1, dims)
    sinks = None if sinks is None else sinks.reshape(grouped.shape[1:3])
    return in_blocks(grouped, cache, filled, sinks, value_channels).reshape(batch, 1, heads, -1)

  in_axes = (QUERY_AXES, KEY_AXES, ('batch',), ('heads',))
  return sharding.per_shard(local, in_axes, QUERY_AXES)(query, cache, filled, sinks)


def in_blocks(
  query: jax.Array,
  cache: jax.Array,
  filled: jax.Array,
  sinks: jax.Array | None,
  value_channels: tuple[int, int],
) -> jax.Array:
  """`attend_cached` in XLA, for a query [B, K, G, H] and sinks [K, G]. Returns [B, K, G, V].

  An online softmax runs over blocks of slots, and stops after the last block that any sequence has
  reached. A block that a sequence has not reached changes no bit of its result.
  """
  size, (start, stop) = cache.shape[1], value_channels
  block = min(_BLOCK, size)

  def add_block(index: jax.Array, sums: Any) -> Any:
    peak, total, mixed = sums
    first = jnp.minimum(index * block, size - block)  # The last block may overlap the one before.
    slots = first + jnp.arange(block)
    is_seen = ((slots >= index * block) & (slots < filled[:, None]))[:, None, None]
    part = jax.lax.dynamic_slice_in_dim(cache, first, block, 1).swapaxes(1, 2)
    logits = precision.einsum('bkgh,bksh->bkgs', query, part[..., : query.shape[-1]])
    new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True, where=is_seen, initial=MASKED))
    shares, kept = jnp.where(is_seen, jnp.exp(logits - new_peak), 0), jnp.exp(peak - new_peak)
    term = precision.einsum('bkgs,bksv->bkgv', shares.astype(query.dtype), part[..., start:stop])
    return new_peak, kept * total + shares.sum(-1, keepdims=True), kept * mixed + term

  zeros = jnp.zeros((*query.shape[:3], 1))
  peak, total = (zeros + MASKED, zeros) if sinks is None else (zeros + sinks[..., None], zeros + 1)
  blocks = 1 if size == block else -(-filled.max() // block)
  sums = peak, total, jnp.zeros((*query.shape[:3], stop - start))
  _, total, mixed = jax.lax.fori_loop(0, blocks, add_block, sums)
  return (mixed / jnp.maximum(total, 1)).astype(query.dtype)
