"""Lists the instructions and the collectives that a step runs, from its optimized HLO."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence

from paxml_moe.compilation import replica_groups
from paxml_moe.compilation.hlo_text import ArrayType, Computation, Instruction, parse
from paxml_moe.cost_model.step_time import Transfer
from paxml_moe.expert_parallel import overflow

_COLLECTIVE = re.compile(
  r'(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(-start)?'
)


@dataclasses.dataclass(frozen=True)
class Collective:
  """One collective of a compiled step.

  Attributes:
    op: Such as 'all-gather', whichever asynchronous or fused form the compiler chose.
    dtype: As HLO spells it, such as 'bf16' or 'f8e4m3fn'.
    bytes: The size of its result on one device, for one call. For a ragged all-to-all, the size of
      the full buffer.
    group_size: The number of devices that take part in one call.
    calls: How often it runs in a step, as `schedule` counts.
    in_loop: Whether a loop encloses it.
    overlapped: Whether the compiler has made it asynchronous.
    name: The name of its instruction.
    nodes: How many GPU nodes, or TPU slices, its group spans. For a collective permute, 2 if any
      message leaves its node.
  """

  op: str
  dtype: str
  bytes: int
  group_size: int
  calls: int
  in_loop: bool
  overlapped: bool
  name: str
  nodes: int = 1

  @property
  def bytes_sent(self) -> int:
    """The bytes that one device sends in one step, assuming a ring algorithm."""
    others = (self.group_size - 1) / self.group_size
    shares = {
      'all-reduce': 2 * others,
      'reduce-scatter': self.group_size - 1,
      'collective-permute': 1,
    }
    return round(self.calls * self.bytes * shares.get(self.op, others))

  @property
  def bytes_between_nodes(self) -> float:
    """The part of `bytes_sent` that leaves the device's node."""
    size = 2 if self.op == 'collective-permute' else self.group_size
    transfer = Transfer(self.bytes_sent, size, False, self.nodes, 'all-to-all' in self.op)
    return transfer.bytes_between_nodes


# (An HLO instruction other than control flow, its executions per step, whether it is in a loop).
Scheduled = tuple[Instruction, int, bool]


def schedule(
  hlo_text: str, overflow_passes: int = 0, cost: Callable[[Instruction], float | None] | None = None
) -> Iterator[Scheduled]:
  """Walks a step through its loops and calls. A loop of unknown length counts once.

  Args:
    hlo_text: The optimized module.
    overflow_passes: The trip count to assume for the loop that handles the tokens which overflow
      the experts' buffers. With balanced routing it never runs.
    cost: The cost of one instruction. If given, only the costliest branch of a conditional is
      walked. Otherwise every branch is.
  """

  def walk(computation: Computation, calls: int, in_loop: bool) -> Iterator[Scheduled]:
    for instruction in computation.instructions.values():
      if instruction.opcode == 'while':
        trips = computation.module.trip_count(instruction)
        if trips is None:
          trips = overflow_passes if overflow.SCOPE in instruction.attributes else 1
        yield from walk(instruction.callees[0], calls * trips, True)
      elif instruction.opcode in ('call', 'conditional'):
        branches = [list(walk(callee, calls, in_loop)) for callee in instruction.callees]
        if cost:
          branches = [max(branches, key=lambda ops: sum(n * (cost(op) or 0) for op, n, _ in ops))]
        yield from itertools.chain(*branches)
      else:
        yield instruction, calls, in_loop

  return walk(parse(hlo_text).entry, 1, False)


def collectives(hlo_text: str, node_of: Sequence[int] | None = None) -> list[Collective]:
  """The collectives of a step. One that combines several dtypes is listed once for each.

  `node_of` gives the node of each device, in the mesh's order.
  """
  found = []
  for instruction, calls, in_loop in schedule(hlo_text):
    if _continues_collective(instruction):
      continue
    for op, source, results in collectives_in(instruction):
      by_dtype: collections.Counter[str] = collections.Counter()
      for array in results:
        by_dtype[array.dtype] += array.bytes
      name, group = instruction.name, replica_groups.first_group(source)
      groups = replica_groups.pairs(source) or [group]
      nodes = (
        max(len({node_of[device] for device in devices}) for devices in groups) if node_of else 1
      )
      found += [
        Collective(
          op, dtype, size, len(group), calls, in_loop, is_asynchronous(instruction), name, nodes
        )
        for dtype, size in by_dtype.items()
      ]
  return found


def collectives_in(instruction: Instruction) -> Iterator[tuple[str, Instruction, list[ArrayType]]]:
  """The op, the instruction and the results of each collective that `instruction` is or wraps."""
  if found := _COLLECTIVE.fullmatch(instruction.opcode):
    results = instruction.arrays
    # An asynchronous `-start` op returns (operands, results, scalar contexts), except that some
    # all-reduces return only their results.
    if found[2] and (found[1] != 'all-reduce' or instruction.shape.startswith('((')):
      operands = len(instruction.operands)
      results = [array for array in results[operands : 2 * operands] if array != ('u32', ())]
    yield found[1], instruction, results
  for callee in instruction.callees:
    inner = [part for step in callee.instructions.values() for part in collectives_in(step)]
    if inner and callee.name.startswith('all-reduce-scatter'):
      yield 'reduce-scatter', inner[0][1], instruction.arrays
    else:
      yield from inner


def _continues_collective(instruction: Instruction) -> bool:
  """Whether this is a later part of an asynchronous collective that was counted at its start."""
  return instruction.name.startswith('async-collective-done') or any(
    callee.name.startswith('async_collective_fusion') for callee in instruction.callees
  )


def is_asynchronous(collective: Instruction) -> bool:
  if '"is_sync":true' in collective.attributes:  # XLA:GPU's mark for a blocking collective.
    return False
  is_fused = collective.name.startswith('async-collective-start')
  return is_fused or collective.opcode.endswith(('-start', '-update'))
