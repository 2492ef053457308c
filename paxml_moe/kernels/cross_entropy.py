"""Fused linear cross-entropy: the loss and its gradient from one pass over chunks of tokens.

Each token's weight in the loss must be known in advance. A chunk's logits then give their own
gradient at once, for three matmuls in all. `Readout.logprobs` accepts any cotangent, but needs a
fourth to recompute the logits. In exchange, a device here holds its vocabulary shard of the output
table without FSDP sharding, and that shard's gradient.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe import sharding
from paxml_moe.context import HIDDEN_AXES, TOKEN_AXES
from paxml_moe.hardware import chips
from paxml_moe.kernels import backend, precision
from paxml_moe.kernels.vocabulary import LANES, Readout, local_ids
from paxml_moe.sharding import ops, storage
from paxml_moe.sharding.axes import as_spec, split_by

# The default number of logits in a chunk. Each chunk reads and writes the table's float32 gradient,
# and on a GPU it takes a matmul of a few thousand tokens to hide that traffic. TPUs have no entry,
# because they use `Readout.logprobs` instead.
MAX_LOGITS = {'gpu': 2**29, 'cpu': 2**25}
_LARGE_GPU_BYTES = 2**36
_MIN_CHUNK = 8
_LOWEST = float(jnp.finfo(jnp.float32).min)


class Targets(NamedTuple):
  """The loss sum(z_weights * logsumexp(logits) ** 2 - weights * log p(labels)). Each is [B, T]."""

  labels: Array
  weights: Array
  z_weights: Array


def default_max_logits(platform: str, chip: chips.Chip | None) -> int:
  """`MAX_LOGITS`, but a quarter of it on a GPU that is small, or may be. A logit takes 6 bytes."""
  is_small = platform == 'gpu' and (chip is None or chip.hbm_bytes < _LARGE_GPU_BYTES)
  return MAX_LOGITS[platform] // (4 if is_small else 1)


def scores_and_gradient(readout: Readout, targets: Targets) -> tuple[tuple[Array, Array], Readout]:
  """`readout.logprobs_and_normalizer`, and the loss's gradient by each array of the readout.

  There is no custom derivative here: both results can be differentiated as plain JAX.
  """
  # A subclass of `Readout`, or one with temperatures or trained rows, takes the unfused path.
  if type(readout) is not Readout or readout.temperatures is not None or readout.deltas:
    scores, pullback = jax.vjp(lambda head: head.logprobs_and_normalizer(targets.labels), readout)
    return scores, pullback((-targets.weights, 2 * targets.z_weights * scores[1]))[0]
  out_axes: list[Any] = [TOKEN_AXES, TOKEN_AXES, HIDDEN_AXES, as_spec(readout.table.split)]
  local = functools.partial(_on_one_device, token_mesh_axes=sum(split_by(TOKEN_AXES), ()))
  with jax.named_scope('cross_entropy'):
    run = sharding.per_shard(local, (HIDDEN_AXES, TOKEN_AXES), out_axes)
    logprobs, normalizer, d_hidden, d_table = run(readout, targets)
  gradient = dataclasses.replace(
    readout, hidden=d_hidden, table=readout.table.replace(value=d_table)
  )
  return (logprobs, normalizer), jax.tree.map(ops.sharded_like, gradient, readout)


def _on_one_device(
  readout: Readout, targets: Targets, token_mesh_axes: tuple[str, ...]
) -> tuple[Array, Array, Array, Array]:
  hidden, stored = readout.hidden, readout.table
  table, count = stored.gather(), targets.labels.size
  target = backend.current()
  if is_gpu := target.name == 'gpu':  # cuBLAS is slow unless the vocabulary size is aligned.
    table = jnp.pad(table, ((0, -len(table) % LANES), (0, 0)))
  targets = targets._replace(labels=local_ids(targets.labels, stored))
  tokens = hidden.reshape(count, -1), jax.tree.map(jnp.ravel, targets)

  def add_chunk(d_table: Array, chunk: tuple[Array, Targets]) -> tuple[Array, tuple[Array, ...]]:
    *per_token, term = _chunk(readout, table, *chunk)
    return d_table + term, tuple(per_token)

  max_logits = readout.max_logits or default_max_logits(
    target.name, chips.of_kind(target.device_kind)
  )
  size = _chunk_size(count, max_logits // len(table))
  # The first chunk takes the remainder and initializes the table's gradient, so no tokens are
  # padded and no accumulator is zeroed.
  first = (count - 1) % size + 1
  *per_token, d_table = _chunk(readout, table, *jax.tree.map(lambda x: x[:first], tokens))
  if first < count:
    rest = jax.tree.map(lambda x: x[first:].reshape(-1, size, *x.shape[1:]), tokens)
    # The barrier keeps the logits of the first two chunks from being in memory together.
    rest, per_token = jax.lax.optimization_barrier((rest, per_token))
    d_table, stacked = jax.lax.scan(add_chunk, d_table, rest)
    pairs = zip(per_token, stacked, strict=True)
    per_token = [jnp.concatenate([head, jax.lax.collapse(tail, 0, 2)]) for head, tail in pairs]

  logprobs, normalizer, d_hidden = per_token
  d_hidden = jax.lax.psum(d_hidden, sharding.mesh_axes('vocab'))
  d_table = d_table[: stored.shape[0]] if is_gpu else jax.lax.optimization_barrier(d_table).T
  return (
    logprobs.reshape(hidden.shape[:2]),
    normalizer.reshape(hidden.shape[:2]),
    d_hidden.reshape(hidden.shape),
    storage.scatter(d_table.astype(table.dtype), stored.fsdp_split, token_mesh_axes),
  )


def _chunk_size(count: int, limit: int) -> int:
  """All `count` tokens if that is at most `limit`. Otherwise a power of two, to fill GEMM tiles."""
  return count if count <= limit else 2 ** (max(limit, _MIN_CHUNK).bit_length() - 1)


def _chunk(
  readout: Readout, table: Array, hidden: Array, targets: Targets
) -> tuple[Array, Array, Array, Array]:
  """For hidden [n, D]: log p(labels) [n], the log-sum-exp [n], and both gradients.

  The hidden states' gradient is [n, D]. The table's is float32: [v, D] on a GPU, [D, v] on a CPU. A
  GPU reads the logits twice: for their log-sum-exp, and for their gradient.
  """
  labels, weights, z_weights = targets
  products, ids = precision.einsum('nd,vd->nv', hidden, table), jnp.arange(len(table))
  logits, pullback = jax.vjp(readout.logits_from, products)
  logits = jnp.where(ids < readout.table.shape[0], logits, _LOWEST)
  chosen = jnp.take_along_axis(products, jnp.maximum(labels, 0)[:, None], 1)
  chosen = jnp.where(labels >= 0, readout.logits_from(chosen)[:, 0], 0)
  is_gpu = backend.current().name == 'gpu'
  normalizer = _online_logsumexp(logits) if is_gpu else jax.nn.logsumexp(logits, 1)
  if names := sharding.mesh_axes('vocab'):
    chosen = jax.lax.psum(chosen, names)
    normalizer = jax.nn.logsumexp(jax.lax.all_gather(normalizer, names), 0)

  d_normalizer = weights + 2 * z_weights * normalizer
  d_logits = d_normalizer[:, None] * jnp.exp(logits - normalizer[:, None])
  d_logits -= jnp.where(ids == labels[:, None], weights[:, None], 0)
  d_products = pullback(d_logits)[0].astype(hidden.dtype if is_gpu else jnp.float32)
  d_hidden = precision.einsum('nv,vd->nd', d_products, table).astype(hidden.dtype)
  if is_gpu:
    d_table = precision.einsum('nv,nd->vd', d_products, hidden)
  else:  # On a CPU a transposed left operand is slow, so copy hidden.T, not the larger logits.
    d_table = precision.einsum('dn,nv->dv', jax.lax.optimization_barrier(hidden.T), d_products)
  return chosen - normalizer, normalizer, d_hidden, d_table


@jax.custom_jvp
def _online_logsumexp(logits: Array) -> Array:
  """Row-wise log-sum-exp of [n, v]. As in flash attention, one pass finds the max and the sum."""

  def merge(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
    (left_max, left_sum), (right_max, right_sum) = left, right
    ratio = jnp.exp(-jnp.abs(left_max - right_max))
    total = jnp.where(
      left_max > right_max, left_sum + ratio * right_sum, right_sum + ratio * left_sum
    )
    return jnp.maximum(left_max, right_max), total

  top, total = jax.lax.reduce((logits, jnp.ones_like(logits)), (_LOWEST, 0.0), merge, (1,))
  return top + jnp.log(total)


_online_logsumexp.defjvps(
  lambda tangent, result, logits: (tangent * jnp.exp(logits - result[:, None])).sum(1)
)
