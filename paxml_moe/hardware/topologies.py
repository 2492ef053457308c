"""TPU slices and GPU clusters by name, as devices that the real compilers accept."""

import dataclasses
import functools
import importlib.metadata
import math
import re
from typing import Any

import jax

from paxml_moe.errors import RunError, UserError, suggest
from paxml_moe.hardware import host
from paxml_moe.hardware.chips import GPUS, TPUS, Gpu, Tpu

_MAX_GPUS = 16_384
# The shapes of TPU slices, by the number of torus dimensions and then by the number of chips.
_GRIDS = {
  dims: {math.prod(map(int, grid.split('x'))): grid for grid in grids.split()}
  for dims, grids in {
    2: '2x2 2x4 4x4 4x8 8x8 8x16 16x16',
    3: '2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16 16x16x16',
  }.items()
}


class MissingCompiler(RunError):
  """The compiler of a topology's chip is not installed."""


@dataclasses.dataclass(frozen=True)
class Topology:
  """Equal slices of `num_chips` chips each."""

  chip: Tpu | Gpu
  num_chips: int
  num_slices: int = 1

  @property
  def name(self) -> str:
    """The name of one slice. As on Google Cloud, the number in a TPU's name counts cores."""
    cores = self.chip.cores_per_device if isinstance(self.chip, Tpu) else 1
    return f'{self.chip.name}-{self.num_devices // self.num_slices * cores}'

  @property
  def num_devices(self) -> int:
    """The number of JAX devices in all slices."""
    per_chip = self.chip.devices_per_chip if isinstance(self.chip, Tpu) else 1
    return self.num_slices * self.num_chips * per_chip

  @property
  def abstract_device(self) -> jax.sharding.AbstractDevice:
    """A description that is enough to trace and lower for, with no compiler."""
    chip = self.chip
    return jax.sharding.AbstractDevice(chip.device_kinds[0], chip.cores_per_device, chip.platform)

  @property
  def has_compiler(self) -> bool:
    return host.has_tpu_library() if isinstance(self.chip, Tpu) else host.has_cuda_plugin()

  @property
  def compiler_release(self) -> str:
    """The libraries that decide what a step compiles to, with their versions."""
    if isinstance(self.chip, Tpu):
      return f'libtpu {importlib.metadata.version("libtpu")}'
    tokamax = next(iter(importlib.metadata.distributions(name='tokamax')), None)
    return f'jax {jax.__version__}' + (f' and tokamax {tokamax.version}' if tokamax else '')

  @property
  def how_to_compile(self) -> str:
    extra = 'tpu' if isinstance(self.chip, Tpu) else 'cuda'
    return f"To compile for {self.name}, install the {extra} extra: pip install '.[{extra}]'"

  def devices(self) -> list[Any]:
    """Devices that can be compiled for but not run on."""
    if not self.has_compiler:
      raise MissingCompiler(self.how_to_compile)
    return _devices(self)


_TPU_SLICES = {
  topology.name: topology
  for chip in TPUS
  for topology in (Topology(chip, num_chips) for num_chips in _GRIDS[chip.torus_dims])
}


def find(name: str, num_slices: int = 1) -> Topology:
  if name in _TPU_SLICES:
    return dataclasses.replace(_TPU_SLICES[name], num_slices=num_slices)
  for chip in GPUS:
    if found := re.fullmatch(rf'{chip.name}-([1-9]\d*)', name):
      count = int(found[1])
      if count > _MAX_GPUS or (count > chip.per_node and count % chip.per_node):
        raise UserError(
          f'TOPOLOGY {name} is not valid: give up to {chip.per_node} GPUs, or whole nodes of '
          f'{chip.per_node} up to {_MAX_GPUS} GPUs.'
        )
      return Topology(chip, count, num_slices)
  usual = [f'{chip.name}-{2**power}' for chip in GPUS for power in range(11)]
  raise UserError(f'Unknown TOPOLOGY {name!r}. {suggest(name, [*_TPU_SLICES, *usual])}')


@functools.cache
def _devices(topology: Topology) -> list[Any]:
  from jax.experimental import topologies

  chip, num_chips = topology.chip, topology.num_chips
  if isinstance(chip, Gpu):
    per_node = min(num_chips, chip.per_node)
    # NVLink domains x processes in each x GPUs in each. XLA compiles differently across domains.
    nodes = f'{topology.num_devices // per_node}x1x{per_node}'
    options: dict[str, Any] = {'target_config': _target_config(chip), 'topology': nodes}
    return topologies.get_topology_desc(topology.name, 'cuda', **options).devices
  host.prepare_tpu_compiler()
  options = {'chips_per_host_bounds': (2, 2, 1), 'num_slices': topology.num_slices}
  if chip.config_name:
    options['chip_config_name'] = chip.config_name
  if chip.torus_dims == 3 and num_chips >= 64:
    options['wrap'] = (True,) * 3
  name = f'{chip.name}:{_GRIDS[chip.torus_dims][num_chips]}'
  return topologies.get_topology_desc(name, 'tpu', **options).devices


def _target_config(gpu: Gpu) -> str:
  """The device properties that XLA would read from a real GPU, as a `GpuTargetConfigProto`."""
  major, minor = divmod(round(10 * gpu.capability), 10)
  features = 'ACCELERATED_FEATURES' if major >= 9 else 'NONE'
  return f"""
    platform_name: "CUDA"
    device_description_str: "{gpu.device_kinds[0]}"
    dnn_version_info {{ major: 9 minor: 12 }}
    runtime_version {{ major: 13 }}  # Without it, XLA upcasts cuBLAS's fp8 operands.
    gpu_device_info {{
      cuda_compute_capability {{ major: {major} minor: {minor} feature_extension: {features} }}
      core_count: {gpu.cores_per_device}
      fpus_per_core: {64 if gpu.capability == 8 else 128}
      clock_rate_ghz: {gpu.clock_ghz}
      device_memory_size: {gpu.hbm_bytes}
      memory_bandwidth: {round(gpu.hbm_bytes_per_second)}
      l2_cache_size: {round(gpu.l2_mib * 2**20)}
      shared_memory_per_core: {gpu.shared_kib * 2**10}
      shared_memory_per_block_optin: {(gpu.shared_kib - 1) * 2**10}
      shared_memory_per_block: {48 * 2**10}
      registers_per_core_limit: {2**16}
      registers_per_block_limit: {2**16}
      threads_per_warp: 32
      threads_per_block_limit: 1024
      threads_per_core_limit: {1536 if gpu.capability == 8.9 else 2048}
      block_dim_limit_x: {2**31 - 1}
      block_dim_limit_y: {2**16 - 1}
      block_dim_limit_z: {2**16 - 1}
    }}
  """
