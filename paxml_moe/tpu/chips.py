"""Each TPU generation: its published figures, and our defaults for it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

GIB = 2**30

# Two ways to let matmuls go on while weights and gradients travel. tpu7x does the second unasked.
# The compiler warns that the first can give wrong results on any chip but v5e.
_FUSE_GATHERS = dict.fromkeys(
  (
    'xla_enable_async_all_gather',
    'xla_tpu_enable_async_collective_fusion',
    'xla_tpu_enable_async_collective_fusion_fuse_all_gather',
    'xla_tpu_enable_async_collective_fusion_multiple_steps',
    'xla_tpu_overlap_compute_collective_tc',
  ),
  True,
)
_USE_SPARSE_CORES = {
  f'xla_tpu_enable_sparse_core_collective_offload_{name}': True
  for name in (
    'all_gather',
    '2d_all_gather',
    '3d_all_gather',
    'reduce_scatter',
    'nd_reduce_scatter',
    'all_reduce',
  )
}
DEFAULT_EXPERT_TILES = (256, 1024, 512)


@dataclasses.dataclass(frozen=True, eq=False)
class Chip:
  """Figures are per JAX device.

  Attributes:
    device_kinds: What JAX calls it.
    flops_per_second: In bfloat16.
    hbm_bytes: What the compiler lets a program use.
    link_bytes_per_second: Over all its links, in both directions.
    cores_per_device: What the number in a slice's name counts.
    expert_tiles: Rows, inner and columns of the grouped matmul. A tile of r rows does r FLOPs per
      byte of weights, so chips that multiply faster for their memory's speed get taller ones.
    xla_flags: Compiler options for the training step.
  """

  name: str
  device_kinds: tuple[str, ...]
  flops_per_second: float
  hbm_bytes: int
  hbm_bytes_per_second: float
  link_bytes_per_second: float
  cores_per_device: int = 1
  devices_per_chip: int = 1
  config_name: str | None = None
  torus_dims: int = 2
  expert_tiles: tuple[int, int, int] = DEFAULT_EXPERT_TILES
  xla_flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)


CHIPS = (
  Chip(
    'v5e',
    ('TPU v5 lite', 'TPU v5e'),
    flops_per_second=197e12,
    hbm_bytes=int(15.75 * GIB),
    hbm_bytes_per_second=819e9,
    link_bytes_per_second=400e9,
    xla_flags=_FUSE_GATHERS,
  ),
  Chip(
    'v5p',
    ('TPU v5', 'TPU v5p'),
    flops_per_second=459e12,
    hbm_bytes=95 * GIB,
    hbm_bytes_per_second=2765e9,
    link_bytes_per_second=1200e9,
    cores_per_device=2,
    config_name='megacore',
    torus_dims=3,
    expert_tiles=(256, 2048, 1024),
    xla_flags=_USE_SPARSE_CORES,
  ),
  Chip(
    'v6e',
    ('TPU v6 lite', 'TPU v6e'),
    flops_per_second=918e12,
    hbm_bytes=int(31.24 * GIB),
    hbm_bytes_per_second=1638e9,
    link_bytes_per_second=800e9,
    expert_tiles=(512, 2048, 1024),
    xla_flags=_USE_SPARSE_CORES,
  ),
  Chip(
    'tpu7x',
    ('TPU7x',),
    flops_per_second=2307e12 / 2,
    hbm_bytes=int(94.74 * GIB),
    hbm_bytes_per_second=7380e9 / 2,
    link_bytes_per_second=1200e9 / 2,
    devices_per_chip=2,
    config_name='default',
    torus_dims=3,
    expert_tiles=(512, 1024, 1024),
  ),
)


def of_kind(device_kind: str) -> Chip | None:
  return next((chip for chip in CHIPS if device_kind in chip.device_kinds), None)
