"""Estimates a step's time from its FLOPs and traffic. It has not been validated on hardware."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from paxml_moe.hardware.chips import Chip, Tpu

# The assumed fraction of a chip's peak FLOP/s and bandwidths that is achieved. For matmuls, the
# shortfall also accounts for the elementwise ops around them.
EFFICIENCY = 0.7
_FORWARD_SHARE = 0.25  # The forward pass's fraction of a step, with full remat.
_TORUS_SIDE = 4  # The fewest chips along a TPU torus axis that has wraparound links.


class Transfer(NamedTuple):
  """The bytes that one device sends in a step, in collectives over a group of devices."""

  bytes: float
  group_size: int
  overlapped: bool  # Whether the transfer runs concurrently with computation.
  nodes: int = 1  # How many GPU nodes, or TPU slices, the group spans.
  is_all_to_all: bool = False

  @property
  def bytes_between_nodes(self) -> float:
    """The bytes that leave the device's node.

    In an all-gather or a reduction, data crosses to another node only once, so the devices of a
    node split that traffic. In an all-to-all, each sends to every remote device itself.
    """
    if self.nodes == 1:
      return 0
    peers_elsewhere = (self.nodes - 1) * (self.group_size / self.nodes if self.is_all_to_all else 1)
    return self.bytes * peers_elsewhere / (self.group_size - 1)

  def as_permute(self, size: float) -> 'Transfer':
    """A collective permute of `size` bytes around the same group, limited by its slowest link."""
    return Transfer(size, 2, self.overlapped, min(self.nodes, 2))


def step_seconds(
  chip: Chip,
  flops: float,
  memory_bytes: float,
  transfers: Sequence[Transfer],
  offloaded_activations: float = 0,
  offloaded_state: float = 0,
) -> float:
  """The estimated time of a step on one device.

  Overlapped transfers and activation offloading run concurrently with the matmuls. Everything else
  adds to the time. `memory_bytes` is the HBM traffic of ops other than matmuls. The last two
  arguments are the bytes of activations and of optimizer state that go to the host and back.
  """

  def sending(overlapped: bool) -> float:
    return sum(
      _sending_seconds(chip, transfer)
      for transfer in transfers
      if transfer.overlapped == overlapped
    )

  to_host = chip.host_bytes_per_second / 2
  busy = max(flops / chip.flops_per_second, sending(True))
  # Offloaded activations must reach the host during the forward pass, and return during the
  # backward pass. Either pass waits if its copies take longer.
  forward, one_way = busy * _FORWARD_SHARE, offloaded_activations / to_host
  busy = max(forward, one_way) + max(busy - forward, one_way)
  moved = memory_bytes + 2 * (offloaded_activations + offloaded_state)
  waiting = sending(False) + moved / chip.hbm_bytes_per_second + 2 * offloaded_state / to_host
  return (busy + waiting) / EFFICIENCY


def mean_hops(chip: Chip, group_size: int) -> float:
  """The mean number of hops between two devices of a group. GPUs are switched, so it is 1."""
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
