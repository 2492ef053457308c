"""Each kind of TPU and GPU: its published specs, and our defaults for it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from paxml_moe.hardware import host

GIB = 2**30

# Two sets of TPU flags that overlap collectives with matmuls. The compiler warns that collective
# fusion can give wrong results on any chip but v5e. SparseCore offload is the default on tpu7x.
_FUSE_GATHERS = {
  'xla_enable_async_all_gather': True,
  'xla_tpu_enable_async_collective_fusion': True,
  'xla_tpu_enable_async_collective_fusion_fuse_all_gather': True,
  'xla_tpu_enable_async_collective_fusion_multiple_steps': True,
  'xla_tpu_overlap_compute_collective_tc': True,
}
_USE_SPARSE_CORES = {
  'xla_tpu_enable_sparse_core_collective_offload_all_gather': True,
  'xla_tpu_enable_sparse_core_collective_offload_2d_all_gather': True,
  'xla_tpu_enable_sparse_core_collective_offload_3d_all_gather': True,
  'xla_tpu_enable_sparse_core_collective_offload_reduce_scatter': True,
  'xla_tpu_enable_sparse_core_collective_offload_nd_reduce_scatter': True,
  'xla_tpu_enable_sparse_core_collective_offload_all_reduce': True,
}
_TPU_FLAGS = {'v5e': _FUSE_GATHERS, 'v5p': _USE_SPARSE_CORES, 'v6e': _USE_SPARSE_CORES}
DEFAULT_EXPERT_TILES = (256, 1024, 512)
# XLA flags that decide a GPU's rounding. Evaluation, scoring and sampling get them too.
GPU_NUMERICS_FLAGS = {
  # Dense matmuls go to cuBLAS, which avoids autotuning dozens of Triton kernels for each one.
  'xla_gpu_enable_triton_gemm': False,
  # Two runs give the same bits: no atomic float additions, and no kernel is chosen by timing it.
  'xla_gpu_exclude_nondeterministic_ops': True,
}
_GPU_FLAGS = GPU_NUMERICS_FLAGS | {
  # Stops XLA from merging matmuls that share an input, which costs extra concatenations and slices.
  'xla_gpu_dot_merger_threshold_mb': 0,
  # Overlaps collectives with matmuls. It costs memory, so it is turned off on a single GPU.
  'xla_gpu_enable_latency_hiding_scheduler': True,
}
_ONE_GPU_FLAGS = _GPU_FLAGS | {
  'xla_gpu_enable_latency_hiding_scheduler': False,
  # When weights fill most of the memory, this pass repeats many small kernels and saves nothing.
  'xla_disable_hlo_passes': 'rematerialization',
}

# The flags without which a ragged all-to-all hangs or fails, and the first jaxlib that knows each.
# Every function that is compiled for several GPUs gets them.
GPU_EXCHANGE_FLAGS = {
  # The kernel that synchronizes through NCCL hangs on jax 0.11 and 0.12, and crashes above 32 GPUs.
  'xla_gpu_experimental_ragged_all_to_all_use_barrier_with_nccl': (False, (0, 10, 2)),
  # Where GPUs cannot write to each other's memory, XLA raises an error unless it may use NCCL.
  'xla_gpu_allow_ragged_all_to_all_nccl_send_recv_fallback': (True, (0, 11, 1)),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Chip:
  """An accelerator's specs, per JAX device.

  Attributes:
    device_kinds: The values of `jax.Device.device_kind` for this chip.
    flops_per_second: Its peak rate in bfloat16.
    hbm_bytes: For a TPU, what the compiler lets a program use. For a GPU, what CUDA reports,
      which is less than the nominal size by what ECC and the driver keep.
    link_bytes_per_second: The bandwidth of all its links within a slice or a node, in both
      directions.
    network_bytes_per_second: The bandwidth to other slices or nodes, in both directions.
    host_bytes_per_second: The bandwidth to its host's memory, in both directions.
    cores_per_device: A TPU's TensorCores, or a GPU's multiprocessors.
    fast_dtypes: The 8-bit dtypes whose matmuls run at least twice as fast as bfloat16's.
    xla_flags: Compiler options for the training step.
  """

  name: str
  device_kinds: tuple[str, ...]
  flops_per_second: float
  hbm_bytes: int
  hbm_bytes_per_second: float
  link_bytes_per_second: float
  network_bytes_per_second: float
  host_bytes_per_second: float
  cores_per_device: int
  _: dataclasses.KW_ONLY
  fast_dtypes: tuple[str, ...] = ('int8',)
  xla_flags: Mapping[str, Any]

  platform: ClassVar[str]  # The value of `jax.Device.platform`.

  @property
  def capacity_bytes(self) -> int:
    """The memory that a step may use."""
    return self.hbm_bytes


@dataclasses.dataclass(frozen=True, eq=False)
class Tpu(Chip):
  """A TPU generation.

  Attributes:
    config_name: The `chip_config_name` that libtpu needs to compile for it, if any.
    expert_tiles: The (m, k, n) tile sizes of the grouped matmul. A tile does m FLOPs per byte of
      weights, so chips with more FLOP/s for their memory bandwidth get a larger m.
  """

  devices_per_chip: int
  torus_dims: int
  config_name: str | None = None
  expert_tiles: tuple[int, int, int] = DEFAULT_EXPERT_TILES

  platform: ClassVar[str] = 'tpu'


@dataclasses.dataclass(frozen=True, eq=False)
class Gpu(Chip):
  """An NVIDIA GPU, eight to a node: an SXM module as in a DGX, or a PCIe card with no NVLink.

  Attributes:
    capability: Its compute capability (CC), such as 8.9.
    shared_kib: The shared memory of one multiprocessor.
  """

  capability: float
  shared_kib: int
  l2_mib: float
  clock_ghz: float

  platform: ClassVar[str] = 'gpu'
  per_node: ClassVar[int] = 8

  @property
  def capacity_bytes(self) -> int:
    return int(self.hbm_bytes * host.gpu_memory_share())


# Each chip's numeric fields, in the order in which `Chip` and then `Tpu` or `Gpu` declare them.
# A tpu7x chip is two devices, so it has half the published rates. Two A100s share one PCIe link.
# The L40S and the RTX 4090 talk over PCIe 4.0, the 4090 through host memory at half the rate.
# A node of L40Ss is assumed to share 200 Gbit/s of network, and each 4090 to have 10.
# fmt: off
_SPECS: dict[str, tuple[Any, ...]] = {
  #                                      ------ bytes per second ------
  # TPU     FLOP/s     HBM bytes         HBM     links   network host  cores  devices  torus dims
  'v5e':   (197e12,    int(15.75 * GIB), 819e9,  400e9,  6.25e9, 32e9, 1,     1,       2),
  'v5p':   (459e12,    95 * GIB,         2765e9, 1200e9, 12.5e9, 32e9, 2,     1,       3),
  'v6e':   (918e12,    int(31.24 * GIB), 1638e9, 800e9,  25e9,   64e9, 1,     1,       2),
  'tpu7x': (1153.5e12, int(94.74 * GIB), 3690e9, 600e9,  12.5e9, 32e9, 1,     2,       3),

  # GPU       FLOP/s   HBM bytes        HBM     links   network host   cores CC   shared L2   GHz
  'a100':    (312e12,  85_100_068_864,  2039e9, 600e9,  50e9,   32e9,  108,  8,   164, 40,    1.41),
  'h100':    (989e12,  84_942_979_072,  3352e9, 900e9,  100e9,  128e9, 132,  9,   228, 50,    1.98),
  'h200':    (989e12,  141 * GIB,       4800e9, 900e9,  100e9,  128e9, 132,  9,   228, 50,    1.98),
  'b200':    (2250e12, 191_502_876_672, 7672e9, 1800e9, 100e9,  128e9, 148,  10,  228, 126.5,1.965),
  'l40s':    (362e12,  47_576_711_168,  864e9,  64e9,   6.25e9, 64e9,  142,  8.9, 100, 96,    2.52),
  'rtx4090': (165e12,  24_080 * 2**20,  1008e9, 32e9,   2.5e9,  64e9,  128,  8.9, 100, 72,    2.52),
}
# fmt: on
_FP8, _INT8 = ('float8_e4m3fn',), ('int8',)


def _tpu(name: str, *kinds: str, **fields: Any) -> Tpu:
  return Tpu(name, kinds, *_SPECS[name], xla_flags=_TPU_FLAGS.get(name, {}), **fields)


def _gpu(name: str, *kinds: str, fast_dtypes: tuple[str, ...] = _FP8 + _INT8) -> Gpu:
  return Gpu(name, kinds, *_SPECS[name], fast_dtypes=fast_dtypes, xla_flags=_GPU_FLAGS)


TPUS = (
  _tpu('v5e', 'TPU v5 lite', 'TPU v5e'),
  _tpu('v5p', 'TPU v5', 'TPU v5p', config_name='megacore', expert_tiles=(256, 2048, 1024)),
  _tpu('v6e', 'TPU v6 lite', 'TPU v6e', expert_tiles=(512, 2048, 1024)),
  _tpu('tpu7x', 'TPU7x', config_name='default', expert_tiles=(512, 1024, 1024), fast_dtypes=_FP8),
)
GPUS = (
  _gpu('a100', 'NVIDIA A100-SXM4-80GB', fast_dtypes=_INT8),
  _gpu('h100', 'NVIDIA H100 80GB HBM3'),
  _gpu('h200', 'NVIDIA H200', 'NVIDIA H200 141GB HBM3e'),
  _gpu('b200', 'NVIDIA B200'),
  _gpu('l40s', 'NVIDIA L40S'),
  _gpu('rtx4090', 'NVIDIA GeForce RTX 4090'),
)


def of_kind(device_kind: str) -> Tpu | Gpu | None:
  return next((chip for chip in TPUS + GPUS if device_kind in chip.device_kinds), None)


def default_xla_flags(platform: str, device_kind: str, num_devices: int) -> Mapping[str, Any]:
  """The default XLA flags for a chip. Every GPU gets the same, even one whose specs we lack."""
  if platform == 'gpu':
    return _GPU_FLAGS | _known_exchange_flags() if num_devices > 1 else _ONE_GPU_FLAGS
  if platform == 'cpu':
    return host.ORDERED_CPU_SCHEDULE if num_devices > 1 else {}
  return chip.xla_flags if (chip := of_kind(device_kind)) else {}


def _known_exchange_flags() -> dict[str, Any]:
  """XLA refuses to compile with a flag that it does not know."""
  release = host.jaxlib_release()
  return {name: value for name, (value, since) in GPU_EXCHANGE_FLAGS.items() if release >= since}
