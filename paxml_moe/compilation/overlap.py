"""Measures how much of a GPU step's communication runs beside computation, from its schedule.

XLA prints a scheduled module in the order of execution, so what may hide an asynchronous collective
is what stands between its start and its done. Only matmuls and kernels count. XLA's copies and
transposes do not, since many exist only to serve the collective.

Collectives run one at a time, in the order in which they start. So a moment of work hides only one,
and to wait for one is to wait for all before it. Every time here is at the chip's peak rate, for
arithmetic and links alike.
"""

import dataclasses
from collections.abc import Container, Sequence

from paxml_moe.compilation import hlo, hlo_flops
from paxml_moe.compilation.hlo_text import Computation, Instruction, parse
from paxml_moe.hardware.chips import Chip

# Work that lasts less than this share of a collective's time is trivial, and does not count.
LEAST_WORK = 0.1


@dataclasses.dataclass(frozen=True)
class Overlap:
  """What one device sends in a step, with loop trip counts applied.

  Attributes:
    bytes_sent: By all collectives.
    exposed_bytes: By those that block, or have only trivial work between their start and done.
    covered_bytes: The bytes that can be sent before that work ends.
    waiting_seconds: The time that the other bytes take.
  """

  bytes_sent: int
  exposed_bytes: int
  covered_bytes: int
  waiting_seconds: float

  @property
  def exposed_share(self) -> float:
    return self.exposed_bytes / (self.bytes_sent or 1)

  @property
  def covered_share(self) -> float:
    return self.covered_bytes / (self.bytes_sent or 1)


@dataclasses.dataclass
class Window:
  """One call of a collective, in seconds.

  Attributes:
    sending: How long it takes.
    beside: The work between its start and the first wait for it.
    hidden: The part of `sending` that this work hides, once earlier collectives have had theirs.
  """

  sending: float = 0
  beside: float = 0
  hidden: float = 0

  @property
  def is_exposed(self) -> bool:
    return self.beside < LEAST_WORK * self.sending

  @property
  def covered_share(self) -> float:
    return self.hidden / self.sending if self.sending else 1


def measure(hlo_text: str, collectives: Sequence[hlo.Collective], chip: Chip) -> Overlap:
  """`collectives` are those of `hlo.collectives` for the same text."""
  by_name = windows(hlo_text, collectives, chip)
  pairs = [(one, by_name[one.name]) for one in collectives]
  return Overlap(
    bytes_sent=sum(one.bytes_sent for one in collectives),
    exposed_bytes=sum(one.bytes_sent for one, window in pairs if window.is_exposed),
    covered_bytes=round(sum(one.bytes_sent * window.covered_share for one, window in pairs)),
    waiting_seconds=sum(
      _sending_seconds(one, chip) * (1 - window.covered_share) for one, window in pairs
    ),
  )


def windows(hlo_text: str, collectives: Sequence[hlo.Collective], chip: Chip) -> dict[str, Window]:
  """Each collective's window, by the name of its instruction."""
  found = {one.name: Window() for one in collectives}
  for one in collectives:
    found[one.name].sending += _sending_seconds(dataclasses.replace(one, calls=1), chip)
  for computation in parse(hlo_text).computations.values():
    queue: list[str] = []  # The collectives in flight, oldest first.
    for step in computation.instructions.values():
      if step.name in found and hlo.is_asynchronous(step):
        queue.append(step.name)
      elif queue:
        del queue[: _count_awaited(step, queue, found)]
        unspent = seconds = _flops(step) / chip.flops_per_second
        for window in map(found.__getitem__, queue):
          spent = min(unspent, window.sending - window.hidden)
          window.beside += seconds
          window.hidden += spent
          unspent -= spent
  return found


def _count_awaited(step: Instruction, queue: list[str], names: Container[str]) -> int:
  """How many collectives of `queue` must end before `step` does. `names` are those of all."""
  if step.opcode.endswith('-done'):
    start = step.operands[0].name
    return queue.index(start) + 1 if start in queue else 0
  # A blocking collective waits for all before it, and so does a loop that has any collective.
  return len(queue) if any(part.name in names for part in step.with_contents()) else 0


def _sending_seconds(collective: hlo.Collective, chip: Chip) -> float:
  """The links within a node and the network work at once. Half of each rate is for sending."""
  far = collective.bytes_between_nodes
  near = collective.bytes_sent - far
  return 2 * max(near / chip.link_bytes_per_second, far / chip.network_bytes_per_second)


def _flops(step: Instruction) -> int:
  """The FLOPs that `step` is sure to run: none in a loop of unknown length."""
  if step.opcode == 'while':
    return (step.computation.module.trip_count(step) or 0) * _flops_in(step.callees[0])
  return hlo_flops.flops_of(step) + min(map(_flops_in, step.callees), default=0)


def _flops_in(computation: Computation) -> int:
  return sum(map(_flops, computation.instructions.values()))
