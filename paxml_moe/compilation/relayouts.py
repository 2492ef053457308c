"""Finds where XLA:TPU copies an MoE layer's dispatched tokens only to change their layout."""

import collections
from typing import NamedTuple

from paxml_moe.compilation import hlo
from paxml_moe.compilation.hlo_text import Instruction

_KERNELS = ('gather_rows', 'combine_rows', 'grouped_matmul', 'grouped_wgrad')
# Maps each kernel or collective that reads dispatched tokens to the ones that write its input.
_TOKEN_SOURCES = {
  'gather_rows': ('all-gather', 'ragged-all-to-all'),
  'grouped_matmul': ('gather_rows',),
  'grouped_wgrad': ('gather_rows',),
  'combine_rows': ('grouped_matmul', 'ragged-all-to-all'),
  'reduce-scatter': ('combine_rows',),
  'all-reduce': ('combine_rows',),
  'ragged-all-to-all': ('gather_rows', 'combine_rows'),
}
_RELAYOUTS = ('copy', 'reshape', 'transpose')  # HLO opcodes that move data to a new layout.
_ARITHMETIC = ('convolution', 'dot', 'reduce', 'while')


class Relayouts(NamedTuple):
  """How many instructions change a layout, and the bytes that they write per device and step."""

  count: int  # type: ignore[assignment]
  bytes: int


def of_tokens(hlo_text: str) -> Relayouts:
  """The copies that change the layout of dispatched tokens, in the forward or backward pass.

  They are found by following the data between the collectives and the expert kernels. Reshaping a
  device's own tokens before the dispatch does not count.
  """
  # The bytes of each layout copy, keyed by the (producer, consumer) ops that it lies between.
  copies: dict[tuple[str, str], dict[Instruction, int]] = collections.defaultdict(dict)
  for consumer, calls, _ in hlo.schedule(hlo_text):
    if (target := _role(consumer)) in _TOKEN_SOURCES:
      for *path, producer in map(_trace_back, filter(_holds_tokens, consumer.operands)):
        if (source := _role(producer)) in _TOKEN_SOURCES[target]:
          steps = (step for step in path if _contains(step, _RELAYOUTS))
          copies[source, target] |= {step: calls * step.largest_bytes for step in steps}
  # Only the `ring` MoE dispatch all-gathers tokens. Without that all-gather, a reduce-scatter or
  # all-reduce of the experts' output is due to tensor parallelism, so its copies are not counted.
  ignored = () if ('all-gather', 'gather_rows') in copies else ('reduce-scatter', 'all-reduce')
  written = collections.ChainMap(*(copies[hop] for hop in copies if hop[1] not in ignored))
  return Relayouts(len(written), sum(written.values()))


def _role(instruction: Instruction) -> str:
  """Which expert kernel or collective this is, or '' if it is neither."""
  if instruction.opcode == 'custom-call':
    return next(filter(instruction.name.startswith, _KERNELS), '')
  return next((op for op, _, _ in hlo.collectives_in(instruction)), '')


def _trace_back(value: Instruction) -> list[Instruction]:
  """`value` and what it was copied or reshaped from, back to the step that produced it."""
  path = [value]
  while value.operands and not _role(value) and not _computes(value):
    value = max(value.operands, key=lambda operand: operand.largest_bytes)
    path.append(value)
  return path


def _holds_tokens(operand: Instruction) -> bool:
  """Whether an operand holds token vectors. Indices and scales are flat or [steps, 1, size]."""
  return any(len(array.dims) > 1 and array.dims[-2] > 1 for array in operand.arrays)


def _computes(instruction: Instruction) -> bool:
  return 'tpu_custom_call' in instruction.attributes[:100] or _contains(instruction, _ARITHMETIC)


def _contains(instruction: Instruction, opcodes: tuple[str, ...]) -> bool:
  return any(part.opcode in opcodes for part in instruction.with_contents())
