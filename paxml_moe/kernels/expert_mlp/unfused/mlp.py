"""Runs any `Bank` of experts on a buffer of rows that is sorted by expert."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels import op_spec
from paxml_moe.kernels.derivatives import with_transpose
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.params import Bank, Tokens, Transposed, is_standard, named
from paxml_moe.kernels.expert_mlp.routing import SortPlan, take
from paxml_moe.kernels.expert_mlp.unfused.matmul import grouped_matmul
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.sharding import Stored

_OTHER_SIZES = op_spec.XlaOnlySpec("experts' matrices of other sizes", op_spec.XLA_FALLBACK)
_VECTORS = op_spec.XlaOnlySpec("experts' biases", 'XLA, between the grouped matmuls')


@dataclasses.dataclass(frozen=True)
class Sorter:
  """Takes tokens to a sorted buffer and back. Each way is the gradient of the other.

  Attributes:
    kernels: The `code` of the implementation that `ExpertsSpec` chose.
    capacity: The most (token, expert) pairs that the buffer must hold.
    width: The model width D.
    three_d: Whether the tokens are in the 3D layout. The buffer is too if the kernels need that.
    gradient_dtype: The fp8 dtype in which the gradient of `combine`'s result will arrive, if any.
  """

  kernels: Kernels
  capacity: int
  width: int
  three_d: bool
  gradient_dtype: str | None = None

  def _to_rows(self, x: Tokens, plan: SortPlan) -> Array:
    three_d = self.three_d or self.kernels.needs_3d
    convert = functools.partial(layout.convert, width=self.width, three_d=three_d)
    fp8 = x.fp8 and (convert(x.fp8[0]), x.fp8[1])
    return self.kernels.gather(Tokens(convert(x.values), fp8), plan)

  def _to_tokens(self, rows: Array, plan: SortPlan, fp8_dtype: str | None = None) -> Tokens:
    sums = layout.convert(self.kernels.combine(rows, plan), self.width, self.three_d)
    return Tokens.expecting_gradient(sums, fp8_dtype)

  def sort(self, x: Tokens, plan: SortPlan) -> Array:
    """Tokens [N, ...] to rows [R, ...], sorted by expert."""
    return with_transpose(Sorter._to_rows, Sorter._to_tokens)(self, x, plan)

  def combine(self, rows: Array, plan: SortPlan) -> Tokens:
    """Rows [R, ...] to the sum of each token's rows, [N, ...]."""
    to_tokens = functools.partial(Sorter._to_tokens, fp8_dtype=self.gradient_dtype)
    return with_transpose(to_tokens, Sorter._to_rows)(self, rows, plan)


def run(sorter: Sorter, x: Tokens, weights: Array, plan: SortPlan, bank: Bank) -> Tokens:
  """`expert_mlp`, for the router's `weights` [N, K]. JAX differentiates the bank's maths."""
  tokens = sorter.sort(x, plan)
  rows = SortedRows(sorter.kernels, plan, plan.per_row(weights), tokens.shape[1:], bank)
  return sorter.combine(bank(rows, tokens), plan)


@dataclasses.dataclass(frozen=True)
class SortedRows:
  """`Rows` as [R, ...].

  Attributes:
    weights: The routing weights, [R].
    token_shape: The shape of one token or output: (D,), or (D / 128, 128) in the 3D layout.
    bank: The experts. `kernels` were chosen and verified for their D × F matrices only.
  """

  kernels: Kernels
  plan: SortPlan
  weights: Array
  token_shape: layout.RowShape
  bank: Bank

  def matmul(self, x: Array, *matrices: Stored) -> list[Array]:
    width = matrices[0].shape[1 if isinstance(matrices[0], Transposed) else 2]
    return list(map(named, self._multiply(x, matrices, (width,)), matrices))

  def look_up(self, vectors: Stored) -> Array:
    self._report(_VECTORS)
    plan, table = self.plan, vectors.value
    has_token = plan.has_token.reshape(-1, plan.tile, 1)
    # One vector per tile, upcast so that its gradient is summed over the tile's rows in float32.
    of_tiles = take(table.astype(jnp.float32), plan.tile_group)[:, None]
    return jnp.where(has_token, of_tiles, 0).astype(table.dtype).reshape(-1, table.shape[-1])

  def weigh(self, hidden: Array) -> Array:
    return (hidden * self.weights[:, None]).astype(hidden.dtype)

  def output(self, hidden: Array, matrices: Stored) -> Array:
    return self._multiply(hidden, [matrices], self.token_shape)[0]

  def output_bias(self, vectors: Stored) -> Array:
    return layout.unflatten(self.weigh(self.look_up(vectors)), self.token_shape)

  def _multiply(self, x: Array, matrices: Sequence[Stored], shape: layout.RowShape) -> list[Array]:
    kernels, transposed = self._kernels_for(matrices[0]), isinstance(matrices[0], Transposed)
    values = [[weight.value for weight in matrices]]
    stacks = kernels.stacks_for(matrices)
    return grouped_matmul(kernels, [x], values, self.plan, shape, transposed, stacks and [stacks])

  def _kernels_for(self, matrices: Stored) -> Kernels:
    if set(matrices.shape[1:]) == set(self.bank.shape[1:]):
      return self.kernels
    self._report(_OTHER_SIZES)
    return Kernels(self.kernels.row_tile, quantizer=self.kernels.quantizer)

  def _report(self, spec: op_spec.OpSpec) -> None:
    """Logs an XLA fallback that a custom bank hits. `ExpertsSpec` logs the standard experts'."""
    if not is_standard(self.bank):
      op_spec.select(spec)
