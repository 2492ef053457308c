"""Compares a collective's measured time with what the chip's links allow, and explains a gap."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paxml_moe.distributed.nodes import Span
from paxml_moe.hardware import host
from paxml_moe.hardware.chips import Chip, Tpu
from paxml_moe.program.collectives import kinds
from paxml_moe.program.collectives.in_use import Collective

_FAR_BELOW = 4  # Healthy links reach over half of their nominal rate.
# Allowances for the launch of a call and for each hop of a ring, which no bandwidth shortens.
_LAUNCH_SECONDS, _HOP_SECONDS = 100e-6, 5e-6
_NCCL_LOG = 'NCCL_DEBUG=INFO logs the transport that NCCL chose.'


class Timing(NamedTuple):
  """The time of one call of a collective among `size` devices, on a full buffer of this size."""

  collective: Collective
  size: int
  span: Span
  buffer_bytes: int
  seconds: float

  @property
  def bytes_sent(self) -> float:
    return self.buffer_bytes * self.collective.kind.shares_sent(self.size, self.span.nodes)[0]

  @property
  def bytes_per_second(self) -> float:
    """What each device sends. nccl-tests calls this the bus bandwidth."""
    return self.bytes_sent / self.seconds

  def nominal_seconds(self, chip: Chip) -> float:
    """The time at the chip's nominal rates. A TPU's group is given one axis of the torus."""
    leaving = self.buffer_bytes * self.collective.kind.shares_sent(self.size, self.span.nodes)[1]
    link = chip.link_bytes_per_second / 2 / (chip.torus_dims if isinstance(chip, Tpu) else 1)
    return max((self.bytes_sent - leaving) / link, leaving / (chip.network_bytes_per_second / 2))

  def slowdown(self, chip: Chip) -> float:
    return self.seconds / (self.nominal_seconds(chip) + _LAUNCH_SECONDS + self.size * _HOP_SECONDS)

  def describe(self, chip: Chip | None) -> str:
    nodes = f' on {self.span.nodes} {_word_for_nodes(chip)}' if self.span.nodes > 1 else ''
    text = f'{self.collective} ({self.size} devices{nodes}): {self.bytes_per_second / 1e9:.3g} GB/s'
    if chip is None:
      return text
    return f'{text}, of a nominal {self.bytes_sent / self.nominal_seconds(chip) / 1e9:.3g}'


def complaints(timings: Sequence[Timing], chip: Chip) -> Iterator[str]:
  """A warning for each kind of link that is far slower than the planner assumes.

  A link is judged by its best collective, since one slow algorithm says nothing of the link.
  """

  def best_if_slow(candidates: list[Timing]) -> Timing | None:
    best = min(candidates, key=lambda timing: timing.slowdown(chip), default=None)
    return best if best and best.slowdown(chip) > _FAR_BELOW else None

  def complaint(subject: str, timing: Timing, cause: str) -> str:
    return (
      f'{subject} far slower than --mode=plan assumes, so steps may take longer than its '
      f'estimates. The best was {timing.describe(chip)}. {cause}'
    ).strip()

  dense = [one for one in timings if one.collective.kind is not kinds.RAGGED_ALL_TO_ALL]
  if inside := best_if_slow([one for one in dense if one.span.nodes == 1]):
    yield complaint('The links between devices are', inside, _cause_within_node(chip))
  if between := best_if_slow([one for one in dense if one.span.nodes > 1]):
    subject = f'The network between {_word_for_nodes(chip)} is'
    yield complaint(subject, between, _cause_between_nodes(chip))
  # Beyond one process it was forced, and the log has warned of that.
  ragged = [one for one in timings if one not in dense and one.span == Span(1, 1)]
  if not inside and (slow := best_if_slow(ragged)):
    yield complaint('The ragged all-to-all is', slow, 'MOE_DISPATCH=ring avoids it.')


def _word_for_nodes(chip: Chip | None) -> str:
  return 'slices' if isinstance(chip, Tpu) else 'nodes'


def _cause_within_node(chip: Chip) -> str:
  if isinstance(chip, Tpu):
    return 'A link of the slice may be faulty, or another program may be using the chips.'
  if os.environ.get('NCCL_P2P_DISABLE') == '1':
    return 'NCCL_P2P_DISABLE=1 sends the data through host memory. Unset it.'
  return (
    'NCCL is probably going through host memory, as when NVLink is down or a process cannot see '
    f'the other GPUs of its node. Check `nvidia-smi topo -m`. {_NCCL_LOG}'
  )


def _cause_between_nodes(chip: Chip) -> str:
  if isinstance(chip, Tpu):
    return 'The slices may be far apart, or their network may have a small MTU.'
  for name, value in ('NCCL_IB_DISABLE', '1'), ('NCCL_NET', 'Socket'):
    if os.environ.get(name, '').lower() == value.lower():
      return f'{name}={value} keeps NCCL on TCP, unless a network plugin is loaded. {_NCCL_LOG}'
  if not host.has_rdma():
    return (
      'NCCL has probably fallen back to TCP, since this host or container has no RDMA device in '
      f'/dev/infiniband. {_NCCL_LOG}'
    )
  return (
    "NCCL has probably fallen back to TCP, as it does without libibverbs or the cloud's network "
    f'plugin, or else the nodes have less than one network card for each GPU. {_NCCL_LOG}'
  )
