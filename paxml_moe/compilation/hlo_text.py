"""A light parser for the text of an optimized HLO module: shapes, operands and the call graph."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

_COMPUTATION = re.compile(r'(ENTRY )?%?([\w.\-]+) .*\{$')
_INSTRUCTION = re.compile(r'\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*?)\)(?:$|, )')
_ARRAY = re.compile(r'\b([a-z]\w*)\[([\d,]*)\]')
_NAME = re.compile(r'%([\w.\-]+)')
_CALLEES = re.compile(
  r'\b(?:calls|to_apply|body|true_computation|false_computation|\w+_computations)='
  r'(\{[^}]*\}|%[\w.\-]+)'
)


class ArrayType(NamedTuple):
  dtype: str  # HLO's name for the element type, such as bf16 or f8e4m3fn.
  dims: tuple[int, ...]

  @property
  def bytes(self) -> int:
    bits = re.search(r'\d+', self.dtype)
    return math.prod(self.dims) * (int(bits[0]) if bits else 8) // 8


@dataclasses.dataclass(eq=False)
class Instruction:
  name: str
  shape: str
  opcode: str
  arguments: str
  attributes: str
  computation: 'Computation' = dataclasses.field(repr=False)

  @functools.cached_property
  def arrays(self) -> list[ArrayType]:
    """The arrays of the result, with tuples flattened."""
    return [
      ArrayType(dtype, tuple(int(size) for size in dims.split(',') if size))
      for dtype, dims in _ARRAY.findall(self.shape)
      if dtype != 'token'
    ]

  @property
  def bytes(self) -> int:
    return sum(array.bytes for array in self.arrays)

  @property
  def largest_bytes(self) -> int:
    return max((array.bytes for array in self.arrays), default=0)

  @property
  def operands(self) -> list['Instruction']:
    return [self.computation.instructions[name] for name in _NAME.findall(self.arguments)]

  @functools.cached_property
  def callees(self) -> list['Computation']:
    """The computations that it runs, apart from a loop's condition."""
    if self.opcode.endswith('-start') and not self.arguments:
      return []  # An async `-start` with no operands leaves its work to a later `-update` op.
    declaring = self.operands[0] if self.opcode.endswith('call-update') else self
    names = _NAME.findall(' '.join(_CALLEES.findall(declaring.attributes)))
    return [self.computation.module.computations[name] for name in names]

  def attribute(self, pattern: str) -> str | None:
    """The first group of `pattern`, if the attributes have it."""
    found = re.search(pattern, self.attributes)
    return found[1] if found else None

  @property
  def scope(self) -> str:
    """The names of the layers and JAX transformations that enclose it, joined by slashes."""
    return self.attribute(r'op_name="([^"]*)"') or ''

  def with_contents(self) -> Iterator['Instruction']:
    """This instruction, and every one that is fused into it or called by it, at any depth."""
    yield self
    for callee in self.callees:
      for instruction in callee.instructions.values():
        yield from instruction.with_contents()


@dataclasses.dataclass(eq=False)
class Computation:
  name: str
  module: 'Module' = dataclasses.field(repr=False)
  instructions: dict[str, Instruction] = dataclasses.field(default_factory=dict, repr=False)


class Module:
  def __init__(self, text: str) -> None:
    self.computations: dict[str, Computation] = {}
    for line in text.splitlines():
      if found := _COMPUTATION.match(line):
        current = self.computations[found[2]] = Computation(found[2], self)
        if found[1]:
          self.entry = current
      elif found := _INSTRUCTION.match(line):
        name, shape, opcode, arguments = found.groups()
        instruction = Instruction(name, shape, opcode, arguments, line[found.end() :], current)
        current.instructions[name] = instruction
    partitions = re.search(r'num_partitions=(\d+)', text)
    self.num_devices = int(partitions[1]) if partitions else 1

  def trip_count(self, loop: Instruction) -> int | None:
    """How often a `while` runs its body, if it counts up by one between two constants."""
    if known := loop.attribute(r'"known_trip_count":\{"n":"(\d+)"'):
      return int(known)
    condition = self.computations[str(loop.attribute(r'condition=%([\w.\-]+)'))]
    *_, test = condition.instructions.values()
    if test.opcode != 'compare' or test.attribute(r'direction=(\w+)') != 'LT':
      return None
    start, stop = (_value_on_entry(operand, loop) for operand in test.operands)
    return None if start is None or stop is None else stop - start


@functools.lru_cache(maxsize=1)
def parse(text: str) -> Module:
  """Parses a module. The last one is cached, because several analyses read the same step."""
  return Module(text)


def _value_on_entry(value: Instruction, loop: Instruction) -> int | None:
  """The value of an operand of a loop's condition before the first iteration, if constant."""
  if value.opcode == 'constant':
    return int(value.arguments) if value.arguments.isdigit() else None
  if value.opcode in ('copy', 'bitcast'):
    return _value_on_entry(value.operands[0], loop)
  (state,) = loop.operands
  in_condition = value.computation is not loop.computation
  if value.opcode == 'get-tuple-element' and in_condition and state.opcode == 'tuple':
    return _value_on_entry(state.operands[int(str(value.attribute(r'index=(\d+)')))], loop)
  return None
