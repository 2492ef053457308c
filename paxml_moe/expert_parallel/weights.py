"""All-gathers a device's experts from their FSDP shards, and handles tensor parallelism."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from paxml_moe import sharding
from paxml_moe.kernels.expert_mlp.params import Bank, Rows, Transposed, WrappedRows, is_standard
from paxml_moe.sharding import Stored
from paxml_moe.sharding.axes import mesh_size
from paxml_moe.sharding.storage import map_weights

# The fewest FSDP shards for which `gathered` does an all-to-all before its all-gather. Among n
# devices, the all-to-all adds 1 / n to the traffic.
FEWEST_TO_REGROUP = 16


def for_this_device(bank: Bank) -> Bank:
  """Inside `per_shard`: the experts, gathered.

  Under tensor parallelism a device has a slice of the hidden width F. Its result is then one term
  of a sum over those devices.
  """
  bank = map_weights(gathered, bank)
  if sharding.num_shards('mlp') == 1:
    return bank
  if not is_standard(bank):
    return _TensorParallelBank(bank)
  if not bank.biases:
    return bank  # The down projection is linear, so the shards' outputs just add up.
  *inner, last = bank.biases
  return dataclasses.replace(bank, biases=(*inner, last.replace(value=_counted_once(last.value))))


def gathered(weight: Stored) -> Stored:
  """Inside `per_shard`: the weight with its FSDP shards joined, with as few copies as possible."""
  if not any(weight.fsdp_split):
    return weight
  unsharded = ((),) * len(weight.fsdp_split)
  (dim, names), *others = [(dim, names) for dim, names in enumerate(weight.fsdp_split) if names]
  devices = mesh_size(names)
  may_regroup = weight.value.ndim > 2 and not others
  if may_regroup and devices >= FEWEST_TO_REGROUP and len(weight.value) % devices == 0:
    # An all-gather along any axis but the first costs a copy of its result. So an all-to-all first
    # reshards the weight by expert, and the all-gather runs along that first axis.
    few = jax.lax.all_to_all(weight.value, names, split_axis=0, concat_axis=dim, tiled=True)
    return weight.replace(value=jax.lax.all_gather(few, names, tiled=True), fsdp_split=unsharded)
  if (dim, weight.axes[-1]) == (2, 'embed'):
    # To gather along the last axis, a TPU transposes the unsharded weight. Transposing the shard
    # first is cheaper.
    first, second, third = weight.fsdp_split
    shard = weight.replace(value=weight.value.mT, fsdp_split=(first, third, second))
    return Transposed(shard.gather(), weight.split, unsharded, weight.axes, weight.name)
  return weight.replace(value=weight.gather(), fsdp_split=unsharded)


@struct.dataclass
class _TensorParallelBank:
  """Wraps custom experts, which may apply a nonlinearity to a product that contracts over F.

  Under tensor parallelism such a product is a partial sum, so it is all-reduced first.
  """

  bank: Any

  @property
  def shape(self) -> tuple[int, ...]:
    return self.bank.shape

  def __call__(self, rows: Rows, x: jax.Array) -> jax.Array:
    return self.bank(_TensorParallelRows(rows), x)


class _TensorParallelRows(WrappedRows):
  def matmul(self, x: jax.Array, *matrices: Stored) -> list[jax.Array]:
    products, split = self.rows.matmul(x, *matrices), sharding.mesh_axes(matrices[0].axes[1])
    return [jax.lax.psum(product, split) for product in products] if split else products

  def output(self, hidden: jax.Array, matrices: Stored) -> jax.Array:
    y = self.rows.output(hidden, matrices)
    return y if matrices.axes[1] == 'mlp' else _counted_once(y)

  def output_bias(self, vectors: Stored) -> jax.Array:
    return _counted_once(self.rows.output_bias(vectors))


def _counted_once(replicated: jax.Array) -> jax.Array:
  """Zeroes a replicated output on all tensor-parallel shards but the first, to sum it once."""
  return jnp.where(sharding.shard_index('mlp') == 0, replicated, 0)
