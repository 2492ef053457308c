"""TPU slices by their Cloud names, as devices that the real compiler accepts."""

import dataclasses
import functools
from typing import Any

import jax

from paxml_moe import host
from paxml_moe.errors import RunError, UserError, suggest
from paxml_moe.tpu.chips import CHIPS, Chip

_GRIDS = {
  2: {4: '2x2', 8: '2x4', 16: '4x4', 32: '4x8', 64: '8x8', 128: '8x16', 256: '16x16'},
  3: {
    4: '2x2x1',
    8: '2x2x2',
    16: '2x2x4',
    32: '2x4x4',
    64: '4x4x4',
    128: '4x4x8',
    256: '4x8x8',
    512: '8x8x8',
    1024: '8x8x16',
    2048: '8x16x16',
    4096: '16x16x16',
  },
}


class MissingCompiler(RunError):
  """The compiler of a topology's chip is not installed."""


@dataclasses.dataclass(frozen=True)
class Topology:
  """Equal slices of `num_chips` chips each."""

  chip: Chip
  num_chips: int
  num_slices: int = 1

  @property
  def num_devices(self) -> int:
    """In all slices."""
    return self.num_slices * self.num_chips * self.chip.devices_per_chip

  @property
  def name(self) -> str:
    """Of one slice."""
    cores = self.num_chips * self.chip.devices_per_chip * self.chip.cores_per_device
    return f'{self.chip.name}-{cores}'

  @property
  def abstract_device(self) -> jax.sharding.AbstractDevice:
    """Enough to trace and lower for, with no compiler."""
    return jax.sharding.AbstractDevice(self.chip.device_kinds[0], self.chip.cores_per_device, 'tpu')

  @property
  def has_compiler(self) -> bool:
    return host.has_tpu_library()

  @property
  def how_to_compile(self) -> str:
    return f"To compile for {self.name}, install the tpu extra: pip install '.[tpu]'"

  def devices(self) -> list[Any]:
    """Devices that can be compiled for but not run on."""
    if not self.has_compiler:
      raise MissingCompiler(self.how_to_compile)
    return _tpu_devices(self)


_TOPOLOGIES = {
  topology.name: topology
  for chip in CHIPS
  for topology in (Topology(chip, num_chips) for num_chips in _GRIDS[chip.torus_dims])
}


def find(name: str, num_slices: int = 1) -> Topology:
  if name not in _TOPOLOGIES:
    raise UserError(f'Unknown TOPOLOGY {name!r}. {suggest(name, _TOPOLOGIES)}')
  return dataclasses.replace(_TOPOLOGIES[name], num_slices=num_slices)


@functools.cache
def _tpu_devices(topology: Topology) -> list[Any]:
  chip = topology.chip
  host.prepare_tpu_compiler()
  from jax.experimental import topologies

  grid = _GRIDS[chip.torus_dims][topology.num_chips]
  options: dict[str, Any] = {}
  if chip.config_name:
    options['chip_config_name'] = chip.config_name
  if chip.torus_dims == 3 and topology.num_chips >= 64:
    options['wrap'] = (True,) * 3
  return topologies.get_topology_desc(
    platform='tpu',
    topology_name=f'{chip.name}:{grid}',
    chips_per_host_bounds=(2, 2, 1),
    num_slices=topology.num_slices,
    **options,
  ).devices
