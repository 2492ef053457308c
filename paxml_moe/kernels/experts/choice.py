"""The expert kernels for a back end, and their default tile sizes."""

from paxml_moe.hardware import chips
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.experts.portable import Kernels
from paxml_moe.kernels.experts.tile_loop import TileLoopKernels

CPU_ROW_TILE = 512


def kernels_for(
  backend: Backend, rows: int | None = None, inner: int | None = None, columns: int | None = None
) -> Kernels:
  """A tile size that is None takes its default."""
  on_cpu = backend.device_kind == 'cpu' or backend.interpret
  if backend.name == 'cpu':
    return TileLoopKernels(rows or CPU_ROW_TILE, has_ragged_exchange=False)
  if backend.name == 'portable':
    return Kernels(rows or 1, has_ragged_exchange=not on_cpu)
  from paxml_moe.kernels.experts.tpu import PallasKernels  # Pallas is slow to import.

  chip = chips.of_kind(backend.device_kind)
  defaults = chip.expert_tiles if isinstance(chip, chips.Tpu) else chips.DEFAULT_EXPERT_TILES
  return PallasKernels(
    row_tile=rows or defaults[0],
    has_ragged_exchange=not on_cpu,
    inner_tile=inner or defaults[1],
    column_tile=columns or defaults[2],
    interpret=backend.interpret,
  )
