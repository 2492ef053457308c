"""Chooses the expert MLP's implementation for a back end, and its default tile sizes."""

import dataclasses
import functools

from paxml_moe import sharding
from paxml_moe.hardware import chips
from paxml_moe.kernels import mosaic_gpu
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.expert_mlp.case import SWIGLU, ExpertOptions, ExpertsProblem
from paxml_moe.kernels.expert_mlp.cpu import CpuKernels
from paxml_moe.kernels.expert_mlp.gpu import kernels as gpu
from paxml_moe.kernels.expert_mlp.gpu.activations import ACTIVATIONS
from paxml_moe.kernels.expert_mlp.unfused.xla import Kernels
from paxml_moe.kernels.op_spec import XLA_FALLBACK, XLA_ON_CPU, Case, Implementation, OpSpec
from paxml_moe.kernels.quantization import DenseSpec

CPU_ROW_TILE, _FALLBACK_ROW_TILE = 512, 1024
_GPU_UNIT = 64  # The tuned GPU kernels take widths that are multiples of this.
FUSED, UNFUSED = 'fused Hopper kernels', 'Hopper grouped matmuls'
_implementation = functools.partial(Implementation, 'experts')


@dataclasses.dataclass(frozen=True)
class ExpertsSpec(OpSpec):
  """Experts of D × F matrices. A tile size that is None takes its default.

  Attributes:
    wants_3d: Whether tokens are to travel in the 3D layout.
    token_dtype: The fp8 dtype in which the tokens arrive, if any.
    matmul_dtype: The 8-bit dtype of the matmuls' operands, if any.
    options: The activation, biases and LoRA rank. None for a custom `ExpertBank`.
    decodes: Whether each sequence has just one token.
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
  options: ExpertOptions | None = None
  decodes: bool = False

  def implementation(self, target: Backend) -> Implementation:
    impl = self._fastest(target)
    if self.matmul_dtype:
      impl = _in_eight_bits(impl, target, self.matmul_dtype)
    notes = list(impl.notes)
    if impl.is_tuned and impl.name != FUSED and self.options:
      notes += ['biases are added by XLA'] * self.options.has_biases
      notes += ['LoRA adapters use the XLA fallback'] * bool(self.options.lora_rank)
    if self.wants_3d and not impl.code.takes_3d:
      notes.append('ring_3d acts as ring')
    return dataclasses.replace(impl, notes=tuple(notes))

  def case(self, target: Backend) -> Case:
    sizes = self.dtype, self.width, self._local_hidden
    problem = ExpertsProblem(*sizes, self.options or SWIGLU, self.token_dtype)
    return problem.case(self.implementation(target).code)

  @property
  def _local_hidden(self) -> int:
    return self.hidden // sharding.num_shards('mlp')

  def _fastest(self, target: Backend) -> Implementation:
    fallback = _implementation(XLA_FALLBACK, Kernels(self.row_tile or _FALLBACK_ROW_TILE))
    if 'experts' in target.plain:
      return fallback
    if target.name == 'cpu':
      return _implementation(XLA_ON_CPU, CpuKernels(self.row_tile or CPU_ROW_TILE))
    if target.name == 'gpu':
      reason = mosaic_gpu.unsupported_reason(target.device_kind, self.dtype)
      if odd := [width for width in (self.width, self._local_hidden) if width % _GPU_UNIT]:
        reason = reason or f'the tuned kernels take widths that {_GPU_UNIT} divides, not {odd[0]}'
      if reason:
        return dataclasses.replace(fallback, unsupported_reason=reason)
    candidates = self._on_gpu(target) if target.name == 'gpu' else [self._on_tpu(target)]
    impl = next((impl for impl in candidates if impl.name not in target.failed), fallback)
    if impl is not candidates[0]:
      return dataclasses.replace(impl, unsupported_reason='a faster kernel has failed its check')
    return impl

  def _on_gpu(self, target: Backend) -> list[Implementation]:
    """The tuned implementations for this GPU, fastest first."""
    kernels = gpu.TokamaxKernels(self.row_tile or _FALLBACK_ROW_TILE, target.device_kind)
    notes = ('the weight gradient uses the XLA fallback',)
    by_tokamax = _implementation("tokamax's grouped matmul", kernels, is_tuned=True, notes=notes)
    if mosaic_gpu.generation(target.device_kind) != mosaic_gpu.HOPPER:
      return [by_tokamax]

    def on_hopper(name: str, is_fused: bool, *notes: str) -> Implementation:
      if self.row_tile not in (None, gpu.ROW_TILE):
        notes += (f'tiles have {gpu.ROW_TILE} rows, so row_tile={self.row_tile} has no effect',)
      kernels = gpu.HopperKernels(gpu.ROW_TILE, is_fused)
      return _implementation(name, kernels, is_tuned=True, notes=notes)

    if reason := self._why_not_fused():
      return [on_hopper(UNFUSED, False, f'not fused, as {reason}'), by_tokamax]
    return [on_hopper(FUSED, True), on_hopper(UNFUSED, False), by_tokamax]

  def _why_not_fused(self) -> str | None:
    if self.decodes:
      return 'that would copy the weights for every token'
    if self.options is None:
      return 'the experts are a custom ExpertBank'
    if (name := self.options.activation.activation) not in ACTIVATIONS:
      return f'the kernels lack the activation {name}'
    return f'tokens are wider than {gpu.MAX_WIDTH:,}' if self.width > gpu.MAX_WIDTH else None

  def _on_tpu(self, target: Backend) -> Implementation:
    from paxml_moe.kernels.expert_mlp.unfused.tpu import PallasKernels  # Pallas is slow to import.

    chip = chips.of_kind(target.device_kind)
    defaults = chip.expert_tiles if isinstance(chip, chips.Tpu) else chips.DEFAULT_EXPERT_TILES
    given = self.row_tile, self.tpu_inner_tile, self.tpu_column_tile
    rows, inner, outer = (size or default for size, default in zip(given, defaults, strict=True))
    return _implementation(
      'Pallas grouped matmul', PallasKernels(rows, inner, outer), is_tuned=True
    )


def _in_eight_bits(impl: Implementation, target: Backend, dtype: str) -> Implementation:
  """The implementation with operands in `dtype`, or else with the reason why it cannot be."""
  dense = DenseSpec(dtype).implementation(target)
  reason = dense.unsupported_reason
  if not reason and impl.is_tuned and target.name == 'gpu':
    reason = 'the tuned kernels take no 8-bit operands (PLAIN_KERNELS=experts does)'
  if reason:
    reason = ' and '.join(filter(None, (impl.unsupported_reason, reason)))
    return dataclasses.replace(impl, name=f'{impl.name}, not in {dtype}', unsupported_reason=reason)
  kernels = dataclasses.replace(impl.code, quantizer=dense.code)
  return dataclasses.replace(impl, code=kernels, notes=(*impl.notes, dense.name))
