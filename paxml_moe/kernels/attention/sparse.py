"""Sparse attention: one softmax over several sets of keys, with top-k selection in the last set.

Queries go a block at a time, and the backward pass recomputes each block, so the largest array is
[B, heads, block, S]. Keys outside the top k are masked, not skipped.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax.ad_checkpoint import checkpoint_name

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import op_spec, precision
from paxml_moe.kernels.attention import KEY_AXES, QUERY_AXES, selection
from paxml_moe.kernels.attention.blocked import pad_length
from paxml_moe.kernels.attention.blocks import BlockKeys
from paxml_moe.kernels.attention.selection import MASKED

_DEFAULT_BLOCK = 128
# The query blocks are split into this many spans, each compiled separately with only the keys that
# precede its end. Two spans skip a quarter of all query-key pairs. Four would skip three eighths,
# and take twice as long to compile.
_SPANS = 2
_SPEC = op_spec.XlaOnlySpec(
  'sparse attention',
  'XLA, a block of queries at a time',
  context_note="every device gathers all of a sequence's keys, and does as much work as the last",
)


class Reach(struct.PyTreeNode):
  """Which queries see each of S keys: those of its document, at or after its position.

  `positions` count from the start of the sequence. That of key s is at least (s + 1) * stride - 1,
  since a compressed key stands for `stride` tokens. With a window, it is s.
  """

  segment_ids: jax.Array  # [B, S]; -1 for a key that nobody sees
  positions: jax.Array  # [B, S]
  stride: int = struct.field(pytree_node=False, default=1)
  window: int | None = struct.field(pytree_node=False, default=None)


class Keys(NamedTuple):
  key: jax.Array  # [B, S, K, H], where K divides the query's heads
  value: jax.Array | None  # [B, S, K, V], or None to use the keys as values
  reach: Reach
  index_key: Any = None  # `sparse_attend` moves `Index.key` here, to be sliced with the keys.


class Index(struct.PyTreeNode):
  """Each query keeps the `top_k` keys that have the highest `selection.index_scores`."""

  query: jax.Array  # [B, T, I, C]
  weights: jax.Array  # [B, T, I] float32
  key: jax.Array | BlockKeys  # [B, S, C]. With blocks, an incomplete one is always kept.
  top_k: int = struct.field(pytree_node=False)
  loss_weight: float = struct.field(pytree_node=False)

  @property
  def tokens_per_key(self) -> int:
    return self.key.size if isinstance(self.key, BlockKeys) else 1


class Selection(struct.PyTreeNode):
  """The keys that an `Index` kept for each query, which another attention layer can reuse."""

  bits: jax.Array  # [B, T, ceil(S / 8)] uint8: the mask [B, T, S], packed
  top_k: int = struct.field(pytree_node=False)
  tokens_per_key: int = struct.field(pytree_node=False, default=1)

  @staticmethod
  def shape(batch: int, queries: int, keys: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((batch, queries, -(-keys // 8)), jnp.uint8)


class Attended(NamedTuple):
  output: jax.Array  # [B, T, N, V]
  loss: jax.Array  # [B, T]: the index's weighted loss, with no gradient by anything but the index
  bits: jax.Array | None  # If asked for, `Selection.bits` of the last set's keys that were seen


class _Queries(NamedTuple):
  query: jax.Array
  segment_ids: jax.Array
  positions: jax.Array
  selector: Index | Selection | None  # The `key` of an `Index` has moved to `Keys.index_key`.


def sparse_attend(
  query: jax.Array,
  segment_ids: jax.Array,
  key_sets: Sequence[Keys],
  *,
  index: Index | Selection | None = None,
  sinks: jax.Array | None = None,
  positions: jax.Array | None = None,
  block_size: int | None = None,
  returns_selection: bool = False,
) -> Attended:
  """Attends over all the keys of `key_sets` that each query sees.

  Args:
    query: [B, T, N, H], already scaled.
    segment_ids: [B, T].
    key_sets: The first has a key for every position of the sequence.
    index: Selects each query's top k keys of the last set, or says which they are.
    sinks: [N] logits that join the softmax's denominator only.
    positions: [B, 1]: the position of each sequence's one query, if the keys are a cache.
    block_size: The number of queries that are processed at once.
    returns_selection: Whether the result has `bits`.
  """
  op_spec.select(_SPEC)
  batch, length = segment_ids.shape
  bits = Selection.shape(batch, length, key_sets[-1].key.shape[1])
  attend = functools.partial(_attend_block, bytes_out=bits.shape[-1] if returns_selection else None)
  index_key = None
  if isinstance(index, Index):
    index, index_key = index.replace(key=None), index.key

  def local(*arrays: Any) -> tuple[Any, ...]:
    query, (segment_ids, selector), heads, (reaches, index_key), sinks, positions = arrays
    length = query.shape[1]
    sets = [Keys(key, value, reach) for (key, value), reach in zip(heads, reaches, strict=True)]
    sets[-1] = sets[-1]._replace(index_key=index_key)
    if positions is not None:
      return attend(_Queries(query, segment_ids, positions, selector), sets, sinks)

    def attend_nearby(queries: _Queries, sets: list[Keys]) -> Any:
      nearby = [_within_window(keys, queries) for keys in sets]
      if returns_selection or isinstance(selector, Selection):
        nearby[-1] = sets[-1]  # A selection's bits count from the first key.
      return attend(queries, nearby, sinks)

    positions = sharding.shard_index('length') * length + jnp.arange(length)
    queries = _Queries(query, segment_ids, positions[None], selector)
    return _in_blocks(attend_nearby, queries, sets, block_size or _DEFAULT_BLOCK)

  in_axes = (QUERY_AXES, TOKEN_AXES, KEY_AXES, ('batch',), ('heads',), TOKEN_AXES)
  output, loss, kept = sharding.per_shard(local, in_axes, [QUERY_AXES, TOKEN_AXES, TOKEN_AXES])(
    query,
    (segment_ids, index),
    [(keys.key, keys.value) for keys in key_sets],
    ([keys.reach for keys in key_sets], index_key),
    sinks,
    positions,
  )
  return Attended(checkpoint_name(output, 'attention_context'), loss, kept)


def _in_blocks(
  attend: Callable[[_Queries, list[Keys]], Any], queries: _Queries, sets: list[Keys], block: int
) -> Any:
  """`attend` on each block, without the keys that come after a span."""
  length, full_length = queries.query.shape[1], sets[0].key.shape[1]
  if length <= block:
    return attend(queries, sets)

  def split(x: jax.Array) -> jax.Array:
    return pad_length(x, block).reshape(x.shape[0], -1, block, *x.shape[2:]).swapaxes(0, 1)

  def join(*spans: jax.Array) -> jax.Array:
    x = jnp.concatenate(spans).swapaxes(0, 1)
    return x.reshape(x.shape[0], -1, *x.shape[3:])[:, :length]

  def before(end: int, keys: Keys) -> Keys:
    count = max(end // keys.reach.stride, 1)
    # Upcast, so that the blocks' gradients are summed in float32.
    return jax.tree.map(lambda x: precision.widened(x[:, :count]), keys)

  def run_span(start: int, stop: int) -> Any:
    # Drop the keys that come after these query blocks. Under context parallelism all devices run
    # one program, so cut where the device with the end of the sequence would.
    live = [before(full_length - length + stop * block, keys) for keys in sets]
    step = jax.checkpoint(lambda queries: attend(queries, live), prevent_cse=False)
    return jax.lax.map(step, jax.tree.map(lambda x: x[start:stop], blocks))

  blocks, count = jax.tree.map(split, queries), -(-length // block)
  spans = 1 if all(keys.reach.window for keys in sets) else min(_SPANS, count)
  bounds = [count * span // spans for span in range(spans + 1)]
  return jax.tree.map(join, *itertools.starmap(run_span, itertools.pairwise(bounds)))


def _attend_block(
  queries: _Queries, sets: list[Keys], sinks: jax.Array | None, bytes_out: int | None
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
  """The fields of `Attended`. The last set may lack its later keys: `bits` has `bytes_out`."""
  visible, index = [_visible(keys.reach, queries) for keys in sets], queries.selector
  blocks = sets[-1].index_key if isinstance(sets[-1].index_key, BlockKeys) else None
  if isinstance(index, Selection):
    visible[-1] &= jnp.unpackbits(index.bits, -1, count=visible[-1].shape[-1]).astype(bool)
  elif index is not None:
    index_key = (blocks.key if blocks else sets[-1].index_key).astype(index.query.dtype)
    scores = selection.index_scores(index.query, index.weights, index_key)
    candidates = blocks.complete(visible[-1]) if blocks else visible[-1]
    kept = selection.keep_best(scores, candidates, index.top_k)
    visible[-1] = visible[-1] & ~blocks.tokens_of(candidates & ~kept) if blocks else kept
  output, attention = _mix(queries.query, sets, visible, sinks)
  bits = None
  if bytes_out is not None:
    bits = jnp.packbits(visible[-1], -1)
    bits = jnp.pad(bits, [(0, 0), (0, 0), (0, bytes_out - bits.shape[-1])])
  if not isinstance(index, Index) or not index.loss_weight:
    return output, jnp.zeros(output.shape[:2]), bits
  attention = jax.lax.psum(attention, sharding.mesh_axes('heads'))
  attention = blocks.totals(attention) if blocks else attention
  return output, index.loss_weight * selection.divergence(attention, scores, kept), bits


def _mix(
  query: jax.Array, key_sets: list[Keys], visible: list[jax.Array], sinks: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
  """The result, and the last set's attention [B, T, S], summed over heads and with no gradient."""
  batch, length, heads, dims = query.shape

  def product(subscripts: str, *operands: jax.Array) -> jax.Array:
    return precision.einsum(subscripts, *(operand.astype(query.dtype) for operand in operands))

  # The G query heads that share a key head are rows of one matmul: [B, K, T, G, ...].
  grouped = query.reshape(batch, length, key_sets[0].key.shape[2], -1, dims).swapaxes(1, 2)
  logits = [
    jnp.where(seen[:, None, :, None], product('bktgh,bskh->bktgs', grouped, keys.key), MASKED)
    for keys, seen in zip(key_sets, visible, strict=True)
  ]
  if sinks is not None:
    logits.append(sinks.reshape(grouped.shape[1], 1, -1, 1))
  peaks = [part.max(-1, keepdims=True) for part in jax.lax.stop_gradient(logits)]
  peak = functools.reduce(jnp.maximum, peaks)
  exponentials = [jnp.exp(part - peak) for part in logits]
  total = functools.reduce(jnp.add, (part.sum(-1, keepdims=True) for part in exponentials))
  results = [
    product('bktgs,bskh->bktgh', part, keys.key if keys.value is None else keys.value)
    for keys, part in zip(key_sets, exponentials, strict=False)
  ]
  output = (functools.reduce(jnp.add, results) / total).astype(query.dtype).swapaxes(1, 2)
  last, total = jax.lax.stop_gradient((exponentials[len(key_sets) - 1], total))
  return output.reshape(batch, length, heads, -1), (last / total).sum((1, 3))


def _within_window(keys: Keys, queries: _Queries) -> Keys:
  window, length = keys.reach.window, keys.key.shape[1]
  if window is None or (size := queries.positions.shape[1] + window - 1) >= length:
    return keys
  start = jnp.maximum(queries.positions[0, 0] - window + 1, 0)
  return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, size, 1), keys)


def _visible(reach: Reach, queries: _Queries) -> jax.Array:
  """[B, T, S]."""
  distance = queries.positions[:, :, None] - reach.positions[:, None]
  visible = (distance >= 0) & (queries.segment_ids[:, :, None] == reach.segment_ids[:, None])
  return visible if reach.window is None else visible & (distance < reach.window)
