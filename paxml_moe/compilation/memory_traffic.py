"""Counts the bytes that a GPU reads and writes in a step, from its optimized HLO."""

import collections
import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

from paxml_moe.compilation import hlo, hlo_flops
from paxml_moe.compilation.hlo_text import Instruction

_SLICES = ('dynamic-slice', 'slice', 'gather')
# A slice of an elementwise op's result reads only the same slice of the op's operands.
_ELEMENTWISE = ('bitcast', 'convert', 'reduce-precision', 'select', 'add', 'subtract', 'multiply')
# Ops that modify operand 0 in place, each with the index of the operand that holds the update.
_UPDATE_OPERAND = {'dynamic-update-slice': 1, 'scatter': -1}
_UNNAMED_KERNEL = 'batched_body'  # What Pallas calls a kernel that has no name, under vmap.


class Traffic(NamedTuple):
  bytes: int
  launches: int


@dataclasses.dataclass(frozen=True)
class MemoryTraffic:
  """One device's HBM traffic in a step. Dense matmuls and collectives are not counted.

  Attributes:
    outside_kernels: XLA's own fusions, copies and sorts.
    async_copies: Slices that XLA copies on a second stream, mostly to and from the stacked arrays
      of a scan. They overlap other work, and are not part of `outside_kernels`.
    kernels: The operands and results of the Mosaic GPU kernels, by name, largest first.
  """

  outside_kernels: Traffic
  async_copies: Traffic
  kernels: dict[str, Traffic]

  @property
  def in_kernels(self) -> Traffic:
    return _total(self.kernels.values())


def count(hlo_text: str) -> MemoryTraffic:
  """A loop of unknown length counts once, and a conditional as its most expensive branch."""
  outside: list[Traffic] = []
  copies: list[Traffic] = []
  kernels: dict[str, list[Traffic]] = collections.defaultdict(list)
  for step, calls, _ in hlo.schedule(hlo_text, overflow_passes=1, cost=_xla_bytes):
    for kernel in filter(hlo_flops.is_gpu_kernel, step.with_contents()):
      # Count a kernel's own operands: the fusion that wraps it may read only a slice of its input.
      size = kernel.bytes + sum(operand.bytes for operand in kernel.operands)
      kernels[_kernel_name(kernel)].append(Traffic(calls * size, calls))
    launched = step.callees[0].instructions.values() if step.opcode == 'async-start' else [step]
    for instruction in launched:
      if (moved := _xla_bytes(instruction)) is not None:
        found = copies if instruction.opcode == 'fusion-start' else outside
        found.append(Traffic(round(calls * moved), calls))
  totals = {name: _total(found) for name, found in kernels.items()}
  by_size = dict(sorted(totals.items(), key=lambda item: -item[1].bytes))
  return MemoryTraffic(_total(outside), _total(copies), by_size)


def _total(parts: Iterable[Traffic]) -> Traffic:
  parts = list(parts)
  return Traffic(sum(part.bytes for part in parts), sum(part.launches for part in parts))


def _kernel_name(kernel: Instruction) -> str:
  """tokamax leaves some kernels unnamed, but records the class of their op."""
  if (name := hlo_flops.gpu_kernel_name(kernel)) == _UNNAMED_KERNEL:
    return kernel.attribute(r'metadata_payload="tokamax:.*?__type[^\w]+[\w.]+\.(\w+)') or name
  return name


def _xla_bytes(instruction: Instruction) -> float | None:
  """The bytes that one launch moves. None for matmuls, kernels, collectives and free ops."""
  if instruction.opcode in ('copy', 'copy-start', 'sort'):
    return 2 * instruction.operands[0].bytes
  if instruction.opcode not in ('fusion', 'fusion-start'):
    return None
  fused = list(instruction.callees[0].instructions.values())
  if any(part.opcode in ('custom-call', 'dot') for part in fused):
    return None
  return _bytes_read(fused) + _bytes_written(fused[-1])


def _bytes_read(fused: list[Instruction]) -> float:
  """The bytes that a fusion reads of its parameters.

  A slice reads only the part that it takes, and an in-place update reads none of its target.
  """
  users = collections.defaultdict(list)
  for user in fused:
    for position, operand in enumerate(user.operands):
      users[operand].append((user, position))

  @functools.cache
  def share_read(value: Instruction) -> float:
    share = 0.0 if users[value] else 1.0
    for user, position in users[value]:
      if user.opcode in _ELEMENTWISE:
        share += share_read(user)
      elif position == 0 and user.opcode in _SLICES:
        share += user.bytes / max(value.bytes, 1)
      elif position > 0 or user.opcode not in _UPDATE_OPERAND:
        share += 1
    return min(share, 1)

  return sum(share_read(part) * part.bytes for part in fused if part.opcode == 'parameter')


def _bytes_written(result: Instruction) -> int:
  if result.opcode in ('tuple', 'bitcast'):
    return sum(map(_bytes_written, result.operands))
  if result.opcode in _UPDATE_OPERAND:
    return result.operands[_UPDATE_OPERAND[result.opcode]].bytes
  return result.bytes
