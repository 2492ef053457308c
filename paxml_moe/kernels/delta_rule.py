"""The gated delta rule as a scan over chunks, with all the tokens of a chunk in parallel.

Each value head has a state S [K, V]. A token decays it, writes its correction
u = beta * (value - Sᵀ key) as S += key uᵀ, and then reads Sᵀ query. Within a chunk the corrections
depend on each other through a triangular system, which matmuls solve for all of them at once.

Shapes: B sequences, N chunks of C tokens, G key heads of width K, and H value heads of width V.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES
from paxml_moe.kernels import backend, op_spec, precision

FORGET = -1e4  # A log decay that erases the state. Unlike -inf, it keeps sums finite.
STATE_AXES = ('batch', 'heads', None, None)

_KEY_AXES = (*TOKEN_AXES, 'kv_heads')
_VALUE_AXES = (*TOKEN_AXES, 'heads')
_EXACT = jax.lax.Precision.HIGHEST  # By default, accelerators round float32 matmul operands.


@dataclasses.dataclass(frozen=True)
class _DeltaRuleSpec(op_spec.OpSpec):
  heads: int
  key_dims: int
  value_dims: int
  chunk_size: int

  def implementation(self, target: backend.Backend) -> op_spec.Implementation:
    note = 'the shards of a sequence run in parallel, and exchange one state transition each'
    return op_spec.XlaOnlySpec('delta rule', 'XLA, in chunks', None, note).implementation(target)

  def scratch_bytes(self, target: backend.Backend) -> float:
    state = self.key_dims * self.value_dims / self.chunk_size
    if target.name != 'gpu':
      return self.heads * (4 * state + 2 * self.chunk_size)
    # 18 and 27 were fitted to the memory of a compiled GPU step, which runs all chunks at once.
    return self.heads * (18 * state + 27 * (self.key_dims + self.value_dims + self.chunk_size))


def delta_rule(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  beta: jax.Array,
  log_decay: jax.Array,
  state: jax.Array,
  chunk_size: int,
) -> tuple[jax.Array, jax.Array]:
  """Runs the recurrence over T tokens. Matmuls are in the dtype of `value`, and sum in float32.

  Args:
    query: [B, T, G, K], already scaled.
    key: [B, T, G, K], of unit length.
    value: [B, T, H, V], where G divides H.
    beta: [B, T, H] float32, the strength of each write.
    log_decay: [B, T, H] float32, from `FORGET` to 0.
    state: [B, H, K, V] float32, before the first token.
    chunk_size: The tokens that are processed in parallel. It affects only rounding.

  Returns:
    What each token reads, [B, T, H, V], and the state after the last.
  """
  op_spec.select(_DeltaRuleSpec(value.shape[2], key.shape[3], value.shape[3], chunk_size))
  group_size = value.shape[2] // key.shape[2]

  def local(*arrays: jax.Array) -> tuple[jax.Array, ...]:
    query, key, value, beta, log_decay, state = arrays
    heads = value.shape[2]
    if key.shape[2] * group_size != heads:  # The mesh splits value heads, but not key heads.
      key_heads = (sharding.shard_index('heads') * heads + jnp.arange(heads)) // group_size
      query, key = query[:, :, key_heads], key[:, :, key_heads]
    scan = _scan_across_shards if sharding.mesh_axes('length') else _scan
    if value.shape[1] == 1 and not sharding.mesh_axes('length'):
      return _step((query, key, value, beta, log_decay), state)
    return scan((query, key, value, beta, log_decay), state, chunk_size)

  in_axes = (_KEY_AXES, _KEY_AXES, _VALUE_AXES, _VALUE_AXES, _VALUE_AXES, STATE_AXES)
  return sharding.per_shard(local, in_axes, [_VALUE_AXES, STATE_AXES])(
    query, key, value, beta, log_decay, state
  )


def _step(tokens: Any, state: jax.Array) -> tuple[jax.Array, jax.Array]:
  """The recurrence for one token. It reads the state once, and then rewrites it in place."""
  query, key, value, beta, log_decay = (x[:, 0].astype(jnp.float32) for x in tokens)
  query, key = (jnp.repeat(x, value.shape[1] // x.shape[1], 1) for x in (query, key))
  decay = jnp.exp(log_decay)[..., None]
  both = _matmul(jnp.stack([query, key], -2), state, jnp.dtype(jnp.float32))
  query_read, key_read = decay * both[..., 0, :], decay * both[..., 1, :]
  correction = beta[..., None] * (value - key_read)
  reads = query_read + (query * key).sum(-1, keepdims=True) * correction
  state = decay[..., None] * state + key[..., None] * correction[..., None, :]
  return reads[:, None].astype(tokens[2].dtype), state


def _scan_across_shards(tokens: Any, state: jax.Array, chunk_size: int) -> tuple[jax.Array, ...]:
  """`_scan` under context parallelism, without waiting for the previous shard's final state.

  A shard's outputs and final state are affine in its initial state. To find the linear part, the
  scan gets K extra value channels, whose state starts as the identity and whose values are zero.
  The shards then all-gather these affine maps, and each composes those that come before it.
  """
  (query, key, value, *gates), (key_dims, value_dims) = tokens, state.shape[-2:]
  probe = jnp.eye(key_dims, value_dims + key_dims, value_dims)
  probe = jnp.broadcast_to(probe, (*state.shape[:2], *probe.shape))
  widened = jnp.pad(value, [(0, 0)] * 3 + [(0, key_dims)])
  reads, transition = _scan((query, key, widened, *gates), probe, chunk_size)

  def apply_shard(state: jax.Array, transition: jax.Array) -> tuple[jax.Array, jax.Array]:
    written, kept = jnp.split(transition, [value_dims], axis=-1)
    return written + precision.precise_matmul(kept, state, value.dtype, _EXACT), state

  transitions = jax.lax.all_gather(transition, sharding.mesh_axes('length'))
  state, entering = jax.lax.scan(apply_shard, state, transitions)
  own, inherited = jnp.split(reads, [value_dims], axis=-1)
  entered = entering[sharding.shard_index('length')]
  reads = own + _matmul(inherited.swapaxes(1, 2), entered, value.dtype).swapaxes(1, 2)
  return reads.astype(value.dtype), state


@functools.partial(jax.jit, static_argnames='chunk_size')  # Identical layers share one trace.
def _scan(tokens: Any, state: jax.Array, chunk_size: int) -> tuple[jax.Array, jax.Array]:
  """`delta_rule` on one device. `tokens` are its first five arguments."""
  batch, length, *head_shape = tokens[2].shape
  size = min(chunk_size, length)

  def in_chunks(x: jax.Array) -> jax.Array:
    """[B, T, heads, ...] to [N, B, heads, C, ...]. Padding tokens leave the state unchanged."""
    x = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
    return jnp.moveaxis(x.reshape(batch, -1, size, *x.shape[2:]), (1, 2), (0, 3))

  chunks = tuple(map(in_chunks, tokens))
  if backend.current().name == 'gpu':
    state, reads = _process_all_chunks(state, chunks)
  else:
    state, reads = jax.lax.scan(_process_chunk, state, chunks)
  reads = jnp.moveaxis(reads, (0, 3), (1, 2)).reshape(batch, -1, *head_shape)
  return reads[:, :length], state


# The backward pass saves each chunk's state and triangular inverse, and recomputes the rest.
@functools.partial(
  jax.checkpoint, prevent_cse=False, policy=jax.checkpoint_policies.save_only_these_names('inverse')
)
def _process_chunk(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
  """The state [B, H, K, V] after one chunk, and what its tokens read, [B, H, C, V]."""
  query, key, value, beta, log_decay = chunk
  matmul = functools.partial(_matmul, dtype=value.dtype)
  query, key = (_for_each_value_head(x, value.shape[1]) for x in (query, key))
  decay, from_start = _decays(log_decay, value.dtype)

  probes = jnp.concatenate([query, key], axis=2)
  query_read, key_read = jnp.split(matmul(probes, state), 2, axis=2)
  query_overlap, key_overlap = jnp.split(matmul(probes, key.mT), 2, axis=2)
  error = beta[..., None] * (value - from_start * key_read)
  corrections = _solve(beta[..., None] * decay * key_overlap, error, value.dtype)
  reads = from_start * query_read + matmul(decay * query_overlap, corrections)
  written = matmul(key.mT * decay[..., -1:, :], corrections)
  return from_start[..., -1:, :] * state + written, reads.astype(value.dtype)


def _process_all_chunks(state: jax.Array, chunks: Any) -> tuple[jax.Array, jax.Array]:
  """A scan of `_process_chunk`, with the work that needs no state batched over all chunks.

  That takes more memory, but leaves only two matmuls in the loop. It suits a GPU, where each kernel
  launch is costly.
  """
  query, key, value, beta, log_decay = chunks
  dtype = value.dtype
  matmul = functools.partial(_matmul, dtype=dtype)
  query, key = (_for_each_value_head(x, value.shape[-3]) for x in (query, key))
  decay, from_start = _decays(log_decay, dtype)

  # The values that a chunk's tokens write to the state are affine in the state at the chunk's
  # start: `corrections = own - erasers @ state`. Neither `own` nor `erasers` needs that state.
  targets = beta[..., None] * jnp.concatenate([value, from_start * key], axis=-1)
  solved = _solve(beta[..., None] * decay * matmul(key, key.mT), targets, dtype)
  own, erasers = jnp.split(solved, [value.shape[-1]], axis=-1)
  writers = key.mT * decay[..., -1:, :]

  def advance(state: jax.Array, chunk: Any) -> tuple[jax.Array, Any]:
    own, erasers, writers, kept = chunk
    corrections = (own - matmul(erasers, state)).astype(dtype)
    return kept * state + matmul(writers, corrections), (state.astype(dtype), corrections)

  inputs = (own, erasers.astype(dtype), writers.astype(dtype), from_start[..., -1:, :])
  state, (entering, corrections) = jax.lax.scan(advance, state, inputs)
  reads = from_start * matmul(query, entering) + matmul(decay * matmul(query, key.mT), corrections)
  return state, reads.astype(dtype)


def _for_each_value_head(x: jax.Array, heads: int) -> jax.Array:
  """[..., G, C, K] to [..., H, C, K]. On a CPU, `jnp.repeat` has a slow gradient."""
  copies = jnp.stack([x] * (heads // x.shape[-3]), axis=-3)
  return copies.reshape(*x.shape[:-3], heads, *x.shape[-2:])


def _decays(log_decay: jax.Array, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
  """The decay from token s to token t, [..., C, C], and from the chunk's start, [..., C, 1].

  The log decays of each span s..t are summed directly. A difference of cumulative sums would lose a
  weak decay that follows a strong one, and leak one document's rounding error into the next.
  """
  lower = np.tri(log_decay.shape[-1], dtype=np.float32)
  up_to = log_decay[..., None, :] * lower
  spans = precision.precise_matmul(up_to, jnp.tril(lower, -1), dtype, _EXACT)
  return jnp.exp(spans) * lower, jnp.exp(up_to.sum(-1, keepdims=True))


def _solve(matrix: jax.Array, right: jax.Array, dtype: jnp.dtype) -> jax.Array:
  """x such that x + L x = right, where L is the part of `matrix` [..., C, C] below its diagonal."""
  lower = jnp.tril(matrix, -1)
  inverse = _invert(jax.lax.stop_gradient(lower), dtype)
  inverse = checkpoint_name(inverse.astype(dtype), 'inverse')
  return jax.lax.custom_linear_solve(
    lambda x: x + _matmul(lower, x, dtype),
    right,
    solve=lambda _, b: _matmul(inverse, b, dtype),
    transpose_solve=lambda _, b: _matmul(inverse.mT, b, dtype),
  )


def _invert(lower: jax.Array, dtype: jnp.dtype) -> jax.Array:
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

  def join_blocks(level: jax.Array, inverse: jax.Array) -> jax.Array:
    between = jnp.where(differing_bits >> level == 1, lower, 0)
    return inverse - matmul(matmul(inverse, between), inverse)

  pairs = jnp.eye(size) - jnp.where(differing_bits == 1, lower, 0)
  return jax.lax.fori_loop(1, (size - 1).bit_length(), join_blocks, pairs)


def _matmul(left: jax.Array, right: jax.Array, dtype: jnp.dtype) -> jax.Array:
  multiply = functools.partial(jnp.matmul, precision=_EXACT if dtype == jnp.float32 else None)
  return precision.product(multiply, left.astype(dtype), right.astype(dtype))
