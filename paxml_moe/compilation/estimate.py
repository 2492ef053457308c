"""An estimate of a step's time from what a device has to do. No accelerator has checked it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paxml_moe.hardware.chips import Chip, Gpu, Tpu

# The share of its published speed at which a unit is taken to work. For matmuls, the rest stands
# for the elementwise work around them.
_EFFICIENCY = 0.7
_TORUS_SIDE = 4  # The shortest side of a torus that wraps around.


class Transfer(NamedTuple):
  """What one device sends in a step, to a group of this size."""

  bytes: float
  group_size: int
  overlapped: bool  # Whether computation goes on meanwhile.
  nodes: int = 1  # How many nodes of GPUs the group spans.
  is_all_to_all: bool = False

  @property
  def bytes_between_nodes(self) -> float:
    """In a gather or a reduction, the devices of a node share what it has to exchange."""
    if self.nodes == 1:
      return 0
    peers_elsewhere = (self.nodes - 1) * (self.group_size / self.nodes if self.is_all_to_all else 1)
    return self.bytes * peers_elsewhere / (self.group_size - 1)


def step_seconds(
  chip: Chip, flops: float, memory_bytes: float, transfers: Sequence[Transfer]
) -> float:
  """Overlapped transfers hide behind the matmuls. All else adds to them.

  `memory_bytes` is what a device reads and writes in work that is not a matmul.
  """

  def sending(overlapped: bool) -> float:
    return sum(_sending_seconds(chip, one) for one in transfers if one.overlapped == overlapped)

  busy = max(flops / chip.flops_per_second, sending(True))
  return (busy + sending(False) + memory_bytes / chip.hbm_bytes_per_second) / _EFFICIENCY


def mean_hops(chip: Chip, group_size: int) -> float:
  """Between two devices of a group. A GPU's switches make it one."""
  if not isinstance(chip, Tpu):
    return 1
  axes = _torus_axes(chip, group_size)
  return max(axes * group_size ** (1 / axes) / 4, 1)


def _torus_axes(chip: Tpu, group_size: int) -> float:
  """How many axes of the torus a group of devices spans."""
  return min(max(math.log(group_size, _TORUS_SIDE), 1), chip.torus_dims)


def _sending_seconds(chip: Chip, transfer: Transfer) -> float:
  one_way = chip.link_bytes_per_second / 2
  if isinstance(chip, Tpu):
    return transfer.bytes / (one_way * _torus_axes(chip, transfer.group_size) / chip.torus_dims)
  assert isinstance(chip, Gpu)
  between = transfer.bytes_between_nodes
  return max((transfer.bytes - between) / one_way, between / (chip.network_bytes_per_second / 2))
