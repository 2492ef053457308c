"""What experts can do with a buffer of rows that is sorted by expert, on one device."""

import dataclasses

import jax
import jax.numpy as jnp

from paxml_moe import sharding
from paxml_moe.kernels import paths
from paxml_moe.kernels.experts import layout
from paxml_moe.kernels.experts.matmul import grouped_matmul
from paxml_moe.kernels.experts.plain import Kernels
from paxml_moe.kernels.experts.plan import Plan, take
from paxml_moe.layers.moe.dispatch.gathering import Transposed, gathered
from paxml_moe.layers.moe.experts import named
from paxml_moe.sharding import Stored

_OTHER_SIZES = paths.OnlyPath("experts' matrices of other sizes", 'plain tiles')
_VECTORS = paths.OnlyPath("experts' biases", 'plain JAX, between the grouped matmuls')


@dataclasses.dataclass(frozen=True)
class SortedRows:
  """`Rows` as [R, ...]. An output is this device's term of a sum over the pieces of F.

  Attributes:
    weights: [R], the router's.
    token_shape: Of a row of tokens or of an output, which is flat or 3D.
    sides: D and this device's piece of F: the matrices that `kernels` were chosen and proved for.
  """

  kernels: Kernels
  plan: Plan
  weights: jax.Array
  token_shape: layout.RowShape
  sides: frozenset[int]

  def matmul(self, x: jax.Array, *matrices: Stored) -> list[jax.Array]:
    whole = list(map(gathered, matrices))
    products = self._multiply(x, whole, whole[0].shape[-1:])
    if split := sharding.mesh_axes(matrices[0].axes[1]):
      products = [jax.lax.psum(product, split) for product in products]
    return list(map(named, products, matrices))

  def look_up(self, vectors: Stored) -> jax.Array:
    paths.take(_VECTORS)
    plan, table = self.plan, vectors.gather()
    has_token = (plan.slot_of_row < plan.row_of_slot.size).reshape(-1, plan.tile, 1)
    # A vector for each tile, through float32, so that the gradient is a float32 sum over the tile.
    of_tiles = take(table.astype(jnp.float32), plan.tile_group)[:, None]
    return jnp.where(has_token, of_tiles, 0).astype(table.dtype).reshape(-1, table.shape[-1])

  def weigh(self, hidden: jax.Array) -> jax.Array:
    return (hidden * self.weights[:, None]).astype(hidden.dtype)

  def output(self, hidden: jax.Array, matrices: Stored) -> jax.Array:
    matrices = gathered(matrices)
    (y,) = self._multiply(hidden, [matrices], self.token_shape)
    return y if matrices.axes[1] == 'mlp' else _once(y)

  def output_bias(self, vectors: Stored) -> jax.Array:
    return _once(layout.unflatten(self.weigh(self.look_up(vectors)), self.token_shape))

  def _multiply(self, x: jax.Array, whole: list[Stored], shape: layout.RowShape) -> list[jax.Array]:
    kernels, transposed = self._kernels_for(whole[0]), isinstance(whole[0], Transposed)
    values = [[weight.value for weight in whole]]
    return grouped_matmul(kernels, [x], values, self.plan, shape, transposed)

  def _kernels_for(self, matrices: Stored) -> Kernels:
    if set(matrices.shape[1:]) == self.sides:
      return self.kernels
    paths.take(_OTHER_SIZES)
    own = self.kernels
    return Kernels(own.row_tile, own.has_ragged_exchange, rounding=own.rounding)


def _once(y: jax.Array) -> jax.Array:
  """For an output that every piece of F has whole."""
  return jnp.where(sharding.shard_index('mlp') == 0, y, 0)
