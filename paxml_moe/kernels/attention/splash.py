"""Attention on a TPU, by JAX's splash kernel."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.splash_attention.splash_attention_kernel import (
  SplashAttentionKernel,
)

from paxml_moe import sharding
from paxml_moe.kernels.attention.blocked import pad_length
from paxml_moe.kernels.backend import Backend

_LANES = 128
_DEFAULT_BLOCK = 512  # Twice this overflows VMEM with wide heads.


def splash_attention(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  query_groups: jax.Array,
  key_groups: jax.Array,
  *,
  window: int | None,
  block_size: int | None,
  target: Backend,
  sinks: jax.Array | None = None,
) -> jax.Array:
  """`attend` on one device's arrays: its piece of the queries, and all the keys."""
  length, heads = query.shape[1:3]
  pieces = key.shape[1] // length
  padded = length + -length % _LANES
  if padded != length and pieces > 1:
    # Padding each piece would shift its queries against the keys. Every device takes all places.
    start = sharding.shard_index('length') * length

    def in_place(x: jax.Array, fill: jax.Array) -> jax.Array:
      return jax.lax.dynamic_update_slice_in_dim(fill, x, start, 1)

    query = in_place(query, jnp.zeros((*key.shape[:2], *query.shape[2:]), query.dtype))
    options: Any = {'window': window, 'block_size': block_size, 'target': target, 'sinks': sinks}
    mixed = splash_attention(query, key, value, key_groups, key_groups, **options)
    return jax.lax.dynamic_slice_in_dim(mixed, start, length, 1)

  block = math.gcd(block_size or _DEFAULT_BLOCK, padded)
  kernel = _kernel(padded, pieces, heads, window, block, target.interpret)
  if pieces > 1:
    kernel = _own_piece(kernel, pieces)
  groups = splash.SegmentIds(pad_length(query_groups, _LANES), pad_length(key_groups, _LANES))
  by_head = (pad_length(x, _LANES).swapaxes(1, 2) for x in (query, key, value))
  results: Any = jax.vmap(functools.partial(kernel, sinks=sinks))(*by_head, groups)
  return results.swapaxes(1, 2)[:, :length]


def _kernel(
  length: int, pieces: int, heads: int, window: int | None, block: int, interpret: bool
) -> SplashAttentionKernel:
  shape = (length * pieces,) * 2
  mask: splash.Mask = splash.CausalMask(shape)
  if window is not None and window < shape[0]:
    mask = splash.LocalMask(shape, window_size=(window - 1, 0), offset=0)
  # The fused backward kernel would hold a copy of the queries' gradient for each block of keys.
  blocks = splash.BlockSizes(
    block_q=block,
    block_kv=block,
    block_q_dkv=block,
    block_kv_dkv=block,
    block_q_dq=block,
    block_kv_dq=block,
  )
  return splash.make_splash_mha(
    splash.MultiHeadMask([mask] * heads),
    block_sizes=blocks,
    head_shards=1,
    q_seq_shards=pieces,
    residual_checkpoint_name='attention_context',
    interpret=interpret,
  )


def _own_piece(kernel: SplashAttentionKernel, pieces: int) -> SplashAttentionKernel:
  """Cuts the kernel's tables of live blocks down to this device's queries."""

  def cut(table: Any, axis: int) -> Any:
    if table is None:
      return None
    size = table.shape[axis] // pieces
    return jax.lax.dynamic_slice_in_dim(table, sharding.shard_index('length') * size, size, axis)

  tables = [
    info._replace(
      data_next=cut(info.data_next, 1),
      mask_next=cut(info.mask_next, 1),
      block_mask=cut(info.block_mask, 1),
      q_sequence=cut(info.q_sequence, 0),
    )
    for info in (kernel.fwd_mask_info, kernel.dq_mask_info, kernel.dkv_mask_info)
    if info is not None
  ]
  return SplashAttentionKernel(*tables, **kernel.kwargs)
