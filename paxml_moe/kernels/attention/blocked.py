"""Flash-style attention in XLA: a loop over the tiles of logits that are not fully masked.

Those tiles are called live. A row of tiles has one block of queries, and a column one of keys.
Inside this module a query is [B, K, T, G, H]: the G query heads that share a key head are rows of
the same matmul. Keys and values are [B, K, S, H].
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.kernels import precision
from paxml_moe.kernels.attention.ring import Inputs, Kernel, Softmax
from paxml_moe.kernels.attention.selection import MASKED

# With `fixed_loops`, the query blocks are split into this many ranges, each compiled with its own
# trip count over key blocks. Four ranges compute about a quarter more tiles than the mask needs.
_SPANS = 4


class _Grid(struct.PyTreeNode):
  """The tiles of logits, and what masks them."""

  query_groups: Array  # [B, T]
  key_groups: Array  # [B, S]
  first_query: Array | int
  height: int = struct.field(pytree_node=False)  # The number of queries in a tile.
  width: int = struct.field(pytree_node=False)  # The number of keys in a tile.
  window: int | None = struct.field(pytree_node=False)
  # An upper bound on `first_query`, from which the loops over key blocks get static trip counts.
  # None makes their trip counts dynamic.
  lead: int | None = struct.field(pytree_node=False)


@dataclasses.dataclass(frozen=True)
class BlockedAttention(Kernel):
  """Attention in tiles of at most `block_size` queries and keys.

  With `fixed_loops` each loop has a static trip count, and so visits some fully masked tiles. That
  suits a GPU, which synchronizes with the host at each iteration of a dynamic loop.
  """

  block_size: int
  fixed_loops: bool

  @property
  def max_autodiff_length(self) -> int:
    return self.block_size

  def attend(self, inputs: Inputs, sinks: Array | None) -> Array:
    query, key, value, grid = self._in_tiles(inputs)
    sinks = None if sinks is None else sinks.reshape(key.shape[1], 1, -1, 1)
    if (query.shape[2], key.shape[2]) == (grid.height, grid.width):
      logits = _logits(query, key, grid, 0, 0)
      output = _mix(jax.nn.softmax(logits), value)
      if sinks is not None:
        output *= jax.nn.sigmoid(jax.nn.logsumexp(logits, -1, keepdims=True) - sinks)
      output = output.astype(value.dtype)
    else:
      output = _tiled(query, key, value, grid, sinks)
    return checkpoint_name(_by_token(output, inputs.query), 'attention_context')

  def attend_part(self, part: Inputs) -> Softmax:
    output, normalizer = (_by_token(x, part.query) for x in _softmax(*self._in_tiles(part), None))
    return Softmax(output, normalizer[..., 0])

  def part_gradients(self, part: Inputs, final: Softmax, grad: Array) -> tuple[Array, ...]:
    query, key, value, grid = self._in_tiles(part)
    per_query = final.output, final.normalizer[..., None], grad
    *results, grad = (_by_key_head(x, key.shape[1], grid.height) for x in per_query)
    found = _backward((query, key, value, grid, None, *results), grad)
    return tuple(map(_by_token, found, (part.query, *part.keys[:2])))

  def peaks(self, inputs: Inputs) -> Array:
    """The largest logit [B, T, N] of each query."""
    query, key, _, grid = self._in_tiles(inputs)

    def of_row(row: Array, over_columns: Callable[..., Any], peaks: Array) -> Array:
      def add_column(column: Array, peak: Array) -> Array:
        queries, keys = _tile(query, row, grid.height), _tile(key, column, grid.width)
        return jnp.maximum(peak, _logits(queries, keys, grid, row, column).max(-1))

      return _set_tile(peaks, over_columns(add_column, _tile(peaks, row, grid.height)), row)

    peaks = _over_rows(of_row, jnp.full(query.shape[:-1], MASKED, jnp.float32), grid)
    return peaks.swapaxes(1, 2)[:, : inputs.query.shape[1]].reshape(inputs.query.shape[:3])

  def _in_tiles(self, inputs: Inputs) -> tuple[Array, Array, Array, _Grid]:
    """The query, key and value in this module's layout, padded to whole tiles."""
    query, groups, keys, first, window = inputs
    length, (_, key_length, key_heads, _) = query.shape[1], keys.key.shape
    height, width = min(self.block_size, length), min(self.block_size, key_length)
    lead = first if isinstance(first, int) else key_length - length
    # If all the keys fit in one block, a static trip count over key blocks wastes no work.
    is_fixed = self.fixed_loops or key_length == width
    padded_groups = pad_length(groups, height), pad_length(keys.groups, width, -1)
    grid = _Grid(*padded_groups, first, height, width, window, lead if is_fixed else None)
    if is_fixed and length > height:
      # The masks are the same in every layer. Unless they depend on the query, JAX lifts them out
      # of the scan over layers, and keeps those of all tiles and heads: quadratic memory.
      query, grid = jax.lax.optimization_barrier((query, grid))
    key, value = (pad_length(x, width).swapaxes(1, 2) for x in keys[:2])
    return _by_key_head(query, key_heads, height), key, value, grid


def _by_key_head(x: Array, key_heads: int, multiple: int) -> Array:
  """[B, T, N, H] to [B, K, T, G, H], padded until `multiple` divides T."""
  x = pad_length(x, multiple)
  return x.reshape(*x.shape[:2], key_heads, -1, x.shape[3]).swapaxes(1, 2)


def _by_token(x: Array, like: Array) -> Array:
  """From this module's layout to [B, T, N, H], with the length and the heads of `like`."""
  return x.swapaxes(1, 2)[:, : like.shape[1]].reshape(*like.shape[:3], -1)


def pad_length(x: Array, multiple: int, fill: int = 0) -> Array:
  """Pads x [B, T, ...] on the right until `multiple` divides T."""
  widths = [(0, 0), (0, -x.shape[1] % multiple)] + [(0, 0)] * (x.ndim - 2)
  return jnp.pad(x, widths, constant_values=fill) if widths[1][1] else x


def _product(subscripts: str, left: Array, right: Array) -> Array:
  return precision.einsum(subscripts, left.astype(right.dtype), right)


_match = functools.partial(_product, 'bktgh,bksh->bktgs')
_mix = functools.partial(_product, 'bktgs,bksh->bktgh')
_mix_transposed = functools.partial(_product, 'bktgs,bktgh->bksh')


def _tile(x: Array, index: Any, size: int, axis: int = 2) -> Array:
  return jax.lax.dynamic_slice_in_dim(x, index * size, size, axis)


def _set_tile(x: Array, tile: Array, index: Any) -> Array:
  return jax.lax.dynamic_update_slice_in_dim(x, tile.astype(x.dtype), index * tile.shape[2], 2)


def _logits(query: Array, key: Array, grid: _Grid, row: Any, column: Any) -> Array:
  """The masked logits [B, K, T, G, S] of the tile at (row, column)."""
  query_positions = grid.first_query + row * grid.height + jnp.arange(grid.height)
  distance = query_positions[:, None] - (column * grid.width + jnp.arange(grid.width))
  visible = (distance >= 0) & (
    _tile(grid.query_groups, row, grid.height, 1)[:, :, None]
    == _tile(grid.key_groups, column, grid.width, 1)[:, None, :]
  )
  if grid.window is not None:
    visible &= distance < grid.window
  return jnp.where(visible[:, None, :, None], _match(query, key), MASKED)


def _live_columns(row: Any, grid: _Grid) -> tuple[Any, Any]:
  first_query = grid.first_query + row * grid.height
  first_key = 0 if grid.window is None else jnp.maximum(first_query - grid.window + 1, 0)
  last_key = jnp.minimum(first_query + grid.height, grid.key_groups.shape[1]) - 1
  return first_key // grid.width, last_key // grid.width + 1


def _most_columns(row: int, grid: _Grid) -> int:
  """How many tiles of this row can be live, wherever its queries start."""
  assert grid.lead is not None
  count = -(-(grid.lead + (row + 1) * grid.height) // grid.width)
  if grid.window is None:
    return count
  return min(count, -(-(grid.window - 1) // grid.width) + (2 if grid.lead else 1))


def _over_rows(step: Callable[..., Any], carry: Any, grid: _Grid) -> Any:
  """Folds `step(row, over_columns, carry)` over the blocks of queries.

  `over_columns(add_column, running)` in turn folds over that row's live blocks of keys.
  """
  rows = grid.query_groups.shape[1] // grid.height
  columns = grid.key_groups.shape[1] // grid.width

  def run_row(count: int | None, row: Array, carry: Any) -> Any:
    def over_columns(add_column: Callable[..., Any], running: Any) -> Any:
      first, stop = _live_columns(row, grid)
      if count is None:
        return jax.lax.fori_loop(first, stop, add_column, running)
      first = jnp.maximum(stop - count, 0)  # Any extra tiles are fully masked.
      return jax.lax.fori_loop(0, count, lambda at, x: add_column(first + at, x), running)

    return step(row, over_columns, carry)

  if grid.lead is None:
    return jax.lax.fori_loop(0, rows, functools.partial(run_row, None), carry)
  # Split the query blocks into `_SPANS` ranges. Within a range, each query block visits as many key
  # blocks as the last one needs. Ranges with the same trip count share one loop.
  ends = sorted({-(-rows * span // _SPANS) for span in range(1, _SPANS + 1)})
  counts = {min(_most_columns(end - 1, grid), columns): end for end in ends}
  for count, (start, end) in zip(counts, itertools.pairwise([0, *counts.values()]), strict=True):
    carry = jax.lax.fori_loop(start, end, functools.partial(run_row, count), carry)
  return carry


@jax.custom_vjp
def _tiled(query: Array, key: Array, value: Array, grid: _Grid, sinks: Any) -> Array:
  return _forward(query, key, value, grid, sinks)[0]


def _forward(*inputs: Any) -> tuple[Array, Any]:
  output, normalizer = checkpoint_name(_softmax(*inputs), 'attention_context')
  return output, (*inputs, output, normalizer)


def _softmax(query: Array, key: Array, value: Array, grid: _Grid, sinks: Any) -> tuple[Array, ...]:
  """Attention's output and the logits' log-sum-exp, by an online softmax over the tiles."""

  def attend_row(row: Array, over_columns: Callable[..., Any], results: Any) -> Any:
    queries = _tile(query, row, grid.height)

    def add_column(column: Array, running: Any) -> Any:
      peak, total, output = running
      logits = _logits(queries, _tile(key, column, grid.width), grid, row, column)
      new_peak = jnp.maximum(peak, logits.max(-1, keepdims=True))
      weights, decay = jnp.exp(logits - new_peak), jnp.exp(peak - new_peak)
      output = decay * output + _mix(weights, _tile(value, column, grid.width))
      return new_peak, decay * total + weights.sum(-1, keepdims=True), output

    zero = jnp.zeros((*queries.shape[:-1], 1))
    # An attention sink acts as an extra first key, whose value is zero.
    so_far = (zero + MASKED, zero) if sinks is None else (zero + sinks, zero + 1)
    start = (*so_far, jnp.zeros((*queries.shape[:-1], value.shape[-1])))
    peak, total, output = over_columns(add_column, start)
    # The softmax's denominator is below 1 only for a padded query that visited no tile of keys.
    total = jnp.maximum(total, 1)
    output, normalizer = output / total, peak + jnp.log(total)
    return _set_tile(results[0], output, row), _set_tile(results[1], normalizer, row)

  empty = (
    jnp.zeros((*query.shape[:-1], value.shape[-1]), value.dtype),
    jnp.zeros((*query.shape[:-1], 1)),
  )
  return _over_rows(attend_row, empty, grid)


def _backward(saved: Any, d_output: Array) -> tuple[Any, ...]:
  query, key, value, grid, sinks, output, normalizer = saved
  delta = (d_output.astype(jnp.float32) * output).sum(-1, keepdims=True)

  def differentiate_row(row: Array, over_columns: Callable[..., Any], gradients: Any) -> Any:
    queries, d_outputs, normalizers, deltas = (
      _tile(x, row, grid.height) for x in (query, d_output, normalizer, delta)
    )

    def add_column(column: Array, gradients: Any) -> Any:
      d_queries, d_key, d_value = gradients
      keys, values, d_keys, d_values = (
        _tile(x, column, grid.width) for x in (key, value, d_key, d_value)
      )
      weights = jnp.exp(_logits(queries, keys, grid, row, column) - normalizers)
      d_logits = weights * (_match(d_outputs, values) - deltas)
      return (
        d_queries + _mix(d_logits, keys),
        _set_tile(d_key, d_keys + _mix_transposed(d_logits, queries), column),
        _set_tile(d_value, d_values + _mix_transposed(weights, d_outputs), column),
      )

    start = (jnp.zeros(queries.shape), *gradients[1:])
    d_queries, *rest = over_columns(add_column, start)
    return _set_tile(gradients[0], d_queries, row), *rest

  empty = (jnp.zeros_like(query), jnp.zeros(key.shape), jnp.zeros(value.shape))
  d_query, d_key, d_value = _over_rows(differentiate_row, empty, grid)
  if sinks is not None:
    sinks = -(jnp.exp(sinks - normalizer) * delta).sum((0, 2))[:, None]
  return d_query, d_key.astype(key.dtype), d_value.astype(value.dtype), None, sinks


_tiled.defvjp(_forward, _backward)
