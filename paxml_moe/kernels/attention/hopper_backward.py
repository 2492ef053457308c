"""Attention's backward pass on Hopper GPUs: picks block sizes, and pads the kernels' inputs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.attention.ring import Softmax
from paxml_moe.kernels.backend import Backend

_TILE = 128  # The kernels need query and key lengths that are multiples of this.
# The dk/dv kernel aims for this many thread blocks: about two for each of an H100's 132 SMs. It
# takes two to balance the load, since under a causal mask the first keys have twice the mean work.
_ENOUGH_BLOCKS = 256


class BlockSizes(NamedTuple):
  """The steps of the loop over keys, which gives dq, and over queries, which gives dk and dv.

  Attributes:
    key_block: The keys of one step. `query_block` is the same for queries.
    key_stages: How many steps' keys shared memory holds. `query_stages` is the same for queries.
    separate_dk_dv: Whether both warpgroups take the same keys, one for dk and one for dv. That
      computes the logits twice. It is for wide heads, whose two accumulators do not fit in one
      warpgroup's registers.
  """

  key_block: int
  key_stages: int
  query_block: int
  query_stages: int
  separate_dk_dv: bool = False


# Block sizes by (key width, value width), within 240 registers and 227 KiB of shared memory.
_BLOCK_SIZES = {
  (64, 64): BlockSizes(128, 3, 128, 3),
  (128, 128): BlockSizes(128, 2, 64, 3),
  (192, 128): BlockSizes(64, 3, 64, 3, separate_dk_dv=True),
  (256, 256): BlockSizes(32, 3, 64, 2, separate_dk_dv=True),
}


def unsupported_reason(target: Backend) -> str | None:
  """Why this backward pass cannot run, as a phrase such as 'needs a Hopper GPU', or None."""
  if mosaic_gpu.generation(target.device_kind) != mosaic_gpu.HOPPER:
    return 'needs a Hopper GPU'
  return None


def padded_widths(head_dims: int, value_dims: int) -> tuple[int, int]:
  """The narrowest widths that the kernels take and that hold these. Zeros fill the rest."""
  return next(
    widths for widths in _BLOCK_SIZES if widths[0] >= head_dims and widths[1] >= value_dims
  )


def possible_head_splits(heads_per_key: int) -> list[int]:
  return [count for count in range(1, heads_per_key + 1) if heads_per_key % count == 0]


@jax.jit(static_argnames=('causal', 'head_splits'))  # Identical layers share one lowering.
def gradients(
  inputs: tuple[Array, Array, Array],
  start: Array,
  causal: bool,
  final: Softmax,
  grad: Array,
  head_splits: int | None = None,
) -> tuple[Array, Array, Array]:
  """The gradients of the query, the key and the value, in bfloat16.

  Args:
    inputs: The query [B, T, N, H], already scaled, the key [B, S, K, H] and the value [B, S, K, V].
    start: [B, T] int32: the first key that each query sees, or S if none. Non-decreasing in T.
    causal: Whether the queries are the last of the keys. If not, they come after all of them.
    final: Attention's output and log-sum-exp, which may also cover other keys, and a sink.
    grad: [B, T, N, V]: the gradient of that output.
    head_splits: Over how many thread blocks to split the query heads that share a key head. None
      is the fewest that keep the GPU busy.
  """
  from paxml_moe.kernels.attention import hopper_kernels  # Pallas is slow to import.

  query, key, value = inputs
  width, value_width = padded_widths(key.shape[-1], value.shape[-1])
  tiles, splits = _BLOCK_SIZES[width, value_width], head_splits or _head_splits(query, key)
  # Pad on the left: no query then sees a padded key, and a padded query has a zero gradient.
  more_queries, more_keys = -query.shape[1] % _TILE, -key.shape[1] % _TILE
  normalizer, delta = (
    jnp.pad(x.mT, [(0, 0), (0, 0), (more_queries, 0)])
    for x in (final.normalizer * math.log2(math.e), final.delta(grad))
  )
  operands = hopper_kernels.Operands(
    query=_padded(query, width),
    key=_padded(key, width),
    value=_padded(value, value_width),
    grad=_padded(grad, value_width),
    normalizer=normalizer,
    delta=delta,
  )
  start = jnp.pad(start + more_keys, [(0, 0), (more_queries, 0)])
  length, key_length = operands.query.shape[1], operands.key.shape[1]
  offset, end = key_length - length if causal else key_length, _query_ends(start, key_length)

  d_query = hopper_kernels.query_gradient(operands, start, offset, tiles)
  partial_sums = hopper_kernels.key_value_gradients(operands, end, offset, tiles, splits)
  d_key, d_value = (x.reshape(*x.shape[:2], key.shape[2], splits, -1).sum(3) for x in partial_sums)
  return _unpadded(d_query, query), _unpadded(d_key, key), _unpadded(d_value, value)


def _head_splits(query: Array, key: Array) -> int:
  batch, key_length, key_heads, _ = key.shape
  blocks = batch * key_heads * math.ceil(key_length / _TILE)
  counts = possible_head_splits(query.shape[2] // key_heads)
  return next((count for count in counts if blocks * count >= _ENOUGH_BLOCKS), counts[-1])


def _query_ends(start: Array, key_length: int) -> Array:
  """[B, S]: for each key, how many of the sorted `start` [B, T] are at or before it.

  It finds the tile and then counts within it, in two launches. `jnp.searchsorted` takes five.
  """
  tiles, keys = start.reshape(len(start), -1, _TILE), jnp.arange(key_length)[:, None]
  tile = (tiles[:, None, :-1, -1] <= keys).sum(-1, keepdims=True)
  within = jnp.take_along_axis(tiles, tile, axis=1, mode='promise_in_bounds')
  # `tile` is broadcast over the tile's entries, so the sum is tile * _TILE + the count within it.
  return (tile + (within <= keys)).sum(-1)


def _padded(x: Array, width: int) -> Array:
  """x [B, T, N, H], with zeros before its tokens and after its columns."""
  return jnp.pad(x, [(0, 0), (-x.shape[1] % _TILE, 0), (0, 0), (0, width - x.shape[3])])


def _unpadded(x: Array, like: Array) -> Array:
  return x[:, -like.shape[1] :, :, : like.shape[3]]
