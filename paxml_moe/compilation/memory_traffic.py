"""Counts the bytes that a GPU reads and writes in a step, from its optimized HLO."""

import collections
import functools
from typing import NamedTuple

from paxml_moe.compilation import hlo, hlo_flops
from paxml_moe.compilation.hlo_text import Instruction
from paxml_moe.kernels import mosaic_gpu

_SLICES = ('dynamic-slice', 'slice', 'gather')
# A slice of an elementwise op's result reads only the same slice of the op's operands.
_ELEMENTWISE = ('bitcast', 'convert', 'reduce-precision', 'select', 'add', 'subtract', 'multiply')
# Ops that modify operand 0 in place, each with the index of the operand that holds the update.
_UPDATE_OPERAND = {'dynamic-update-slice': 1, 'scatter': -1}
_UNNAMED_KERNEL = 'batched_body'  # What Pallas calls a kernel that has no name, under vmap.


class Traffic(NamedTuple):
  bytes: int = 0
  launches: int = 0

  def plus(self, size: int, launches: int) -> 'Traffic':
    return Traffic(self.bytes + size, self.launches + launches)


class MemoryTraffic(NamedTuple):
  """One device's HBM traffic in a step. Dense matmuls and collectives are not counted.

  Attributes:
    outside_kernels: XLA's own fusions, copies and sorts.
    async_copies: Slices that XLA copies on a second stream, mostly to and from the stacked arrays
      of a scan. They overlap other work, and are not part of `outside_kernels`.
    in_kernels: The operands and results of the Mosaic GPU kernels. Of a stack, one layer counts.
    kernels: Each kernel's part of `in_kernels`, by name, largest first.
  """

  outside_kernels: Traffic
  async_copies: Traffic
  in_kernels: Traffic
  kernels: dict[str, Traffic]


def count(hlo_text: str) -> MemoryTraffic:
  """A loop of unknown length counts once, and a conditional as its most expensive branch."""
  outside = copies = in_kernels = Traffic()
  kernels: dict[str, Traffic] = collections.defaultdict(Traffic)
  for step, calls, _ in hlo.schedule(hlo_text, overflow_passes=1, cost=_xla_bytes):
    for kernel in filter(hlo_flops.is_gpu_kernel, step.with_contents()):
      # Count a kernel's own operands: the fusion that wraps it may read only a slice of its input.
      unread = int(kernel.attribute(rf'{mosaic_gpu.UNREAD_SCOPE}(\d+)') or 0)
      size = calls * (kernel.bytes + sum(operand.bytes for operand in kernel.operands) - unread)
      name = _kernel_name(kernel)
      in_kernels, kernels[name] = in_kernels.plus(size, calls), kernels[name].plus(size, calls)
    launched = step.callees[0].instructions.values() if step.opcode == 'async-start' else [step]
    for instruction in launched:
      if (moved := _xla_bytes(instruction)) is not None and instruction.opcode == 'fusion-start':
        copies = copies.plus(round(calls * moved), calls)
      elif moved is not None:
        outside = outside.plus(round(calls * moved), calls)
  by_size = dict(sorted(kernels.items(), key=lambda item: -item[1].bytes))
  return MemoryTraffic(outside, copies, in_kernels, by_size)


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
