"""The four operations of the unfused back end, in XLA. Tuned kernels replace some of them.

A grouped matmul is a loop of batched matmuls, of tiles of rows with their experts' matrices.
`jax.lax.ragged_dot` is not used, because on CPUs and GPUs it multiplies every row by every expert.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from paxml_moe.kernels import backend
from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.layout import RowShape
from paxml_moe.kernels.expert_mlp.params import Tokens
from paxml_moe.kernels.expert_mlp.routing import SortPlan, sort_slots, take
from paxml_moe.kernels.quantization import Quantizer, result_dtype, sum_dtype
from paxml_moe.sharding.storage import InStack, Stored

# Expert weights as a block matrix: entry [i][j] maps input i to output j, for all G experts.
Blocks = list[list[Array]]

_MAX_GATHERED_ENTRIES = 2**26  # The most weight elements that one batched matmul gathers.


@dataclasses.dataclass(frozen=True)
class Kernels:
  """Sorts, multiplies and combines rows, which are flat or 3D. None of these has a gradient.

  Attributes:
    row_tile: The most rows in a tile. Small loads get smaller tiles.
    fill: The fraction of a buffer that balanced routing fills. Only cost estimates use it.
    quantizer: If set, `grouped_matmul` quantizes the operands with it.
  """

  row_tile: int
  fill: float = dataclasses.field(default=1.0, kw_only=True)
  quantizer: Quantizer | None = dataclasses.field(default=None, kw_only=True)

  min_group_tiles: ClassVar[int] = 0  # 1 if even an expert with no tokens needs a tile.
  takes_3d: ClassVar[bool] = False  # Whether token buffers may be [R, D / 128, 128].
  needs_3d: ClassVar[bool] = False
  sorted_at_once: ClassVar[int] = 2**31  # The most expert ids that `plan` sorts at once.
  runs_one_at_a_time: ClassVar[bool] = False  # Whether the device never overlaps two kernels.
  # If set, the loops over tiles of tokens multiply in float32 and stop at the last tile in use. An
  # accelerator would sync with the host at each step of such a dynamic loop, so it runs all tiles.
  for_cpu: ClassVar[bool] = False

  def tile_for(self, mean_rows: float) -> int:
    """The best tile size for groups of this mean size, before the cap of `row_tile`.

    Each tile costs a copy of its expert's matrix, and each group up to a tile of padding. Tiles of
    half the mean size keep the padding under half of the useful work.
    """
    return layout.round_up(math.ceil(mean_rows / 2), 8)

  def plan(self, ids: Array, groups: int, capacity: int) -> SortPlan:
    """Plans a buffer for `ids` [N, K], of which at most `capacity` name one of the groups."""
    tile = min(self.row_tile, self.tile_for(capacity / groups))
    sizes = {'capacity': capacity, 'tile': tile, 'min_tiles': self.min_group_tiles}
    plan = sort_slots(ids, groups=groups, **sizes, chunk=self.sorted_at_once)
    return plan.replace(fill=self.fill)

  def stacks_for(self, matrices: Sequence[Stored]) -> list[InStack]:
    """What `matmul` should read in place of these weights' values, if anything.

    Given quantized weights' stacks, it unpacks only a few experts at a time.
    """
    stacks = [matrix.in_stack for matrix in matrices if matrix.in_stack and matrix.is_quantized]
    return stacks if len(stacks) == len(matrices) and type(self).matmul is Kernels.matmul else []

  def gather(self, x: Tokens, plan: SortPlan) -> Array:
    """Sorts tokens [N, ...] into rows [R, ...]."""
    # Padding rows gather an appended row of zeros, which is cheaper than masking the result.
    tokens = jnp.concatenate([x.values, jnp.zeros_like(x.values[:1])])
    return tokens.at[plan.token_of_row].get(mode='promise_in_bounds')

  def combine(self, rows: Array, plan: SortPlan) -> Array:
    """Sums each token's rows: [R, ...] to [N, ...]."""
    # Add the K terms one by one: on a CPU, a threaded reduction over so short an axis is slower.
    terms = (take(rows, choice).astype(jnp.float32) for choice in plan.row_of_slot)
    return functools.reduce(jnp.add, terms).astype(rows.dtype)

  @jax.jit(static_argnames=('self', 'row_shape', 'transposed'))  # Identical layers share one trace.
  def matmul(
    self, xs: list[Array], weights: Blocks, plan: SortPlan, row_shape: RowShape, transposed: bool
  ) -> list[Array]:
    """A grouped block matmul: result j [R, *row_shape] is the sum of xs[i] @ weights[i][j].

    Each weight is [G, in, out], or [G, out, in] if `transposed`. A row uses its group's matrix.
    """

    def step(tiles: _Tiles, outs: list[Array]) -> list[Array]:
      def product(x: Array, weight: Array | InStack) -> Array:
        matrices = tiles.matrices_of(weight)
        matrices = matrices.mT if transposed else matrices
        return _multiply(tiles.rows_of(x, matrices.shape[1]), matrices)

      return [
        tiles.put(out, jnp.asarray(sum(map(product, xs, column))))
        for out, column in zip(outs, zip(*weights, strict=True), strict=True)
      ]

    empty = jnp.zeros((len(xs[0]), *row_shape), result_dtype(self._operand_dtype(xs[0])))
    shape = (len(plan.group_rows), math.prod(xs[0].shape[1:]), math.prod(row_shape))
    outs = self._over_tiles(step, [empty] * len(weights[0]), plan, xs[0], shape)
    return [out.astype(result_dtype(xs[0].dtype)) for out in outs]

  @jax.jit(static_argnames=('self', 'shape'))
  def weight_gradients(
    self, xs: list[Array], ys: list[Array], plan: SortPlan, shape: tuple[int, ...]
  ) -> Blocks:
    """The weights' gradients: result [i][j], of `shape`, has xs[i].T @ ys[j] for each group."""

    def step(tiles: _Tiles, totals: Blocks) -> Blocks:
      lefts = [tiles.rows_of(x, shape[1]).mT for x in xs]
      if self.for_cpu:  # Without the barrier, XLA folds the transpose into a slower matmul.
        lefts = list(map(jax.lax.optimization_barrier, lefts))
      products = [[_multiply(left, tiles.rows_of(y, shape[2])) for y in ys] for left in lefts]
      if backend.current().name == 'gpu':
        return tiles.add_in_order(totals, products)
      groups = jnp.where(tiles.is_new, tiles.groups, shape[0])
      return jax.tree.map(lambda a, b: a.at[groups].add(b, mode='drop'), totals, products)

    empty = [[jnp.zeros(shape)] * len(ys)] * len(xs)
    totals = self._over_tiles(step, empty, plan, xs[0], shape)
    return jax.tree.map(lambda total: total.astype(result_dtype(xs[0].dtype)), totals)

  def _tiles_at_once(self, shape: tuple[int, ...]) -> int:
    """The most tiles in one batched matmul, for weights of this shape, [G, I, O]."""
    return max(_MAX_GATHERED_ENTRIES // math.prod(shape[1:]), 1)

  def _operand_dtype(self, x: Array) -> Any:
    return jnp.float32 if self.for_cpu else x.dtype

  def _over_tiles(
    self, step: Callable[..., Any], start: Any, plan: SortPlan, x: Array, shape: tuple[int, ...]
  ) -> Any:
    """Folds `step(tiles, carry)` over batches of tiles, for rows like x and weights of `shape`."""
    tiles, dtype = len(plan.tile_group), self._operand_dtype(x)
    iterations = -(-tiles // self._tiles_at_once(shape))
    # Each iteration takes the same number of tiles, so the last may overlap the one before it.
    count = -(-tiles // iterations)

    def body(index: Array, carry: Any) -> Any:
      first = jnp.minimum(index * count, tiles - count)
      indices = first + jnp.arange(count)
      is_new = (indices >= index * count) & (indices < plan.live_tiles)
      groups = jax.lax.dynamic_slice_in_dim(plan.tile_group, first, count)
      return step(_Tiles(first * plan.tile, plan.tile, groups, is_new, dtype), carry)

    live_iterations = (plan.live_tiles + count - 1) // count
    return jax.lax.fori_loop(0, live_iterations if self.for_cpu else iterations, body, start)


class _Tiles(NamedTuple):
  """C neighbouring tiles."""

  first_row: Array
  size: int
  groups: Array  # [C]
  is_new: Array  # [C]; false for an unused tile, or one that the last iteration covered.
  dtype: Any  # The dtype of the matmuls' operands.

  def rows_of(self, x: Array, width: int) -> Array:
    """[C, size, width]."""
    rows = jax.lax.dynamic_slice_in_dim(
      x, self.first_row, len(self.groups) * self.size, allow_negative_indices=False
    )
    return layout.flatten(rows, width).astype(self.dtype).reshape(-1, self.size, width)

  def matrices_of(self, weight: Array | InStack) -> Array:
    """Each tile's own matrix, [C, ...]."""
    if isinstance(weight, InStack):
      return weight.take(self.groups).astype(self.dtype)
    return weight.at[self.groups].get(mode='promise_in_bounds').astype(self.dtype)

  def add_in_order(self, totals: Blocks, products: Blocks) -> Blocks:
    """Adds each tile's product [C, ...] to its group's total [G, ...], one tile after another.

    To make a scatter-add deterministic on a GPU, XLA would sort every element of the products.
    """

    def add(tile: Array, total: Array, product: Array) -> Array:
      term = jnp.where(self.is_new[tile], product[tile], 0)
      group = self.groups[tile]
      return jax.lax.dynamic_update_index_in_dim(total, total[group] + term, group, 0)

    def add_tile(tile: Array, totals: Blocks) -> Blocks:
      return jax.tree.map(functools.partial(add, tile), totals, products)

    return jax.lax.fori_loop(0, len(self.groups), add_tile, totals)

  def put(self, out: Array, rows: Array) -> Array:
    rows = layout.unflatten(rows.reshape(-1, rows.shape[-1]).astype(out.dtype), out.shape[1:])
    return jax.lax.dynamic_update_slice_in_dim(
      out, rows, self.first_row, 0, allow_negative_indices=False
    )


def _multiply(left: Array, right: Array) -> Array:
  return jnp.matmul(left, right, preferred_element_type=sum_dtype(left.dtype)).astype(jnp.float32)
