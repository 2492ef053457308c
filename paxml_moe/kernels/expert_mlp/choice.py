"""The expert kernels for a back end, and their default tile sizes."""

import dataclasses
import functools

from paxml_moe import sharding
from paxml_moe.hardware import chips
from paxml_moe.kernels import eight_bit, mosaic_gpu
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.expert_mlp.case import Maths, make_case
from paxml_moe.kernels.expert_mlp.cpu.kernels import CpuKernels
from paxml_moe.kernels.expert_mlp.gpu.activations import ACTIVATIONS
from paxml_moe.kernels.expert_mlp.gpu.kernels import MAX_WIDTH, ROW_TILE, HopperKernels
from paxml_moe.kernels.expert_mlp.unfused.tokamax import TokamaxKernels
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.kernels.paths import Case, Path, Use

CPU_ROW_TILE, _PLAIN_ROW_TILE = 512, 1024
_GPU_WIDTH_UNIT = 64
FUSED, UNFUSED = 'fused Hopper kernels', 'Hopper grouped matmuls'
_path = functools.partial(Path, 'experts')


@dataclasses.dataclass(frozen=True)
class ExpertsUse(Use):
  """Experts of D × F matrices. A tile size that is None takes its default.

  Attributes:
    wants_3d: Whether tokens are to travel in the 3D layout.
    token_dtype: The fp8 dtype in which they arrive, if they do.
    matmul_dtype: The 8 bits in which they are to multiply, if any.
    maths: None for experts that bring their own.
  """

  dtype: str
  width: int
  hidden: int
  row_tile: int | None = None
  tpu_inner_tile: int | None = None
  tpu_column_tile: int | None = None
  wants_3d: bool = False
  token_dtype: str | None = None
  matmul_dtype: str | None = None
  maths: Maths | None = None

  def path(self, target: Backend) -> Path:
    path = self._fastest(target)
    if self.matmul_dtype:
      path = _in_eight_bits(path, target, self.matmul_dtype)
    notes = [*path.notes, *self._unfused_notes(path)]
    if self.wants_3d and not path.code.takes_3d:
      notes.append('ring_3d acts as ring')
    return dataclasses.replace(path, notes=tuple(notes))

  def case(self, target: Backend) -> Case:
    sizes = self.dtype, self.width, self._local_hidden
    return make_case(self.path(target).code, self.maths, *sizes, self.token_dtype)

  @property
  def _local_hidden(self) -> int:
    return self.hidden // sharding.num_shards('mlp')

  def _fastest(self, target: Backend) -> Path:
    ragged = target.name != 'cpu' and target.device_kind != 'cpu' and not target.interpret
    plain = _path('plain tiles', Kernels(self.row_tile or _PLAIN_ROW_TILE, ragged))
    if 'experts' in target.plain:
      return plain
    if target.name == 'cpu':
      return _path('a loop over live tiles', CpuKernels(self.row_tile or CPU_ROW_TILE, ragged))
    if target.name == 'tpu':
      candidates = [self._on_tpu(target, ragged)]
    elif obstacle := _gpu_obstacle(target, self.dtype, self.width, self._local_hidden):
      return dataclasses.replace(plain, obstacle=obstacle)
    else:
      candidates = self._on_gpu(target, ragged)
    path = next((path for path in candidates if path.name not in target.failed), plain)
    if path is not candidates[0]:
      return dataclasses.replace(path, obstacle='a faster kernel has failed its check')
    return path

  def _unfused_notes(self, path: Path) -> list[str]:
    if not (path.is_tuned and self.maths) or path.name == FUSED:
      return []
    biases = ['biases are added in plain JAX'] * self.maths.has_biases
    return biases + ['adapters take plain tiles'] * bool(self.maths.lora_rank)

  def _on_gpu(self, target: Backend, ragged: bool) -> list[Path]:
    """The tuned paths, fastest first."""
    kernels = TokamaxKernels(self.row_tile or _PLAIN_ROW_TILE, ragged, target.device_kind)
    notes = ("the weights' gradient takes plain tiles",)
    by_tokamax = _path("tokamax's grouped matmul", kernels, is_tuned=True, notes=notes)
    if mosaic_gpu.generation(target.device_kind) != mosaic_gpu.HOPPER:
      return [by_tokamax]

    def on_hopper(name: str, is_fused: bool, *notes: str) -> Path:
      if self.row_tile not in (None, ROW_TILE):
        notes += (f'tiles have {ROW_TILE} rows, so row_tile={self.row_tile} has no effect',)
      return _path(name, HopperKernels(ROW_TILE, ragged, is_fused), is_tuned=True, notes=notes)

    if reason := self._why_not_fused():
      return [on_hopper(UNFUSED, False, f'not fused, as {reason}'), by_tokamax]
    return [on_hopper(FUSED, True), on_hopper(UNFUSED, False), by_tokamax]

  def _why_not_fused(self) -> str | None:
    if self.maths is None:
      return 'the experts have maths of their own'
    if (name := self.maths.activation.activation) not in ACTIVATIONS:
      return f'the kernels lack the activation {name}'
    return f'tokens are wider than {MAX_WIDTH:,}' if self.width > MAX_WIDTH else None

  def _on_tpu(self, target: Backend, ragged: bool) -> Path:
    from paxml_moe.kernels.expert_mlp.unfused.tpu import PallasKernels  # Pallas is slow to import.

    chip = chips.of_kind(target.device_kind)
    rows, inner, columns = (
      chip.expert_tiles if isinstance(chip, chips.Tpu) else chips.DEFAULT_EXPERT_TILES
    )
    kernels = PallasKernels(
      row_tile=self.row_tile or rows,
      has_ragged_exchange=ragged,
      inner_tile=self.tpu_inner_tile or inner,
      column_tile=self.tpu_column_tile or columns,
      interpret=target.interpret,
    )
    return _path('Pallas grouped matmul', kernels, is_tuned=True)


def _gpu_obstacle(target: Backend, dtype: str, *widths: int) -> str | None:
  """Why no tuned GPU kernel can serve experts whose matrices have these sides, if none can."""
  if reason := mosaic_gpu.obstacle(target.device_kind, dtype):
    return reason
  if odd := [width for width in widths if width % _GPU_WIDTH_UNIT]:
    return f'the tuned kernels take widths that {_GPU_WIDTH_UNIT} divides, not {odd[0]}'
  return None


def _in_eight_bits(path: Path, target: Backend, dtype: str) -> Path:
  reason = eight_bit.obstacle(target, dtype)
  if not reason and path.is_tuned and target.name == 'gpu':
    reason = 'the tuned kernels take no 8-bit operands (PLAIN_KERNELS=experts does)'
  if reason:
    obstacle = ' and '.join(filter(None, (path.obstacle, reason)))
    return dataclasses.replace(path, name=f'{path.name}, not in {dtype}', obstacle=obstacle)
  rounding = eight_bit.Rounding.on(target, dtype)
  kernels = dataclasses.replace(path.code, rounding=rounding)
  return dataclasses.replace(path, code=kernels, notes=(*path.notes, eight_bit.describe(rounding)))
