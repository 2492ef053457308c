"""The persistent, warp-specialized loop that all the grouped matmuls run in.

One thread block runs on each SM, and computes 128 × 256 output tiles one by one. One of its
three warpgroups loads operands into a ring of slots, and the other two each multiply 64 of the
rows. The loader runs ahead into the next tile while they store this one.

This protocol of barriers has been checked on the hardware, and the interpreter cannot see every
race. Check any change to it on a GPU.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from paxml_moe.kernels import backend, hopper, mosaic_gpu
from paxml_moe.kernels.hopper import Ref

ROWS, COLUMNS = 128, 256  # The size of an output tile.
DEPTH = 64  # The size of one step along the contracted axis.
SUBTILE = 64  # The side of the squares in which results are stored, and a warpgroup's rows.
_STAGES = 4  # The slots in the ring buffer of operands.
_BAND = 16

Stores = Iterable[tuple[Array, Ref]]  # An even number of 64 × 64 values, each with its destination.
ReadSlot = Callable[[int, Callable[[Array], Any]], Any]


class Buffers(NamedTuple):
  """A block's shared memory. The first axis of `left` and `right` is the slot."""

  left: Ref
  right: Ref
  staging: Ref  # [warpgroup, 2, 64, 64]: results on their way out.
  loaded: Ref  # A barrier for each slot: its operands have arrived.
  consumed: Ref  # A barrier for each slot: both warpgroups are done with it.


@dataclasses.dataclass(frozen=True)
class Work:
  """What a kernel does in the loop. `coords` are what `locate` returns for a tile.

  Attributes:
    tiles: The number of output tiles.
    locate: From a tile's number to its coords, and its number of steps along the contraction.
    load: `load(coords, step, slot)` starts the copies that complete `loaded[slot]`.
    multiply: `multiply(accumulators, slot)` issues one `wgmma` for each accumulator.
    epilogue: `epilogue(coords, sums, read)` gives the tile's `Stores`.
    accumulators: Into how many equal parts the tile's columns are divided.
    epilogue_loads: Further steps, which bring the epilogue's inputs through the same slots.
      `read(i, function)` waits for the i-th of them, and returns `function(slot)`.
  """

  tiles: Array | int
  locate: Callable[[Array], tuple[Any, Array | int]]
  load: Callable[[Any, Array, Array], None]
  multiply: Callable[[Sequence[Ref], Array], None]
  epilogue: Callable[[Any, Sequence[Array], ReadSlot], Stores]
  accumulators: int = 1
  epilogue_loads: int = 0


def kernel(
  describe: Callable[..., Work],
  left_shape: tuple[int, ...],
  right_shape: tuple[int, ...],
  copies: int,
  **options: Any,
) -> Callable[..., Any]:
  """A kernel that does the `Work` of `describe(buffers, *inputs, *outputs)`.

  Args:
    describe: Is called in the kernel, with `Ref`s.
    left_shape: Of one slot of `Buffers.left`.
    right_shape: Of one slot of `Buffers.right`.
    copies: How many copies each `load` starts.
    **options: The `name`, `out_type` and other options of `hopper.kernel`.
  """
  blocks = mosaic_gpu.multiprocessors(backend.current().device_kind)

  def body(*refs: Ref, **scratch: Ref) -> None:
    buffers, warpgroup = Buffers(**scratch), lax.axis_index('warpgroup')
    work, first = describe(buffers, *refs), lax.axis_index('block')
    own_tiles = lax.div(jnp.maximum(work.tiles - first, 0) + blocks - 1, blocks)

    def over_tiles(run_tile: Callable[[Work, Buffers, Any, Any, Array], None]) -> Array:
      """Returns the number of steps in all."""

      def next_tile(index: Array, steps_done: Array) -> Array:
        coords, steps = work.locate(first + index * blocks)
        run_tile(work, buffers, coords, steps, steps_done)
        return steps_done + steps + work.epilogue_loads

      return lax.fori_loop(0, own_tiles, next_tile, jnp.int32(0))

    @pl.when(warpgroup == 2)
    def _loader() -> None:
      plgpu.set_max_registers(40, action='decrease')
      used_slots = jnp.minimum(over_tiles(_load_tile), _STAGES)
      pl.loop(0, used_slots)(lambda slot: plgpu.barrier_wait(buffers.consumed.at[slot]))

    @pl.when(warpgroup < 2)
    def _multiplier() -> None:
      plgpu.set_max_registers(232, action='increase')
      over_tiles(_multiply_tile)
      plgpu.wait_smem_to_gmem(0)

  scratch = Buffers(
    left=hopper.operand_buffer(_STAGES, *left_shape),
    right=hopper.operand_buffer(_STAGES, *right_shape),
    staging=hopper.operand_buffer(2, 2, SUBTILE, SUBTILE),
    loaded=plgpu.Barrier(num_arrivals=copies, num_barriers=_STAGES),
    consumed=plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES),
  )
  return hopper.kernel(
    body,
    scratch_types=scratch._asdict(),
    grid=(blocks,),
    grid_names=('block',),
    num_threads=3,
    thread_name='warpgroup',
    compiler_params=plgpu.CompilerParams(approx_math=True, reduction_scratch_bytes=0),
    **options,
  )


def in_bands(tile: Array, down: Array | int, across: int) -> tuple[Array, Array]:
  """A tile's (row, column). Tiles are ordered in bands of 16 rows, to share operands in L2."""
  band, within = lax.div(tile, _BAND * across), lax.rem(tile, _BAND * across)
  height = jnp.minimum(down - band * _BAND, _BAND)
  return band * _BAND + lax.rem(within, height), lax.div(within, height)


def own_rows(first: Array | int = 0) -> Any:
  """This warpgroup's 64 of the 128 rows that start at `first`."""
  return pl.ds(first + lax.axis_index('warpgroup') * SUBTILE, SUBTILE)


def _load_tile(work: Work, buffers: Buffers, coords: Any, steps: Any, steps_done: Array) -> None:
  @pl.loop(0, steps + work.epilogue_loads)
  def _(step: Array) -> None:
    slot = lax.rem(steps_done + step, _STAGES)
    pl.when(steps_done + step >= _STAGES)(lambda: plgpu.barrier_wait(buffers.consumed.at[slot]))
    work.load(coords, step, slot)


def _multiply_tile(
  work: Work, buffers: Buffers, coords: Any, steps: Any, steps_done: Array
) -> None:
  def wait_for(step: Any) -> Array:
    slot = lax.rem(steps_done + step, _STAGES)
    plgpu.barrier_wait(buffers.loaded.at[slot])
    return slot

  def release(step: Any) -> None:
    plgpu.barrier_arrive(buffers.consumed.at[lax.rem(steps_done + step, _STAGES)])

  def accumulate(*accumulators: Ref) -> list[Array]:
    @pl.loop(0, steps)
    def _(step: Array) -> None:
      work.multiply(accumulators, wait_for(step))
      plgpu.wgmma_wait(len(accumulators))  # Waits only for the previous step's wgmmas.
      pl.when(step > 0)(lambda: release(step - 1))

    return [accumulator[...] for accumulator in accumulators]

  def read(index: int, function: Callable[[Array], Any]) -> Any:
    values = function(wait_for(steps + index))
    plgpu.commit_smem()  # Finishes reading the slot before the next copy overwrites it.
    release(steps + index)
    return values

  accumulator = plgpu.ACC((SUBTILE, COLUMNS // work.accumulators), jnp.float32)
  sums = pl.run_scoped(accumulate, *[accumulator] * work.accumulators)
  pl.when(steps > 0)(lambda: release(steps - 1))
  _store(buffers.staging, work.epilogue(coords, sums, read))


def _store(staging: Ref, stores: Stores) -> None:
  """Writes results through two alternating staging slots: one fills while the other is copied."""
  count = 0
  for value, destination in stores:
    subtile, slot = value.astype(jnp.bfloat16), staging.at[lax.axis_index('warpgroup'), count % 2]
    plgpu.wait_smem_to_gmem(1, wait_read_only=True)
    slot[...] = subtile
    plgpu.commit_smem()
    plgpu.copy_smem_to_gmem(slot, destination)
    count += 1
  assert count % 2 == 0, 'The next tile would overwrite the slot that is still being copied.'
