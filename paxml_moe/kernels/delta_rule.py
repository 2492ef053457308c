"""The gated delta rule as a scan over chunks, with all the tokens of a chunk in parallel.

Each value head has a state S [K, V]. A token decays it, writes its correction
u = beta * (value - Sᵀ key) as S += key uᵀ, and then reads Sᵀ query. Within a chunk the corrections
depend on each other through a triangular system that does not involve S, so all chunks invert
theirs at once, and the scan is left with a few matmuls.

Shapes: B rows, N chunks of C tokens, G key heads of width K, each with R value heads of width V.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.context import TOKEN_AXES

FORGET = -1e4  # A log decay that leaves exactly nothing of the state, yet keeps sums finite.
STATE_AXES = ('batch', 'heads', None, None)

_KEY_AXES = (*TOKEN_AXES, 'kv_heads')
_VALUE_AXES = (*TOKEN_AXES, 'heads')
_EXACT = jax.lax.Precision.HIGHEST  # Accelerators otherwise round float32 operands.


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
    value: [B, T, H, V], where H = G * R.
    beta: [B, T, H] float32, the strength of each write.
    log_decay: [B, T, H] float32, from `FORGET` to 0.
    state: [B, H, K, V] float32, before the first token.
    chunk_size: Changes the result by rounding only.

  Returns:
    What each token reads, [B, T, H, V], and the state after the last.
  """
  group_size = value.shape[2] // key.shape[2]

  def local(query: jax.Array, key: jax.Array, *rest: jax.Array) -> tuple[jax.Array, jax.Array]:
    heads = rest[0].shape[2]
    if key.shape[2] * group_size != heads:  # The mesh splits value heads, but not key heads.
      ours = (sharding.shard_index('heads') * heads + jnp.arange(heads)) // group_size
      query, key = query[:, :, ours], key[:, :, ours]
    scan = _scan_across_shards if sharding.mesh_axes('length') else _scan
    return scan(query, key, *rest, chunk_size=chunk_size)

  in_axes = (_KEY_AXES, _KEY_AXES, _VALUE_AXES, _VALUE_AXES, _VALUE_AXES, STATE_AXES)
  return sharding.per_shard(local, in_axes, [_VALUE_AXES, STATE_AXES])(
    query, key, value, beta, log_decay, state
  )


def _scan_across_shards(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  beta: jax.Array,
  log_decay: jax.Array,
  state: jax.Array,
  chunk_size: int,
) -> tuple[jax.Array, jax.Array]:
  """`_scan` on one piece of the length, without waiting for the state that enters it.

  All results are affine in that state. K more value channels, which start as the identity and are
  given zeros to write, find the linear part. Only one such map for each piece is exchanged.
  """
  key_dims, value_dims = state.shape[-2:]
  probe = jnp.eye(key_dims, value_dims + key_dims, value_dims)
  probe = jnp.broadcast_to(probe, (*state.shape[:2], *probe.shape))
  widened = jnp.pad(value, [(0, 0)] * 3 + [(0, key_dims)])
  reads, transition = _scan(query, key, widened, beta, log_decay, probe, chunk_size=chunk_size)

  def cross_piece(state: jax.Array, transition: jax.Array) -> tuple[jax.Array, jax.Array]:
    written, kept = jnp.split(transition, [value_dims], axis=-1)
    return written + jnp.matmul(kept, state, precision=_EXACT), state

  transitions = jax.lax.all_gather(transition, sharding.mesh_axes('length'))
  state, entering = jax.lax.scan(cross_piece, state, transitions)
  own, inherited = jnp.split(reads, [value_dims], axis=-1)
  entered = entering[sharding.shard_index('length')]
  reads = own + _einsum('bthk,bhkv->bthv', inherited, entered, value.dtype)
  return reads.astype(value.dtype), state


@functools.partial(jax.jit, static_argnames='chunk_size')  # Layers alike are traced once.
def _scan(
  query: jax.Array,
  key: jax.Array,
  value: jax.Array,
  beta: jax.Array,
  log_decay: jax.Array,
  state: jax.Array,
  chunk_size: int,
) -> tuple[jax.Array, jax.Array]:
  batch, length, groups, _ = key.shape
  size, dtype = min(chunk_size, length), value.dtype

  def in_chunks(x: jax.Array) -> jax.Array:
    """[B, T, heads, X] as [N, B, G, heads / G, C, X]. Added tokens neither write nor decay."""
    x = jnp.pad(x, [(0, 0), (0, -length % size), (0, 0), (0, 0)])
    x = x.reshape(batch, -1, size, groups, x.shape[2] // groups, x.shape[3])
    return x.transpose(1, 0, 3, 4, 2, 5)

  query, key, value = map(in_chunks, (query, key, value))
  beta, log_decay = (in_chunks(x[..., None])[..., 0] for x in (beta, log_decay))
  decay, from_start = _decays(log_decay)

  def overlap_with_keys(x: jax.Array) -> jax.Array:
    return decay * _einsum('...tk,...sk->...ts', x, key, dtype)

  solve = _invert_unit_lower(beta[..., :, None] * overlap_with_keys(key)) * beta[..., None, :]
  chunks = (query, key, value, solve.astype(dtype), overlap_with_keys(query).astype(dtype))
  grouped = state.reshape(batch, groups, -1, *state.shape[2:])
  grouped, reads = jax.lax.scan(_cross_chunk, grouped, (*chunks, from_start, decay[..., -1, :]))
  reads = reads.transpose(1, 0, 4, 2, 3, 5).reshape(batch, -1, state.shape[1], state.shape[3])
  return reads[:, :length], grouped.reshape(state.shape)


@functools.partial(jax.checkpoint, prevent_cse=False)  # Only the states are kept for the gradient.
def _cross_chunk(state: jax.Array, chunk: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
  query, key, value, solve, attention, from_start, to_end = chunk
  matmul = functools.partial(_einsum, '...ij,...jk->...ik', dtype=value.dtype)
  corrections = matmul(solve, value - matmul(key * from_start[..., None], state))
  reads = matmul(query * from_start[..., None], state) + matmul(attention, corrections)
  written = matmul((key * to_end[..., None]).mT, corrections)
  return state * from_start[..., -1, None, None] + written, reads.astype(value.dtype)


def _decays(log_decay: jax.Array) -> tuple[jax.Array, jax.Array]:
  """What is left at token t of token s's write, [..., C, C], and of the chunk's first state.

  Each span is summed by itself. A difference of running sums would lose a weak decay that follows
  a strong one, and would let one document's rounding into the next.
  """
  size = log_decay.shape[-1]
  token, last, first = jnp.ogrid[:size, :size, -1:size]
  in_span = ((first < token) & (token <= last)).astype(jnp.float32)
  decay = jnp.exp(jnp.tensordot(log_decay, in_span, axes=1, precision=_EXACT))
  return decay[..., 1:] * np.tri(size, dtype=np.float32), decay[..., 0]


@jax.custom_jvp
def _invert_unit_lower(matrix: jax.Array) -> jax.Array:
  """The inverse of I + the part of `matrix` [..., C, C] below its diagonal.

  By substitution: the power series would need only matmuls, but blows up when keys repeat.
  """
  identity = jnp.broadcast_to(jnp.eye(matrix.shape[-1]), matrix.shape)
  return jax.lax.linalg.triangular_solve(
    matrix, identity, left_side=True, lower=True, unit_diagonal=True
  )


@_invert_unit_lower.defjvp
def _differentiate_inverse(
  primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
  inverse = _invert_unit_lower(*primals)
  matmul = functools.partial(jnp.matmul, precision=_EXACT)
  return inverse, -matmul(matmul(inverse, jnp.tril(*tangents, -1)), inverse)


def _einsum(subscripts: str, left: jax.Array, right: jax.Array, dtype: jnp.dtype) -> jax.Array:
  return jnp.einsum(
    subscripts,
    left.astype(dtype),
    right.astype(dtype),
    precision=_EXACT if dtype == jnp.float32 else None,
    preferred_element_type=jnp.float32,
  )
