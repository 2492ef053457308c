"""Attention of one new token for each sequence over its KV cache, read where it lies."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.kernels import mosaic_gpu, op_spec, precision
from paxml_moe.kernels.attention import KEY_AXES, QUERY_AXES
from paxml_moe.kernels.attention.selection import MASKED
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.op_spec import XLA_FALLBACK, Case, Implementation

_BLOCK = 128
_HOPPER = 'Hopper kernel for a KV cache'
_UNIT = 64  # The Hopper kernel takes channels and cache slots in multiples of this.
_WIDEST_KEY = 576  # A wider key does not fit in the Hopper kernel's shared memory.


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
    sizes = grouped.shape[2], dims, cache.shape[1] % _UNIT, cache.shape[3], value_channels
    attend = op_spec.select(CachedSpec(query.dtype.name, *sizes, sinks is not None)).code
    return attend(grouped, cache, filled, sinks, value_channels).reshape(batch, 1, heads, -1)

  in_axes = (QUERY_AXES, KEY_AXES, ('batch',), ('heads',))
  return sharding.per_shard(local, in_axes, QUERY_AXES)(query, cache, filled, sinks)


@dataclasses.dataclass(frozen=True)
class CachedSpec(op_spec.OpSpec):
  """One device's call of `attend_cached`. `odd_slots` is S modulo `_UNIT`."""

  dtype: str
  heads_per_key: int
  head_dims: int
  odd_slots: int
  channels: int
  value_channels: tuple[int, int]
  has_sinks: bool

  def implementation(self, target: Backend) -> Implementation:
    sizes = self.head_dims, self.odd_slots, *self.value_channels
    if (
      target.name != 'gpu'
      or 'attention' in target.plain
      or _HOPPER in target.failed
      or any(size % _UNIT for size in sizes)
      or self.head_dims > _WIDEST_KEY
      or mosaic_gpu.unsupported_reason(target.device_kind, self.dtype)
      or mosaic_gpu.generation(target.device_kind) != mosaic_gpu.HOPPER
    ):
      return Implementation('attention', XLA_FALLBACK, in_blocks)
    from paxml_moe.kernels.attention import hopper_cached  # Pallas is slow to import.

    return Implementation('attention', _HOPPER, hopper_cached.attend, is_tuned=True)

  def case(self, target: Backend) -> Case:
    attend, (start, stop) = self.implementation(target).code, self.value_channels
    filled, heads = np.array([1, 70, 300], np.int32), (2, self.heads_per_key)

    def make_inputs(random: np.random.Generator) -> list[Any]:
      query = random.standard_normal((3, *heads, self.head_dims)) * self.head_dims**-0.5
      cache = random.standard_normal((3, 320, 2, self.channels))
      sinks = 2 + random.standard_normal(heads, np.float32) if self.has_sinks else None
      return [query.astype(self.dtype), cache.astype(self.dtype), filled, sinks]

    def formula(query: jax.Array, cache: jax.Array, filled: jax.Array, sinks: Any) -> jax.Array:
      scores = jnp.exp(jnp.einsum('bkgh,bskh->bskg', query, cache[..., : self.head_dims]))
      scores *= (jnp.arange(cache.shape[1]) < filled[:, None])[..., None, None]
      total = scores.sum(1) + (0 if sinks is None else jnp.exp(sinks))
      return jnp.einsum('bskg,bskv->bkgv', scores, cache[..., start:stop]) / total[..., None]

    return Case(lambda *inputs: attend(*inputs, (start, stop)), formula, make_inputs, self.dtype)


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
