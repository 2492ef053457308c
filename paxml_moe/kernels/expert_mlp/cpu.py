"""The CPU's expert kernels, and its fused MLP, which runs all of an expert on one tile at a time.

A tile's tokens, hidden values and outputs then stay in the cores' caches. Only the results of
`Rows.matmul` are saved for the backward pass, which is a similar loop.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import custom_vjp_primal_tree_values

from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.params import Bank
from paxml_moe.kernels.expert_mlp.routing import SortPlan
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.sharding import Stored
from paxml_moe.sharding.storage import InStack, is_stored

_TILE_COST_IN_ROWS = 32  # Fetching an expert's matrix takes as long as multiplying this many rows.
# Tiles per batched matmul. One is too little work to share between cores, and many overflow caches.
_TILES_AT_ONCE = 2

_Products = list[dict[str, Array]]  # The results of `Rows.matmul`, each under its matrix's name.


@dataclasses.dataclass(frozen=True)
class CpuKernels(Kernels):
  takes_3d: ClassVar[bool] = True
  for_cpu: ClassVar[bool] = True
  sorted_at_once: ClassVar[int] = 4096  # Several short sorts can run on several cores.

  def tile_for(self, mean_rows: float) -> int:
    """Balances the padding, half a tile for each group, against the fixed cost of each tile.

    In decoding, one small tile holds nearly any group.
    """
    best = math.ceil(min(math.sqrt(2 * _TILE_COST_IN_ROWS * mean_rows), 2 * mean_rows))
    return best if best < 8 else layout.round_up(best, 8)

  def _tiles_at_once(self, tile: int, shape: tuple[int, ...]) -> int:
    return _TILES_AT_ONCE


def suits(kernels: Kernels, experts: Bank) -> bool:
  """Whether the fused MLP can run the experts.

  It takes no 8-bit matmuls, and it reads each weight in place from the array that stacks all
  layers. Weights are left there only on a single CPU device, without chunks or overflow passes.
  """
  weights = jax.tree.leaves(experts, is_leaf=is_stored)
  in_place = all(is_stored(x) and x.in_stack and x.axes[0] == 'experts' for x in weights)
  return isinstance(kernels, CpuKernels) and in_place and not kernels.quantizer


def run(tokens: Array, weights: Array, plan: SortPlan, experts: Bank) -> Array:
  """The result [N, D] for `tokens` [N, D], with the router's `weights` [N, K]."""

  def by_iteration(x: Array, fill: int) -> Array:
    x = x.reshape(len(plan.tile_group), -1)
    x = jnp.pad(x, [(0, -len(x) % _TILES_AT_ONCE), (0, 0)], constant_values=fill)
    return x.reshape(-1, _TILES_AT_ONCE, x.shape[1])

  values, bank = jax.tree.flatten(experts)
  schedule = _Schedule(
    live=-(-plan.live_tiles // _TILES_AT_ONCE),
    experts=by_iteration(plan.tile_group, 0)[..., 0],
    tokens=by_iteration(plan.token_of_row, len(tokens)),
    sources=[weight.in_stack for weight in jax.tree.leaves(experts, is_leaf=is_stored)],
  )
  return _run(bank, schedule, tokens, by_iteration(plan.per_row(weights), 0), values)


class _Schedule(NamedTuple):
  """The loop's T iterations, each of which processes C tiles of R rows."""

  live: Array  # []; the number of iterations that have any tokens.
  experts: Array  # [T, C]
  tokens: Array  # [T, C, R]; N for a row that has no token.
  sources: list[InStack]  # The stacked array and layer index to read each expert weight from.

  def weights_at(self, iteration: Array) -> list[Array]:
    return [source.take(self.experts[iteration]) for source in self.sources]


@dataclasses.dataclass(frozen=True)
class _TileRows:
  """`Rows` as [C, R, ...], for weights that hold one expert for each tile.

  Attributes:
    weights: The routing weights, [C, R].
    saved_results: In the backward pass, the saved results that `matmul` returns.
    products: Collects the results of `matmul`, to be saved.
  """

  weights: Array
  saved_results: Iterator[dict[str, Array]] | None = None
  products: _Products = dataclasses.field(default_factory=list)

  def matmul(self, x: Array, *matrices: Stored) -> list[Array]:
    saved_results = self.saved_results and [
      next(self.saved_results)[matrix.name].astype(x.dtype) for matrix in matrices
    ]
    found = self._times(x, matrices, saved_results)
    self.products.extend({matrix.name: y} for matrix, y in zip(matrices, found, strict=True))
    return found

  def look_up(self, vectors: Stored) -> Array:
    table = vectors.value.astype(jnp.float32)[:, None]  # Upcast, to sum the gradient in float32.
    rows = jnp.broadcast_to(table, (*self.weights.shape, table.shape[-1]))
    return rows.astype(vectors.value.dtype)

  def weigh(self, hidden: Array) -> Array:
    return (hidden * self.weights[..., None]).astype(hidden.dtype)

  def output(self, hidden: Array, matrices: Stored) -> Array:
    return self._times(hidden, [matrices], None)[0]

  def output_bias(self, vectors: Stored) -> Array:
    return self.weigh(self.look_up(vectors))

  def _times(self, x: Array, matrices: Sequence[Stored], saved_results: Any) -> list[Array]:
    # The forward loop avoids the custom VJP, which would block a Hessian-vector product.
    multiply = _multiply_plainly if self.saved_results is None else _multiply
    return multiply(x, [matrix.value for matrix in matrices], saved_results)


def _product(left: Array, right: Array) -> Array:
  return left.astype(jnp.float32) @ right.astype(jnp.float32)


def _multiply_plainly(
  x: Array, matrices: list[Array], saved_results: list[Array] | None
) -> list[Array]:
  return saved_results or [_product(x, matrix).astype(x.dtype) for matrix in matrices]


def _multiply_backward(saved: tuple[Array, list[Array]], grads: list[Array]) -> Any:
  x, matrices = saved
  pairs = list(zip(grads, matrices, strict=True))
  d_x = functools.reduce(operator.add, (_product(grad, matrix.mT) for grad, matrix in pairs))
  # Without the barrier, XLA folds the transpose into a slower matmul.
  columns = jax.lax.optimization_barrier(x.mT.astype(jnp.float32))
  d_matrices = [_product(columns, grad).astype(matrix.dtype) for grad, matrix in pairs]
  return d_x.astype(x.dtype), d_matrices, None


_multiply = jax.custom_vjp(_multiply_plainly)
_multiply.defvjp(lambda *inputs: (_multiply_plainly(*inputs), inputs[:2]), _multiply_backward)


def _with_a_row_of_zeros(x: Array) -> Array:
  return jnp.pad(x.astype(jnp.float32), [(0, 1), (0, 0)])


def _rows_at(x: Array, indices: Array) -> Array:
  return x.at[indices].get(mode='promise_in_bounds')


def _add_at(total: Array, indices: Array, terms: Array) -> Array:
  return total.at[indices].add(terms.astype(jnp.float32), mode='promise_in_bounds')


def _loop(bank: Any, schedule: _Schedule, tokens: Array, weights: Array) -> tuple[Array, _Products]:
  """The forward pass. Buffers are float32, or XLA would convert all of one at each iteration."""
  wide = _with_a_row_of_zeros(tokens)

  @jax.jit
  def run_iteration(iteration: Array) -> tuple[Array, _Products]:
    rows, x = _TileRows(weights[iteration]), _rows_at(wide, schedule.tokens[iteration])
    experts = bank.unflatten(schedule.weights_at(iteration))
    return experts(rows, x.astype(tokens.dtype)), rows.products

  def step(iteration: Array, totals: tuple[Array, _Products]) -> tuple[Array, _Products]:
    y, products = run_iteration(iteration)
    kept = jax.tree.map(lambda buffer, new: buffer.at[iteration].set(new), totals[1], products)
    return _add_at(totals[0], schedule.tokens[iteration], y), kept

  _, shapes = run_iteration.eval_shape(schedule.live)
  empty = jax.tree.map(lambda like: jnp.zeros((len(weights), *like.shape)), shapes)
  y, products = jax.lax.fori_loop(0, schedule.live, step, (jnp.zeros_like(wide), empty))
  return y[:-1].astype(tokens.dtype), jax.tree.map(lambda x: x.astype(tokens.dtype), products)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _run(
  bank: Any, schedule: _Schedule, tokens: Array, weights: Array, values: list[Array]
) -> Array:
  """The output [N, D]. Weights are read from `schedule.sources`, and `values` get the gradient."""
  return _loop(bank, schedule, tokens, weights)[0]


def _forward(bank: Any, *inputs: Any) -> tuple[Array, Any]:
  schedule, tokens, weights, _ = custom_vjp_primal_tree_values(inputs)
  y, products = _loop(bank, schedule, tokens, weights)
  named = [{name: checkpoint_name(x, name) for name, x in saved.items()} for saved in products]
  # The indices of the trained weights, as dict keys so that they stay static. The backward pass
  # allocates no gradient for the other weights.
  trained = dict.fromkeys(index for index, value in enumerate(inputs[-1]) if value.perturbed)
  return y, (schedule, tokens, weights, named, trained)


def _backward(bank: Any, saved: Any, grad: Array) -> Any:
  schedule, tokens, weights, products, trained = saved
  wide, d_y = _with_a_row_of_zeros(tokens), _with_a_row_of_zeros(grad)
  products = jax.tree.map(lambda x: x.astype(jnp.float32), products)

  def step(iteration: Array, totals: Any) -> Any:
    def run_iteration(x: Array, weights: Array, values: Sequence[Array]) -> Array:
      rows = _TileRows(weights, iter(jax.tree.map(operator.itemgetter(iteration), products)))
      return bank.unflatten(values)(rows, x.astype(tokens.dtype)).astype(jnp.float32)

    own = schedule.tokens[iteration]
    _, pullback = jax.vjp(
      run_iteration, _rows_at(wide, own), weights[iteration], schedule.weights_at(iteration)
    )
    d_x, d_weights, d_values = pullback(_rows_at(d_y, own))
    (x_sum, weights_sum, sums), experts = totals, schedule.experts[iteration]
    sums = {at: _add_at(total, experts, d_values[at]) for at, total in sums.items()}
    return _add_at(x_sum, own, d_x), weights_sum.at[iteration].set(d_weights), sums

  dtypes = [value.dtype for value in jax.eval_shape(schedule.weights_at, 0)]
  empty = {index: jnp.zeros(schedule.sources[index].shape) for index in trained}
  start = jnp.zeros_like(wide), jnp.zeros_like(weights), empty
  d_x, d_weights, sums = jax.lax.fori_loop(0, schedule.live, step, start)
  d_values = [sums[at].astype(dtype) if at in sums else None for at, dtype in enumerate(dtypes)]
  return None, d_x[:-1].astype(tokens.dtype), d_weights, d_values


_run.defvjp(_forward, _backward, symbolic_zeros=True)
