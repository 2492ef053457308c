"""Converts between our adapters and the pair of LoRA factors of a Hugging Face tensor.

One tensor may concatenate several of our weights. Their adapters are then combined into one of a
higher rank, with the As concatenated and a block-diagonal B.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from paxml_moe.hf.mapping import TensorLayout
from paxml_moe.model.blueprint import Blueprint


class Factors(NamedTuple):
  """A LoRA update B @ A. For fused experts, both factors have a leading expert axis."""

  a: np.ndarray  # [..., rank, inputs]
  b: np.ndarray  # [..., outputs, rank]

  @property
  def rank(self) -> int:
    return self.a.shape[-2]

  def turned(self) -> 'Factors':
    """The factors of the transposed update."""
    return Factors(self.b.mT, self.a.mT)

  def padded(self, rank: int) -> 'Factors':
    """The same update, with zeros up to this rank."""
    whole, more = [(0, 0)] * (self.a.ndim - 1), (0, rank - self.rank)
    return Factors(np.pad(self.a, [*whole[1:], more, (0, 0)]), np.pad(self.b, [*whole, more]))

  def flattened(self) -> 'Factors':
    """The factors of E experts as PEFT stores them: A [E * rank, in] and B [out, rank * E]."""
    a, b = self
    return Factors(a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1))

  def unflattened(self, experts: int) -> 'Factors':
    a, b = self
    b = b.reshape(len(b), -1, experts).transpose(2, 0, 1)
    return Factors(a.reshape(experts, -1, a.shape[-1]), b)


def output_rows(tensor: TensorLayout) -> list[np.ndarray]:
  """For each of our weights in the tensor, which of the tensor's outputs it computes."""
  every = np.arange(sum(tensor.sizes[2])).reshape(tensor.heads, -1)
  return [rows.ravel() for rows in tensor.split(every)]


def views(
  tensor: TensorLayout, number: int, blueprint: Blueprint, ours: Mapping[str, np.ndarray]
) -> Factors | None:
  """Writable views of the adapter of the tensor's part `number`, if it has one. B is not scaled."""
  part, stacked = tensor.parts[number], tensor.sizes[0]
  if (adapter := blueprint.adapters.get(part.path)) is None or adapter.a is None:
    return None
  rank = ours[adapter.a].shape[-1]
  a = ours[adapter.a][part.indices].reshape(*stacked, -1, rank)
  return Factors(a.mT, ours[adapter.b][part.indices].reshape(*stacked, rank, -1).mT)


def joined(tensor: TensorLayout, blueprint: Blueprint, ours: Mapping[str, np.ndarray]) -> Factors:
  """The adapters of all the weights in one tensor, as one pair. With none, its rank is 0."""
  stacked, inputs, outputs = tensor.sizes
  blocks: dict[str | None, Factors] = {}
  for number, rows in enumerate(output_rows(tensor)):
    if own := views(tensor, number, blueprint, ours):
      empty = Factors(own.a, np.zeros((*stacked, sum(outputs), own.rank), np.float32))
      block = blocks.setdefault(blueprint.adapters[tensor.parts[number].path].a, empty)
      block.b[..., rows, :] = own.b
  a, b = np.zeros((*stacked, 0, inputs)), np.zeros((*stacked, sum(outputs), 0))
  a_parts, b_parts = zip((a, b), *blocks.values(), strict=True)
  return Factors(
    np.concatenate(a_parts, -2, dtype=np.float32), np.concatenate(b_parts, -1, dtype=np.float32)
  )
