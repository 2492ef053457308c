"""mHC's Mosaic GPU kernels that pass over the streams. Each reads its arrays once.

Streams are bfloat16 arrays [N, D], and coefficients are float32 arrays [n, N]. A thread block is
one warpgroup, and works on tiles of 64 tokens by 64 channels. The projection's matrix is
[rows, k·D], with its M rows padded by zeros.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import hopper
from paxml_moe.kernels.hopper import Ref
from paxml_moe.kernels.mhc.gates import Gates
from paxml_moe.kernels.mhc.tokens import total

_TILE = 64
_STAGES = 2  # One tile of every array is being loaded while another is in use.
_MATRIX = plgpu.Layout.WGMMA


@functools.partial(jax.jit, static_argnums=0)
def project(
  gates: Gates, values: Sequence[Array], kernel: Array, affine: Array
) -> tuple[Array, Array, Array, Array]:
  """Projects the streams, sums their squares, and applies `gates` with `affine` [3 + M].

  Returns:
    The weights for reading [k, N] and for writing [k, N], and the matrix's logits [M - 2k, N]. Then
    the inputs of `gates`, [M + 1, N]: the projections, and the sum of squares.
  """
  rate, (tokens, width), rows, count = len(values), values[0].shape, len(kernel), len(affine) - 3

  def body(
    values: Sequence[Ref], kernel: Ref, affine: Ref, *outs: Ref, smem: Any, loaded: Ref
  ) -> None:
    def sources(step: Any) -> list[Ref]:
      parts = [kernel.at[:, pl.ds(at * width + step * _TILE, _TILE)] for at in range(rate)]
      return [_tile_of(value, step) for value in values] + parts

    def sum_up(products: Ref) -> tuple[Array, Array]:
      def add_step(step: Array, tiles: Sequence[Ref], squares: Array) -> Array:
        for value, part in zip(tiles[:rate], tiles[rate:], strict=True):
          plgpu.wgmma(products, value, part.transpose((1, 0)))
        squares += total(x * x for x in map(_widened, tiles[:rate])).sum(1)
        plgpu.wgmma_wait(0)
        return squares

      squares = _over_channels(width, sources, smem, loaded, add_step, _zeros())
      return products[...], squares

    products, squares = pl.run_scoped(sum_up, plgpu.ACC((_TILE, rows), jnp.float32))
    columns = plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=_MATRIX)
    projected = [jnp.where(columns == at, products, 0).sum(1) for at in range(count)]
    weights = [affine[at] for at in range(affine.shape[0])]
    _store(outs, [*gates(projected, squares, weights), *projected, squares])

  smem = [hopper.operand_buffer(_STAGES, size, _TILE) for size in [_TILE] * rate + [rows] * rate]
  launch = hopper.kernel(
    body,
    name='mhc_project',
    out_type=[_coefficients(size, tokens) for size in (rate, rate, count - 2 * rate, count + 1)],
    flops=2 * tokens * kernel.size,
    scratch_types={'smem': smem, 'loaded': _barriers(smem)},
    grid=(tokens // _TILE,),
    grid_names=('tokens',),
  )
  return tuple(launch(values, kernel, affine))


@jax.jit
def write_gradients(
  values: Sequence[Array], y: Array, grads: Sequence[Array], post: Array
) -> tuple[Array, Array, Array]:
  """For out[j] = Σ_i R[i, j]·values[i] + post[j]·y, the gradients of y, R [k², N] and post."""
  rate, (tokens, width) = len(values), y.shape

  def body(
    inputs: Sequence[Ref], post: Ref, d_y: Ref, *outs: Ref, smem: Any, staging: Ref, loaded: Ref
  ) -> None:
    shares = _load(post)

    def add_step(step: Array, tiles: Sequence[Ref], sums: list[Array]) -> list[Array]:
      grads = list(map(_widened, tiles[:rate]))
      plgpu.wait_smem_to_gmem(0, wait_read_only=True)
      _send(_weighted(shares, grads), staging, _tile_of(d_y, step))
      terms = []
      for x in map(_widened, tiles[rate:]):
        terms += [(x * grad).sum(1) for grad in grads]
        plgpu.commit_smem()  # Stops ptxas from loading the next tile early, and then spilling.
      return [so_far + term for so_far, term in zip(sums, terms, strict=True)]

    def sources(step: Any) -> list[Ref]:
      return [_tile_of(array, step) for array in inputs]

    zeros = [_zeros()] * (rate * rate + rate)
    _store(outs, _over_channels(width, sources, smem, loaded, add_step, zeros))
    plgpu.wait_smem_to_gmem(0)

  smem = [hopper.operand_buffer(_STAGES, _TILE, _TILE)] * (2 * rate + 1)
  staging = hopper.operand_buffer(_TILE, _TILE)
  sums = [_coefficients(size, tokens) for size in (rate * rate, rate)]
  launch = hopper.kernel(
    body,
    name='mhc_write_grad',
    out_type=[jax.ShapeDtypeStruct(y.shape, y.dtype), *sums],
    scratch_types={'smem': smem, 'staging': staging, 'loaded': _barriers(smem)},
    grid=(tokens // _TILE,),
    grid_names=('tokens',),
  )
  return tuple(launch([*grads, *values, y], post))


@jax.jit
def stream_gradients(
  values: Sequence[Array],
  grads: Sequence[Array],
  shares: Sequence[Array],
  d_projected: Array,
  kernel: Array,
) -> list[Array]:
  """The whole gradient of each stream, from all four of its uses.

  Args:
    values: The k streams.
    grads: The gradients of the k new streams, and then of the branch's input.
    shares: The matrix [k², N], the weights for reading [k, N], and the gradient of the sum of
      squares [1, N].
    d_projected: [rows, N] in bfloat16, the gradient of the projections.
    kernel: The projection's matrix.
  """
  rate, (tokens, width), rows = len(values), values[0].shape, len(kernel)

  # No sum runs over the channels, so each tile has a thread block. Two of those fit on a
  # multiprocessor, where one loads while the other computes.
  def body(inputs: Any, shares: Sequence[Ref], *outs: Ref, smem: Any, loaded: Ref) -> None:
    (values, grads, d_projected, kernel), step = inputs, lax.axis_index('channels')
    sources = [_tile_of(array, step) for array in (*values, *grads)]
    sources.append(d_projected.at[:, _own_tokens()])
    sources += [kernel.at[:, pl.ds(at * width + step * _TILE, _TILE)] for at in range(rate)]
    for source, buffer in zip(sources, jax.tree.leaves(smem), strict=True):
      plgpu.copy_gmem_to_smem(source, buffer, loaded)
    matrix, pre, (d_squares,) = map(_load, shares)
    plgpu.barrier_wait(loaded)

    values, grads, d_projected, parts = smem
    for at, (value, part, out) in enumerate(zip(values, parts, outs, strict=True)):
      weights = [*matrix[at * rate : (at + 1) * rate], pre[at], 2 * d_squares]
      d_value = _product(d_projected.transpose((1, 0)), part)
      d_value += _weighted(weights, list(map(_widened, (*grads, value))))
      _send(d_value, value, _tile_of(out, step))
    plgpu.wait_smem_to_gmem(0)

  # A wgmma's contracted size must be a multiple of the swizzle width, and `rows` may be only 32.
  tile, factor = hopper.operand_buffer(_TILE, _TILE), hopper.operand_buffer(rows, _TILE, swizzle=64)
  smem = [[tile] * rate, [tile] * len(grads), factor, [factor] * rate]
  launch = hopper.kernel(
    body,
    name='mhc_stream_grad',
    out_type=[jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values],
    flops=2 * tokens * kernel.size,
    scratch_types={'smem': smem, 'loaded': plgpu.Barrier(num_arrivals=3 * rate + 2)},
    grid=(width // _TILE, tokens // _TILE),
    grid_names=('channels', 'tokens'),
  )
  return list(launch((values, grads, d_projected, kernel), shares))


def _over_channels(
  width: int,
  sources: Callable[[Any], Sequence[Ref]],
  buffers: Sequence[Ref],
  loaded: Ref,
  add_step: Callable[[Array, Sequence[Ref], Any], Any],
  sums: Any,
) -> Any:
  """Folds `add_step(step, tiles, sums)` over the channels. `tiles` hold `sources(step)`."""
  steps = width // _TILE

  def load(step: Any, slot: Any) -> None:
    for source, buffer in zip(sources(step), buffers, strict=True):
      plgpu.copy_gmem_to_smem(source, buffer.at[slot], loaded.at[slot])

  def run_step(step: Array, sums: Any) -> Any:
    slot = lax.rem(step, _STAGES)
    plgpu.barrier_wait(loaded.at[slot])
    sums = add_step(step, [buffer.at[slot] for buffer in buffers], sums)
    plgpu.commit_smem()  # Finishes reading the slot before the next copy overwrites it.
    pl.when(step + _STAGES < steps)(lambda: load(step + _STAGES, slot))
    return sums

  for step in range(min(_STAGES, steps)):
    load(step, step)
  return lax.fori_loop(0, steps, run_step, sums)


def _barriers(buffers: Sequence[Any]) -> Any:
  return plgpu.Barrier(num_arrivals=len(buffers), num_barriers=_STAGES)


def _coefficients(count: int, tokens: int) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct((count, tokens), jnp.float32)


def _own_tokens() -> Any:
  return pl.ds(lax.axis_index('tokens') * _TILE, _TILE)


def _tile_of(stream: Ref, step: Any) -> Ref:
  return stream.at[_own_tokens(), pl.ds(step * _TILE, _TILE)]


def _widened(tile: Ref) -> Array:
  return plgpu.load(tile, layout=_MATRIX).astype(jnp.float32)


def _weighted(weights: Sequence[Array], tiles: Sequence[Array]) -> Array:
  pairs = zip(weights, tiles, strict=True)
  return total(lax.broadcast_in_dim(weight, tile.shape, [0]) * tile for weight, tile in pairs)


def _product(left: Ref, right: Ref) -> Array:
  def multiply(accumulator: Ref) -> Array:
    plgpu.wgmma(accumulator, left, right)
    return accumulator[...]

  return pl.run_scoped(multiply, plgpu.ACC((_TILE, _TILE), jnp.float32))


def _zeros() -> Array:
  return plgpu.layout_cast(jnp.zeros(_TILE, jnp.float32), _MATRIX.reduce(1))


def _load(ref: Ref) -> list[Array]:
  return [hopper.load_per_row(ref.at[row, _own_tokens()]) for row in range(ref.shape[0])]


def _store(refs: Sequence[Ref], vectors: Sequence[Array]) -> None:
  """Fills the rows of several arrays of coefficients, one array after another."""
  places = [(ref, row) for ref in refs for row in range(ref.shape[0])]
  for (ref, row), vector in zip(places, vectors, strict=True):
    ref[row, _own_tokens()] = vector


def _send(tile: Array, staging: Ref, destination: Ref) -> None:
  staging[...] = tile.astype(jnp.bfloat16)
  plgpu.commit_smem()
  plgpu.copy_smem_to_gmem(staging, destination)
