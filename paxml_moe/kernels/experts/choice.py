"""The expert kernels for a back end, and their default tile sizes."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from paxml_moe import sharding
from paxml_moe.hardware import chips
from paxml_moe.kernels import eight_bit
from paxml_moe.kernels.backend import Backend
from paxml_moe.kernels.experts import gpu, layout
from paxml_moe.kernels.experts.cpu import CpuKernels
from paxml_moe.kernels.experts.matmul import grouped_matmul
from paxml_moe.kernels.experts.plain import Kernels
from paxml_moe.kernels.experts.quantization import Quantizer
from paxml_moe.kernels.experts.ring import Ring
from paxml_moe.kernels.paths import Case, Path, Use

CPU_ROW_TILE, _PLAIN_ROW_TILE = 512, 1024
_TRIAL_TOKENS = 1500
_path = functools.partial(Path, 'experts')


@dataclasses.dataclass(frozen=True)
class ExpertsUse(Use):
  """Experts of D × F matrices. A tile size that is None takes its default.

  Attributes:
    wants_3d: Whether tokens are to travel in the 3D layout.
    token_dtype: The fp8 dtype in which they arrive, if they do.
    matmul_dtype: The 8 bits in which they are to multiply, if any.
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

  def path(self, target: Backend) -> Path:
    ragged = target.name != 'cpu' and target.device_kind != 'cpu' and not target.interpret
    if 'experts' in target.plain:
      path = self._plain(ragged)
    elif target.failed & {'Pallas grouped matmul', "tokamax's grouped matmul"}:
      path = self._plain(ragged, 'the tuned kernel failed its check')
    elif target.name == 'cpu':
      path = _path('a loop over live tiles', CpuKernels(self.row_tile or CPU_ROW_TILE, ragged))
    else:
      path = self._on_tpu(target, ragged) if target.name == 'tpu' else self._on_gpu(target, ragged)
    if self.matmul_dtype:
      path = _in_eight_bits(path, target, self.matmul_dtype)
    if self.wants_3d and not path.code.takes_3d:
      return dataclasses.replace(path, notes=(*path.notes, 'ring_3d acts as ring'))
    return path

  def case(self, target: Backend) -> Case:
    """Four experts with uneven loads, one of them idle, in a buffer with room to spare."""
    ids = np.random.default_rng(0).choice([-1, 0, 0, 0, 2, 3, 3], (_TRIAL_TOKENS, 2))
    hidden = self._local_hidden

    def job(kernels: Kernels, *arrays: jax.Array) -> Any:
      *inputs, grad = arrays
      quantizer = Quantizer.for_tokens(self.token_dtype)
      ring = Ring(kernels, self.width, kernels.needs_3d, token_quantizer=quantizer)
      plan = kernels.plan(jnp.asarray(ids), 4, ids.size)

      def run(x: jax.Array, gate: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
        rows = ring.spread(layout.convert(x, ring.width, ring.three_d), plan)
        gated, linear = grouped_matmul(kernels, [rows], [[gate, up]], plan, (hidden,))
        (rows,) = grouped_matmul(kernels, [gated - 2 * linear], [[down]], plan, rows.shape[1:])
        return layout.flatten(ring.collect(rows, plan), ring.width)

      y, pullback = jax.vjp(run, *inputs)
      return y, pullback(grad)

    tokens, gate = (_TRIAL_TOKENS, self.width), (4, self.width, hidden)
    shapes = [tokens, gate, gate, (4, hidden, self.width), tokens]
    return Case(
      functools.partial(job, self.path(target).code),
      functools.partial(job, self._plain(False).code),
      lambda random: [random.standard_normal(shape).astype(self.dtype) for shape in shapes],
      '8 bits' if self.matmul_dtype else self.dtype,
    )

  @property
  def _local_hidden(self) -> int:
    return self.hidden // sharding.num_shards('mlp')

  def _plain(self, ragged: bool, obstacle: str | None = None) -> Path:
    kernels = Kernels(self.row_tile or _PLAIN_ROW_TILE, ragged)
    return _path('plain tiles', kernels, obstacle=obstacle)

  def _on_gpu(self, target: Backend, ragged: bool) -> Path:
    if obstacle := gpu.obstacle(target.device_kind, self.dtype, (self.width, self._local_hidden)):
      return self._plain(ragged, obstacle)
    kernels = gpu.MosaicKernels(self.row_tile or _PLAIN_ROW_TILE, ragged, target.device_kind)
    notes = ("the weights' gradient takes plain tiles",)
    return _path("tokamax's grouped matmul", kernels, is_tuned=True, notes=notes)

  def _on_tpu(self, target: Backend, ragged: bool) -> Path:
    from paxml_moe.kernels.experts.tpu import PallasKernels  # Pallas is slow to import.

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


def _in_eight_bits(path: Path, target: Backend, dtype: str) -> Path:
  reason = eight_bit.obstacle(target, dtype)
  if not reason and isinstance(path.code, gpu.MosaicKernels):
    reason = 'tokamax has no kernel for two 8-bit operands (PLAIN_KERNELS=experts has one)'
  if reason:
    obstacle = ' and '.join(filter(None, (path.obstacle, reason)))
    return dataclasses.replace(path, name=f'{path.name}, not in {dtype}', obstacle=obstacle)
  rounding = eight_bit.Rounding.on(target, dtype)
  kernels = dataclasses.replace(path.code, rounding=rounding)
  return dataclasses.replace(path, code=kernels, notes=(*path.notes, eight_bit.describe(rounding)))
