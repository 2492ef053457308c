"""Loads Hugging Face tensors into our sharded, layer-stacked weights."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.hf.mapping import TensorLayout
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.kernels.block_formats import Codes
from paxml_moe.model import assembling
from paxml_moe.model.assembling import Assembler


def scatter(
  placements: Sequence[TensorLayout],
  tensors: Mapping[str, Tensor],
  assemblers: Mapping[str, Assembler],
) -> None:
  """Reads each tensor once. A host holds one matrix, or one block of a larger tensor, at a time.

  Every host fetches every tensor, in the same order.
  """
  for placement in placements:
    if wanted := [assemblers[part.path] for part in placement.parts if part.path in assemblers]:
      for rows in _row_blocks(placement, wanted[0]):
        _transfer(placement, tensors[placement.name], rows, assemblers)


def _row_blocks(placement: TensorLayout, assembler: Assembler) -> Iterator[range | None]:
  """Blocks of the tensor's first axis, if that is its parts' first axis too. None is all of it."""
  rule, shape = placement.rule, placement.shape
  is_shared = placement.sizes[0] or (rule.layout == 'same' and len(placement.parts) == 1)
  is_input = len(placement.parts[0].indices) in assembler.undivided
  if not (is_shared and shape) or rule.reshape or is_input:
    yield None
    return
  step = assembling.block_shape(shape)[0]
  yield from (range(shape[0])[start : start + step] for start in range(0, shape[0], step))


def _transfer(
  placement: TensorLayout, tensor: Tensor, rows: range | None, assemblers: Mapping[str, Assembler]
) -> None:
  placement = placement if rows is None else _with_rows(placement, len(rows))
  codes = values = None
  for number, part in enumerate(placement.parts):
    if (assembler := assemblers.get(part.path)) is None:
      continue
    start = part.indices if rows is None else (*part.indices, rows.start)
    if assembler.format and assembler.format.is_published:
      if tensor.coding is None:  # Only if the files have changed since their formats were read.
        raise UserError(f'The tensor {tensor.stored_as} is no longer {assembler.format}.')
      codes = codes or tensor.coding.read(rows, assembler.format.block)
      own = (None if array is None else _columns(placement, array, number) for array in codes)
      assembler.put_codes(start, Codes._make(own))
    else:
      values = values or placement.views(tensor.rows(rows))
      assembler.put(start, values[number].reshape(part.shape))


def _with_rows(placement: TensorLayout, rows: int) -> TensorLayout:
  """The layout that the tensor would have if its parts' first axis had this size."""
  parts = []
  for part in placement.parts:
    shape = (*part.spec.shape[: -len(part.shape)], rows, *part.shape[1:])
    parts.append(part._replace(spec=dataclasses.replace(part.spec, shape=shape)))
  return dataclasses.replace(placement, parts=tuple(parts))


def _columns(placement: TensorLayout, array: np.ndarray, number: int) -> np.ndarray:
  """One part's share [..., n, *its outputs] of an array [..., all outputs, n]."""
  part, size = placement.parts[number], array.shape[-1]
  spec = part.spec
  assert spec.matrix
  stacked = spec.shape[len(spec.shape) - len(part.shape) : spec.matrix[0][0]]
  by_head = np.moveaxis(array.reshape(*stacked, placement.heads, -1, size), -1, -3)
  return placement.split(by_head)[number].reshape(*stacked, size, *spec.shape[spec.matrix[1][0] :])
