"""An estimate of a step's time from what a device has to do. No accelerator has checked it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paxml_moe.hardware.chips import Chip, Tpu

# The share of its published speed at which a unit is taken to work. For matmuls, the rest stands
# for the elementwise work around them.
EFFICIENCY = 0.7
_FORWARD_SHARE = 0.25
_TORUS_SIDE = 4  # The shortest side of a torus that wraps around.


class Transfer(NamedTuple):
  """What one device sends in a step, to a group of this size."""

  bytes: float
  group_size: int
  overlapped: bool  # Whether computation goes on meanwhile.
  nodes: int = 1  # How many slices, or nodes of GPUs, the group spans.
  is_all_to_all: bool = False

  @property
  def bytes_between_nodes(self) -> float:
    """The bytes that leave the node. In a gather or a reduction, its devices share those."""
    if self.nodes == 1:
      return 0
    peers_elsewhere = (self.nodes - 1) * (self.group_size / self.nodes if self.is_all_to_all else 1)
    return self.bytes * peers_elsewhere / (self.group_size - 1)

  def in_turn(self, size: float) -> 'Transfer':
    """A transfer of this many bytes from each device to the next, at the slowest link's pace."""
    return Transfer(size, 2, self.overlapped, min(self.nodes, 2))


class Offloaded(NamedTuple):
  """Bytes that go to the host and back in a step."""

  activations: float = 0
  state: float = 0


_NOTHING = Offloaded()


def step_seconds(
  chip: Chip,
  flops: float,
  memory_bytes: float,
  transfers: Sequence[Transfer],
  offloaded: Offloaded = _NOTHING,
) -> float:
  """Overlapped transfers hide behind the matmuls, as do offloaded activations. All else adds.

  `memory_bytes` is what a device reads and writes in work that is not a matmul.
  """

  def sending(overlapped: bool) -> float:
    return sum(_sending_seconds(chip, one) for one in transfers if one.overlapped == overlapped)

  to_host = chip.host_bytes_per_second / 2
  busy = max(flops / chip.flops_per_second, sending(True))
  # The activations have to leave within the forward pass, and come back within the backward.
  forward, one_way = busy * _FORWARD_SHARE, offloaded.activations / to_host
  busy = max(forward, one_way) + max(busy - forward, one_way)
  moved = memory_bytes + 2 * (offloaded.activations + offloaded.state)
  waiting = sending(False) + moved / chip.hbm_bytes_per_second + 2 * offloaded.state / to_host
  return (busy + waiting) / EFFICIENCY


def mean_hops(chip: Chip, group_size: int) -> float:
  """The mean number of hops between two devices of a group. A GPU's switches make it one."""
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
    one_way *= _torus_axes(chip, transfer.group_size // transfer.nodes) / chip.torus_dims
  between = transfer.bytes_between_nodes
  return max((transfer.bytes - between) / one_way, between / (chip.network_bytes_per_second / 2))
