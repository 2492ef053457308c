"""Puts a step's time together from its work, its collectives and its transfers to the host."""

import enum
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paxml_moe.cost_model import rates
from paxml_moe.hardware.chips import Chip, Gpu, Tpu

_TORUS_SIDE = 4  # The fewest chips along a TPU torus axis that has wraparound links.


class Part(enum.StrEnum):
  """Where a step's time goes. The last two are only the time that no computation hides."""

  EXPERTS = 'experts'
  ATTENTION = 'attention'
  RECURRENCE = 'recurrence'
  DENSE = 'dense_matmuls'
  HEAD = 'head_and_loss'
  OUTSIDE = 'outside_kernels'
  OPTIMIZER = 'optimizer'
  COLLECTIVES = 'collectives'
  HOST = 'host_transfers'


class Transfer(NamedTuple):
  """The bytes that one device sends in a step, in collectives over a group of devices."""

  bytes: float
  group_size: int
  overlapped: bool  # Whether the transfer runs concurrently with computation.
  nodes: int = 1  # How many GPU nodes, or TPU slices, the group spans.
  is_all_to_all: bool = False
  is_forward: bool = False  # Whether only the forward pass can hide it, or else the backward.
  is_decomposed: bool = False  # Whether it is a ragged all-to-all of GPUs, which XLA splits up.

  @property
  def bytes_between_nodes(self) -> float:
    """The bytes that leave the device's node.

    In an all-gather or a reduction, data crosses to another node only once, so the devices of a
    node split that traffic. In an all-to-all, each sends to every remote device itself.
    A GPU's ragged all-to-all is ragged only within a node: every other node gets the whole buffer.
    """
    if self.nodes == 1:
      return 0
    if self.is_decomposed:
      return (self.nodes - 1) * self.bytes * self.group_size / (self.group_size - 1)
    peers_elsewhere = (self.nodes - 1) * (self.group_size / self.nodes if self.is_all_to_all else 1)
    return self.bytes * peers_elsewhere / (self.group_size - 1)

  def as_permute(self, size: float) -> 'Transfer':
    """A collective permute of `size` bytes around the same group, limited by its slowest link."""
    return Transfer(size, 2, self.overlapped, min(self.nodes, 2))


class Work(NamedTuple):
  """What one device does in a step.

  Attributes:
    seconds: The time of each part of its computation.
    forward_seconds: How much of that is the forward pass.
    unmeasured: The parts that run kernels which have never been timed.
    offloaded_activations: The bytes of activations that go to the host and back.
    offloaded_state: The same for the optimizer's state.
  """

  seconds: Mapping[Part, float]
  forward_seconds: float
  transfers: Sequence[Transfer] = ()
  unmeasured: Collection[Part] = ()
  offloaded_activations: float = 0
  offloaded_state: float = 0


class Estimate(NamedTuple):
  """A step's seconds by part, their likely range, and the parts whose rates are only assumed."""

  parts: Mapping[Part, float]
  low: float
  high: float
  unmeasured: tuple[Part, ...]

  @property
  def seconds(self) -> float:
    return sum(self.parts.values())


def seconds_by_part(chip: Chip, work: Work) -> dict[Part, float]:
  taken = rates.GPU_TAKEN_BY_COLLECTIVES if isinstance(chip, Gpu) else 0
  return {**work.seconds, **_waiting(chip, work, rates.LINK, taken)}


def estimate(chip: Chip, work: Work) -> Estimate:
  """At the low end links run at their peak and overlap is free. At the high end there is none."""
  parts = {part: seconds for part, seconds in seconds_by_part(chip, work).items() if seconds}
  unmeasured = {*work.unmeasured, Part.COLLECTIVES, Part.HOST}
  unmeasured |= set() if chip.name in rates.MEASURED_CHIPS else set(Part)

  def at_end(end: int, link_share: float, taken: float) -> float:
    scaled = {
      part: seconds * (rates.UNMEASURED_RANGE if part in unmeasured else rates.MEASURED_RANGE)[end]
      for part, seconds in work.seconds.items()
    }
    forward = work.forward_seconds * sum(scaled.values()) / sum(work.seconds.values())
    waiting = _waiting(
      chip, work._replace(seconds=scaled, forward_seconds=forward), link_share, taken
    )
    return sum(scaled.values()) + sum(waiting.values())

  low, high = at_end(0, link_share=1, taken=0), at_end(1, rates.LINK, taken=1)
  return Estimate(parts, low, high, tuple(part for part in parts if part in unmeasured))


def _waiting(chip: Chip, work: Work, link_share: float, taken: float) -> dict[Part, float]:
  """The seconds that collectives and offloading add to the computation.

  Args:
    chip: The device.
    work: Its step.
    link_share: The share of its peak that a link reaches.
    taken: The share of the device that an overlapped collective takes from the computation.
  """
  exposed, overlapped = 0.0, {True: 0.0, False: 0.0}
  for transfer in work.transfers:
    seconds = _sending_seconds(chip, transfer) / link_share if transfer.bytes else 0
    if transfer.overlapped:
      overlapped[transfer.is_forward] += seconds
    else:
      exposed += seconds
  to_host = link_share * chip.host_bytes_per_second / 2
  host = 2 * work.offloaded_state / to_host
  # Each pass hides only its own collectives, and its own copies of the offloaded activations.
  passes = sum(work.seconds.values()) - work.seconds.get(Part.OPTIMIZER, 0)
  for is_forward, busy in (True, work.forward_seconds), (False, passes - work.forward_seconds):
    sending = overlapped[is_forward]
    both = max(busy + taken * sending, sending)
    exposed += both - busy
    host += max(work.offloaded_activations / to_host - both, 0)
  return {Part.COLLECTIVES: exposed, Part.HOST: host}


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
  on_network = between / (chip.network_bytes_per_second / 2)
  if transfer.is_decomposed:  # The exchange within a node and the one between nodes take turns.
    return transfer.bytes / one_way + on_network
  return max((transfer.bytes - between) / one_way, on_network)
