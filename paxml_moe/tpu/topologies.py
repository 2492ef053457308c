"""TPU slices by their Cloud names, as devices that the real compiler accepts."""

import dataclasses
import functools
import re
from typing import Any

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


@dataclasses.dataclass(frozen=True)
class Topology:
  """One slice."""

  chip: Chip
  num_chips: int

  @property
  def num_devices(self) -> int:
    return self.num_chips * self.chip.devices_per_chip

  @property
  def name(self) -> str:
    return f'{self.chip.name}-{self.num_devices * self.chip.cores_per_device}'


_TOPOLOGIES = {
  topology.name: topology
  for chip in CHIPS
  for topology in (Topology(chip, num_chips) for num_chips in _GRIDS[chip.torus_dims])
}


def find(name: str) -> Topology:
  if name not in _TOPOLOGIES:
    raise UserError(f'Unknown TOPOLOGY {name!r}. {suggest(name, _TOPOLOGIES)}')
  return _TOPOLOGIES[name]


@functools.cache
def devices(name: str, num_slices: int = 1) -> list[Any]:
  """Devices that can be compiled for but not run on."""
  topology = find(name)
  chip = topology.chip
  host.prepare_tpu_compiler()
  from jax.experimental import topologies

  grid = _GRIDS[chip.torus_dims][topology.num_chips]
  options: dict[str, Any] = {}
  if chip.config_name:
    options['chip_config_name'] = chip.config_name
  if chip.torus_dims == 3 and topology.num_chips >= 64:
    options['wrap'] = (True,) * 3
  try:
    description = topologies.get_topology_desc(
      platform='tpu',
      topology_name=f'{chip.name}:{grid}',
      chips_per_host_bounds=(2, 2, 1),
      num_slices=num_slices,
      **options,
    )
  except RuntimeError as error:
    if re.search('libtpu|not installed', str(error)):
      raise RunError(
        'Compiling for a TPU needs libtpu, which exists for Linux on x86-64: '
        f'pip install "jax[tpu]". ({error})'
      ) from error
    raise
  return description.devices
