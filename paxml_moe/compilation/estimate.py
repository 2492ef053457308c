"""An estimate of a step's time from what a device has to do. No TPU has checked it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paxml_moe.hardware.chips import Chip

# The share of its published speed at which a unit is taken to work. For matmuls, the rest stands
# for the elementwise work around them.
_EFFICIENCY = 0.7
_TORUS_SIDE = 4  # The shortest side of a torus that wraps around.


class Transfer(NamedTuple):
  """What one device sends in a step, to a group of this size."""

  bytes: float
  group_size: int
  overlapped: bool  # Whether computation goes on meanwhile.


def step_seconds(
  chip: Chip, flops: float, memory_bytes: float, transfers: Sequence[Transfer]
) -> float:
  """Overlapped transfers hide behind the matmuls. All else adds to them.

  `memory_bytes` is what a device reads and writes in work that is not a matmul.
  """

  def sending(overlapped: bool) -> float:
    return sum(
      transfer.bytes / _sending_rate(chip, transfer.group_size)
      for transfer in transfers
      if transfer.overlapped == overlapped
    )

  busy = max(flops / chip.flops_per_second, sending(True))
  return (busy + sending(False) + memory_bytes / chip.hbm_bytes_per_second) / _EFFICIENCY


def torus_axes(chip: Chip, group_size: int) -> float:
  """How many axes of the torus a group of devices spans."""
  return min(max(math.log(group_size, _TORUS_SIDE), 1), chip.torus_dims)


def _sending_rate(chip: Chip, group_size: int) -> float:
  return chip.link_bytes_per_second / 2 * torus_axes(chip, group_size) / chip.torus_dims
