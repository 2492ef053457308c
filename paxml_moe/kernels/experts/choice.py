"""The expert kernels for a back end, and their default tile sizes."""

from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.experts.portable import Kernels
from paxml_moe.kernels.experts.tile_loop import TileLoopKernels

CPU_ROW_TILE = 512

# (rows, inner, columns) by device kind. A tile of r rows does r FLOPs per byte of weights that it
# reads, so chips that multiply faster for their memory's speed get taller ones.
TPU_TILES = {
  'TPU v5': (256, 2048, 1024),  # The two names of v5p.
  'TPU v5p': (256, 2048, 1024),
  'TPU v6 lite': (512, 2048, 1024),
  'TPU7x': (512, 1024, 1024),
}
OTHER_TPU_TILES = (256, 1024, 512)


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

  defaults = TPU_TILES.get(backend.device_kind, OTHER_TPU_TILES)
  return PallasKernels(
    row_tile=rows or defaults[0],
    has_ragged_exchange=not on_cpu,
    inner_tile=inner or defaults[1],
    column_tile=columns or defaults[2],
    interpret=backend.interpret,
  )
