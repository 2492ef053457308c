"""The recurrence in XLA: a scan over chunks, with all the tokens of a chunk in parallel.

Under the delta rule, a chunk's writes depend on each other through a triangular system, which
matmuls solve for all of them at once.

Shapes are as in `tokens.py`, with N chunks of C tokens.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from paxml_moe.kernels import backend, precision
from paxml_moe.kernels.recurrence.tokens import Tokens

_EXACT = jax.lax.Precision.HIGHEST  # By default, accelerators round float32 matmul operands.


class _Decayed(NamedTuple):
  """A chunk's queries and keys with its decays applied, for each value head."""

  queries: Array  # [..., C, K], decayed from the chunk's start, to read the state that enters it.
  keys: Array  # The same.
  writers: Array  # [..., K, C]: the keys, decayed to the chunk's end.
  kept: Array  # [..., K or 1, 1]: the whole chunk's decay.
  query_overlap: Array  # [..., C, C]: query t times key s, decayed from s to t. Zero for s > t.
  key_overlap: Any  # The same for key t. Only the delta rule has it.


@jax.jit(static_argnames=('delta_rule', 'chunk_size'))  # Identical layers share one trace.
def scan(tokens: Tokens, state: Array, delta_rule: bool, chunk_size: int) -> tuple[Array, Array]:
  """`recurrence` on one device."""
  batch, length, *head_shape = tokens.value.shape
  size = min(chunk_size, length)

  def in_chunks(x: Array) -> Array:
    """[B, T, heads, ...] to [N, B, heads, C, ...]. Padding tokens leave the state unchanged."""
    x = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
    return jnp.moveaxis(x.reshape(batch, -1, size, *x.shape[2:]), (1, 2), (0, 3))

  chunks = jax.tree.map(in_chunks, tokens)
  if backend.current().name == 'gpu':
    state, reads = _process_all_chunks(delta_rule, state, chunks)
  else:
    state, reads = jax.lax.scan(functools.partial(_process_chunk, delta_rule), state, chunks)
  reads = jnp.moveaxis(reads, (0, 3), (1, 2)).reshape(batch, -1, *head_shape)
  return reads[:, :length], state


# The backward pass saves each chunk's state and triangular inverse, and recomputes the rest.
@functools.partial(
  jax.checkpoint,
  prevent_cse=False,
  policy=jax.checkpoint_policies.save_only_these_names('inverse'),
  static_argnums=0,
)
def _process_chunk(delta_rule: bool, state: Array, chunk: Tokens) -> tuple[Array, Array]:
  """The state [B, H, K, V] after one chunk, and what its tokens read, [B, H, C, V]."""
  dtype, beta, decayed = chunk.value.dtype, chunk.beta[..., None], _decayed(chunk, delta_rule)
  matmul = functools.partial(precision.matmul_in, dtype)
  if delta_rule:
    probes = jnp.concatenate([decayed.queries, decayed.keys], axis=2)
    query_read, key_read = jnp.split(matmul(probes, state), 2, axis=2)
    written = _solve(beta * decayed.key_overlap, beta * (chunk.value - key_read), dtype)
  else:
    query_read, written = matmul(decayed.queries, state), beta * chunk.value
  reads = query_read + matmul(decayed.query_overlap, written)
  return decayed.kept * state + matmul(decayed.writers, written), reads.astype(dtype)


def _process_all_chunks(delta_rule: bool, state: Array, chunks: Tokens) -> tuple[Array, Array]:
  """A scan of `_process_chunk`, with the work that needs no state batched over all chunks.

  That takes more memory, but leaves at most two matmuls in the loop. It suits a GPU, where each
  kernel launch is costly.
  """
  dtype, beta, decayed = chunks.value.dtype, chunks.beta[..., None], _decayed(chunks, delta_rule)
  matmul = functools.partial(precision.matmul_in, dtype)
  # What a chunk's tokens write is affine in the state at the chunk's start: `own - erasers @
  # state`. Neither `own` nor `erasers` needs that state.
  own, erasers = beta * chunks.value, None
  if delta_rule:
    targets = jnp.concatenate([own, beta * decayed.keys], axis=-1)
    own, erasers = jnp.split(_solve(beta * decayed.key_overlap, targets, dtype), own.shape[-1:], -1)
    erasers = erasers.astype(dtype)

  def advance(state: Array, chunk: Any) -> tuple[Array, Any]:
    own, erasers, writers, kept = chunk
    written = (own - matmul(erasers, state) if delta_rule else own).astype(dtype)
    return kept * state + matmul(writers, written), (state.astype(dtype), written)

  inputs = (own, erasers, decayed.writers.astype(dtype), decayed.kept)
  state, (entering, written) = jax.lax.scan(advance, state, inputs)
  reads = matmul(decayed.queries, entering) + matmul(decayed.query_overlap, written)
  return state, reads.astype(dtype)


def _decayed(chunk: Tokens, delta_rule: bool) -> _Decayed:
  """The log decays of each span of tokens are summed directly.

  A difference of cumulative sums would lose a weak decay that follows a strong one, and leak one
  document's rounding error into the next.
  """
  log_decay, heads = chunk.log_decay, chunk.value.shape[-3]
  up_to = np.tri(log_decay.shape[-2], dtype=np.float32)
  from_start, to_end = (_decay_over(spans, chunk) for spans in (up_to, 1 - up_to))
  probes = [chunk.query, chunk.key][: 1 + delta_rule]
  overlaps = _overlaps_by_channel if log_decay.shape[-1] > 1 else _overlaps_by_head
  query_overlap, key_overlap, *_ = *overlaps(probes, chunk), None
  query, key = (_for_each_value_head(x, heads) for x in (chunk.query, chunk.key))
  writers, kept = (key * to_end).mT, from_start[..., -1:, :].mT
  return _Decayed(query * from_start, key * from_start, writers, kept, query_overlap, key_overlap)


def _decay_over(spans: np.ndarray, chunk: Tokens) -> Array:
  """[..., H, C, K or 1]: the decay over the tokens that each row of `spans` [C, C] marks."""
  if chunk.log_decay.shape[-1] == 1:
    return jnp.exp((chunk.log_decay.mT * spans).sum(-1, keepdims=True))
  sums = precision.precise_matmul(chunk.log_decay.mT, jnp.array(spans.T), chunk.value.dtype, _EXACT)
  return jnp.exp(sums.mT)


def _overlaps_by_head(probes: Sequence[Array], chunk: Tokens) -> list[Array]:
  dtype, heads = chunk.value.dtype, chunk.value.shape[-3]
  up_to = np.tri(chunk.key.shape[-2], dtype=np.float32)
  spans = precision.precise_matmul(chunk.log_decay.mT * up_to, jnp.tril(up_to, -1), dtype, _EXACT)
  products = precision.matmul_in(dtype, jnp.concatenate(probes, -2), chunk.key.mT)
  of_probes = jnp.split(_for_each_value_head(products, heads), len(probes), -2)
  return [product * (jnp.exp(spans) * up_to) for product in of_probes]


def _overlaps_by_channel(probes: Sequence[Array], chunk: Tokens) -> list[Array]:
  """To be a matmul, the decay from s to t must split into a factor for each of the two tokens.

  Split at the chunk's start, one factor can overflow. So the chunk is halved again and again, and
  each pair is split at the cut that separates it, where both factors are at most 1.
  """
  dtype, heads, size = chunk.value.dtype, chunk.value.shape[-3], chunk.key.shape[-2]
  stacked = jnp.stack([_for_each_value_head(probe, heads) for probe in probes]).astype(jnp.float32)
  key, (row, column) = _for_each_value_head(chunk.key, heads), np.indices((size, size))
  total = (stacked * key).sum(-1, keepdims=True) * np.eye(size, dtype=np.float32)
  for level in range((size - 1).bit_length()):
    factor = _decay_over(spans_to_cut(row, column, level).astype(np.float32), chunk)
    keys = jnp.broadcast_to(key * factor, stacked.shape)
    products = precision.matmul_in(dtype, stacked * factor, keys.mT)
    total += jnp.where(is_across_cut(row, column, level), products, 0)
  return list(total)


def is_across_cut(row: Any, column: Any, level: Any) -> Any:
  """Whether the two tokens are the later and the earlier half of one block of 2^(level + 1)."""
  return ((row ^ column) >> level == 1) & (column < row)


def spans_to_cut(row: Any, column: Any, level: Any) -> Any:
  """Whether token `column` decays what passes between token `row` and the middle of its block."""
  is_in_first_half = (row >> level) & 1 == 0
  return ((row ^ column) >> level == 0) & (is_in_first_half ^ (column <= row))


def _for_each_value_head(x: Array, heads: int) -> Array:
  """[..., G, C, K] to [..., H, C, K]. On a CPU, `jnp.repeat` has a slow gradient."""
  copies = jnp.stack([x] * (heads // x.shape[-3]), axis=-3)
  return copies.reshape(*x.shape[:-3], heads, *x.shape[-2:])


def _solve(matrix: Array, right: Array, dtype: jnp.dtype) -> Array:
  """x such that x + L x = right, where L is the part of `matrix` [..., C, C] below its diagonal."""
  lower, matmul = jnp.tril(matrix, -1), functools.partial(precision.matmul_in, dtype)
  inverse = _invert(jax.lax.stop_gradient(lower), dtype)
  inverse = checkpoint_name(inverse.astype(dtype), 'inverse')
  return jax.lax.custom_linear_solve(
    lambda x: x + matmul(lower, x),
    right,
    solve=lambda _, b: matmul(inverse, b),
    transpose_solve=lambda _, b: matmul(inverse.mT, b),
  )


def _invert(lower: Array, dtype: jnp.dtype) -> Array:
  """(I + L)⁻¹, built from the inverses of ever larger blocks on the diagonal.

  A Neumann series would take as many matmuls, but blows up when keys repeat. LAPACK's solver starts
  threads that fight XLA's for the cores.
  """
  size = lower.shape[-1]
  # If the highest set bit of i ^ j is bit k, the smallest diagonal block that holds entry (i, j)
  # has size 2^(k + 1).
  differing_bits = jnp.arange(size)[:, None] ^ jnp.arange(size)
  enough = _EXACT if dtype == jnp.float32 else jax.lax.Precision.HIGH
  matmul = functools.partial(precision.precise_matmul, dtype=dtype, precision=enough)

  def join_blocks(level: Array, inverse: Array) -> Array:
    between = jnp.where(differing_bits >> level == 1, lower, 0)
    return inverse - matmul(matmul(inverse, between), inverse)

  pairs = jnp.eye(size) - jnp.where(differing_bits == 1, lower, 0)
  return jax.lax.fori_loop(1, (size - 1).bit_length(), join_blocks, pairs)
