"""Reads the schedule and the traffic of a step from its optimized HLO."""

import collections
import dataclasses
import re
from collections.abc import Iterator, Sequence

from paxml_moe.compilation import replica_groups
from paxml_moe.compilation.hlo_text import ArrayType, Computation, Instruction, parse
from paxml_moe.expert_parallel import overflow

_COLLECTIVE = re.compile(
  r'(all-gather|all-reduce|reduce-scatter|(?:ragged-)?all-to-all|collective-permute)(-start)?'
)
_FUSED_START = 'async-collective-start'


@dataclasses.dataclass(frozen=True)
class Collective:
  """One collective of the program.

  Attributes:
    op: Such as 'all-gather', whichever asynchronous or fused form the compiler chose.
    dtype: As HLO spells it, such as 'bf16' or 'f8e4m3fn'.
    bytes: The size of its result on one device, for one call. For a ragged all-to-all, that of a
      full buffer.
    group_size: The devices that take part in one call.
    calls: How often it runs in a step. A loop with no fixed count is taken to run once, and passes
      that only overflowing routing needs, never.
    in_loop: Whether a loop encloses it.
    overlapped: Whether the compiler has made it asynchronous.
    name: The name of its instruction.
    nodes: How many nodes of GPUs, or else slices, its group spans. For a permute, 2 if any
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
    """The bytes that one device sends in one step, if the devices form a ring."""
    others = (self.group_size - 1) / self.group_size
    shares = {
      'all-reduce': 2 * others,
      'reduce-scatter': self.group_size - 1,
      'collective-permute': 1,
    }
    return round(self.calls * self.bytes * shares.get(self.op, others))


def schedule(hlo_text: str) -> Iterator[tuple[Instruction, int, bool]]:
  """Each instruction that is scheduled, with its calls per step and whether it is in a loop."""
  return _steps(parse(hlo_text).entry)


def collectives(hlo_text: str, node_of: Sequence[int] | None = None) -> list[Collective]:
  """Every collective once. One that combines several dtypes is listed once for each.

  `node_of` has the node of each device, in the mesh's order.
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
      talks = replica_groups.pairs(source) or [group]
      nodes = max(len({node_of[device] for device in one}) for one in talks) if node_of else 1
      found += [
        Collective(op, dtype, size, len(group), calls, in_loop, _overlaps(instruction), name, nodes)
        for dtype, size in by_dtype.items()
      ]
  return found


def _steps(
  computation: Computation, calls: int = 1, in_loop: bool = False
) -> Iterator[tuple[Instruction, int, bool]]:
  for instruction in computation.instructions.values():
    if instruction.opcode == 'while':
      trips = computation.module.trip_count(instruction)
      if trips is None:
        trips = 0 if overflow.SCOPE in instruction.attributes else 1
      yield from _steps(instruction.callees[0], calls * trips, True)
    elif instruction.opcode in ('call', 'conditional'):
      for callee in instruction.callees:
        yield from _steps(callee, calls, in_loop)
    else:
      yield instruction, calls, in_loop


def collectives_in(instruction: Instruction) -> Iterator[tuple[str, Instruction, list[ArrayType]]]:
  """The op, the instruction and the results of each collective that `instruction` is or wraps."""
  if found := _COLLECTIVE.fullmatch(instruction.opcode):
    results = instruction.arrays
    # A start gives (operands, results, scalar contexts), or, for some all-reduces, just results.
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
  """Whether this only repeats an async collective, as its fusions and its end each do."""
  return instruction.name.startswith('async-collective-done') or any(
    callee.name.startswith('async_collective_fusion') for callee in instruction.callees
  )


def _overlaps(collective: Instruction) -> bool:
  if collective.attribute(r'("is_sync":true)'):  # A GPU's that has nothing to overlap with.
    return False
  return collective.opcode.endswith(('-start', '-update')) or collective.name.startswith(
    _FUSED_START
  )
