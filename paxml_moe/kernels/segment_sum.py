"""A gather of rows, and its gradient as a deterministic segment sum without a scatter-add.

To make a scatter-add deterministic, XLA's GPU back end sorts every element of the updates, and then
runs a prefix sum over them. Here only the ids are sorted, and matmuls do the adding.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from paxml_moe.kernels import backend, derivatives, precision

_BLOCK = 256


def _take(rows: jax.Array, index: jax.Array) -> jax.Array:
  """rows[index] of rows [N, D], with zeros for an index past the end."""
  return rows.at[index].get(mode='fill', fill_value=0)


def _gather_gradient(rows: jax.Array, index: jax.Array, grad: jax.Array) -> jax.Array:
  return segment_sum(grad.reshape(index.size, -1), index.reshape(-1), len(rows))


_take_on_gpu = derivatives.with_gradients(_take, _gather_gradient)
_take_with_float32_gradient = jax.custom_jvp(_take)
_take_with_float32_gradient.defjvps(
  lambda tangent, found, _, index: _take(tangent.astype('float32'), index).astype(found.dtype), None
)


def gather_rows(rows: jax.Array, index: jax.Array, few_repeats: bool = False) -> jax.Array:
  """rows[index] of rows [N, D], with zeros for an index past the end.

  The gradient of a repeated row is summed in float32, and on a GPU by `segment_sum`. Pass
  `few_repeats` if all indices are in range and few repeat: a CPU or TPU then just indexes.
  """
  if backend.current().name == 'gpu':
    return _take_on_gpu(rows, index)
  return rows[index] if few_repeats else _take_with_float32_gradient(rows, index)


def segment_sum(values: jax.Array, ids: jax.Array, num_segments: int) -> jax.Array:
  """[num_segments, D]: the sum of the rows of `values` [N, D] that have each id of `ids` [N].

  It adds in float32, and rounds once. Rows whose id is `num_segments` are dropped. The result is a
  gather from N rows, which XLA can fuse into its reader. It is linear in `values`.
  """
  block = min(_BLOCK, len(ids))
  ids = jnp.pad(ids, (0, -len(ids) % block), constant_values=num_segments)
  positions = jnp.arange(len(ids))
  ids, order = jax.lax.sort_key_val(ids, positions)
  blocks = ids.reshape(-1, block)
  rows = _take(values, order.reshape(blocks.shape))

  # `rows` is sorted by id and cut into blocks. Within a block, each row gets the sum for its id.
  is_same = blocks[:, :, None] == blocks[:, None, :]
  sums = _masked_sums(is_same, rows, values.dtype)
  # A block's first id may continue from earlier blocks, so add their sums for that id.
  is_carried = jnp.tril(blocks[:, :1] == blocks[:, -1], -1)
  carried = _masked_sums(is_carried, sums[:, -1], values.dtype)
  sums += jnp.where((blocks == blocks[:, :1])[..., None], carried[:, None], 0)
  sums = sums.astype(rows.dtype).reshape(len(ids), -1)

  # Each id's last row now holds its total. Other rows are scattered out of bounds, and so dropped.
  is_last = ids != jnp.append(ids[1:], num_segments)
  targets = jnp.where(is_last, ids, num_segments + positions)
  last = (
    jnp.full(num_segments, len(ids)).at[targets].set(positions, mode='drop', unique_indices=True)
  )
  return _take(sums, last)


def _masked_sums(mask: jax.Array, rows: jax.Array, dtype: DTypeLike) -> jax.Array:
  """mask @ rows in float32, and precise enough to be rounded to `dtype`."""
  if dtype == jnp.bfloat16:
    return precision.matmul_by_parts(mask.astype(dtype), rows, precision=precision.TRANSPOSABLE)
  return jnp.matmul(mask.astype(jnp.float32), rows.astype(jnp.float32), precision='highest')
