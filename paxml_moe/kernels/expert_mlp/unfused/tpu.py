"""The TPU back end, with its Pallas kernels for the grouped matmul and the weight gradient.

Rows may be flat or 3D. The grids end at the last tile in use, so unused tiles cost nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from paxml_moe.kernels.expert_mlp import layout
from paxml_moe.kernels.expert_mlp.layout import RowShape
from paxml_moe.kernels.expert_mlp.params import Tokens
from paxml_moe.kernels.expert_mlp.routing import SortPlan
from paxml_moe.kernels.expert_mlp.unfused import tpu_rows
from paxml_moe.kernels.expert_mlp.unfused.tpu_rows import Ref
from paxml_moe.kernels.expert_mlp.unfused.xla import Blocks, Kernels
from paxml_moe.kernels.quantization import result_dtype, sum_dtype


@dataclasses.dataclass(frozen=True)
class PallasKernels(Kernels):
  """The TPU's kernels. `gather` and `combine` take only rows in the 3D layout.

  Attributes:
    inner_tile: The wanted block size along a matmul's contracted axis, for 16-bit numbers.
    column_tile: The same along its output axis, and along both axes of a weight's gradient.
  """

  inner_tile: int
  column_tile: int

  min_group_tiles: ClassVar[int] = 1
  takes_3d: ClassVar[bool] = True
  needs_3d: ClassVar[bool] = True
  sorted_at_once: ClassVar[int] = 4096  # A TPU takes long to compile a longer sort.
  runs_one_at_a_time: ClassVar[bool] = True

  def tile_for(self, mean_rows: float) -> int:
    """A short tile would not keep the matrix unit busy, so only small loads get one."""
    return layout.round_up(math.ceil(mean_rows), 32)

  def gather(self, x: Tokens, plan: SortPlan) -> Array:
    tokens, scales = x.fp8 or (x.values, None)
    return tpu_rows.gather(tokens, scales, plan, x.values.dtype)

  def combine(self, rows: Array, plan: SortPlan) -> Array:
    return tpu_rows.combine(rows, plan)

  @jax.jit(static_argnames=('self', 'row_shape', 'transposed'))
  def matmul(
    self, xs: list[Array], weights: Blocks, plan: SortPlan, row_shape: RowShape, transposed: bool
  ) -> list[Array]:
    x, weight, tile = xs[0], weights[0][0], plan.tile
    order = -1 if transposed else 1
    inner_size, outer_size = weight.shape[1:][::order]
    inner, outer = _fit(
      _Axis(inner_size, x.shape[1:], self.inner_tile * 2 // x.itemsize),
      _Axis(outer_size, row_shape, self.column_tile),
    )
    inputs, outputs, dtype = len(xs), len(weights[0]), result_dtype(x.dtype)

    def kernel(_: Ref, xs: list[Ref], weights: list[list[Ref]], *written: Ref) -> None:
      *outs, sums = written
      step = pl.program_id(2)

      @pl.when(step == 0)
      def _clear() -> None:
        sums[...] = jnp.zeros_like(sums)

      for x, row in zip(xs, weights, strict=True):
        flat = layout.flatten(x[...], inner.block)
        for j, weight in enumerate(row):
          sums[j] += _contract(flat, 1, weight[...], int(transposed))

      @pl.when(step == inner.steps - 1)
      def _store() -> None:
        for j, out in enumerate(outs):
          out[...] = layout.unflatten(sums[j].astype(out.dtype), out.shape[1:])

    weight_spec = pl.BlockSpec(
      (None, *(inner.block, outer.block)[::order]),
      lambda n, t, k, group: (group[t], *(k, n)[::order]),
    )
    blocks_size = tile * (inputs * inner.block + outputs * outer.block)
    blocks_size += inputs * outputs * inner.block * outer.block
    results = tpu_rows.pallas_call(
      kernel,
      name='grouped_matmul',
      grid=(outer.steps, plan.live_tiles, inner.steps),
      in_specs=[
        [inner.rows_spec(tile, lambda n, t, k, _: (t, k))] * inputs,
        [[weight_spec] * outputs] * inputs,
      ],
      out_specs=[outer.rows_spec(tile, lambda n, t, k, _: (t, n))] * outputs,
      out_shape=[jax.ShapeDtypeStruct((len(x), *row_shape), dtype)] * outputs,
      scratch_shapes=[pltpu.VMEM((outputs, tile, outer.block), jnp.float32)],
      vmem_bytes=_vmem_bytes(blocks_size * dtype.itemsize, outputs * tile * outer.block),
      cost=_cost(len(x) * plan.fill, weight.shape, x.itemsize, matrices=inputs * outputs),
    )(plan.tile_group, xs, weights)
    return list(results)

  def weight_gradients(  # type: ignore[override]
    self, xs: list[Array], ys: list[Array], plan: SortPlan, shape: tuple[int, ...]
  ) -> Blocks:
    return [[self._weight_gradient(x, y, plan, shape) for y in ys] for x in xs]

  @jax.jit(static_argnames=('self', 'shape'))
  def _weight_gradient(self, x: Array, y: Array, plan: SortPlan, shape: tuple[int, ...]) -> Array:
    """Every group must have a tile, or its result is not written."""
    tile, target, dtype = plan.tile, self.column_tile, result_dtype(x.dtype)
    left, right = _fit(_Axis(shape[1], x.shape[1:], target), _Axis(shape[2], y.shape[1:], target))

    def kernel(group: Ref, x: Ref, y: Ref, out: Ref, total: Ref) -> None:
      step, last = pl.program_id(2), pl.num_programs(2) - 1

      @pl.when((step == 0) | (group[step] != group[jnp.maximum(step - 1, 0)]))
      def _clear() -> None:
        total[...] = jnp.zeros_like(total)

      flat_x, flat_y = layout.flatten(x[...], left.block), layout.flatten(y[...], right.block)
      total[...] += _contract(flat_x, 0, flat_y, 0)

      @pl.when((step == last) | (group[step] != group[jnp.minimum(step + 1, last)]))
      def _store() -> None:
        out[...] = total[...].astype(out.dtype)

    block = (left.block, right.block)
    blocks_size = tile * sum(block) + math.prod(block)
    return tpu_rows.pallas_call(
      kernel,
      name='grouped_wgrad',
      grid=(left.steps, right.steps, plan.live_tiles),
      in_specs=[
        left.rows_spec(tile, lambda i, j, t, _: (t, i)),
        right.rows_spec(tile, lambda i, j, t, _: (t, j)),
      ],
      out_specs=pl.BlockSpec((None, *block), lambda i, j, t, group: (group[t], i, j)),
      out_shape=jax.ShapeDtypeStruct(shape, dtype),
      scratch_shapes=[pltpu.VMEM(block, jnp.float32)],
      vmem_bytes=_vmem_bytes(blocks_size * dtype.itemsize, math.prod(block)),
      cost=_cost(len(x) * plan.fill, shape, x.itemsize, matrices=1),
    )(plan.tile_group, x, y)


class _Axis(NamedTuple):
  """An axis of the weights: its size, the shape that it has in a row buffer, and its block size."""

  size: int
  row_shape: RowShape
  block: int  # The requested block size, until `_fit` replaces it with an allowed one.

  def nearest(self, target: float) -> '_Axis':
    """Takes the block nearest to `target` that the layout allows, at most twice it if possible."""
    unit = layout.LANES if len(self.row_shape) == 1 else layout.WIDTH_UNIT
    blocks = [block for block in range(unit, self.size, unit) if self.size % block == 0]
    blocks.append(self.size)
    modest = [block for block in blocks if block <= 2 * target] or blocks[:1]
    return self._replace(block=min(modest, key=lambda block: abs(math.log(block / target))))

  @property
  def steps(self) -> int:
    return self.size // self.block

  def rows_spec(self, tile: int, index: Callable[..., tuple[Array, Array]]) -> pl.BlockSpec:
    """A tile of rows. `index` maps a grid point to (which tile, which block of this axis)."""
    major, *lanes = self.row_shape
    return pl.BlockSpec(
      (tile, major // self.steps, *lanes), lambda *point: (*index(*point), *[0] * len(lanes))
    )


def _fit(first: _Axis, second: _Axis) -> tuple[_Axis, _Axis]:
  """Chooses both block sizes. If one must exceed its request, the other shrinks to save VMEM."""

  def beside(axis: _Axis, other: _Axis) -> _Axis:
    return axis.nearest(axis.block * min(1, other.block / other.nearest(other.block).block))

  return beside(first, second), beside(second, first)


def _contract(x: Array, x_axis: int, y: Array, y_axis: int) -> Array:
  axes = (((x_axis,), (y_axis,)), ((), ()))
  sums = jax.lax.dot_general(x, y, axes, preferred_element_type=sum_dtype(x.dtype))
  return sums.astype(jnp.float32)


def _vmem_bytes(block_bytes: int, accumulator_size: int) -> int:
  """Room for two copies of each block in flight, one that is being worked on, and the sums."""
  return 3 * block_bytes + 2 * 4 * accumulator_size


def _cost(rows: float, shape: tuple[int, ...], itemsize: int, matrices: int) -> tuple[float, float]:
  _, height, width = shape
  bytes_accessed = matrices * itemsize * (math.prod(shape) + rows * (height + width))
  return matrices * 2 * rows * height * width, bytes_accessed
