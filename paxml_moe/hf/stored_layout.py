"""Tensors that a family's files hold in another form than the one that its rules map."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from paxml_moe.errors import UserError
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.hf.transfer import row_blocks

_SHARD = re.compile(r'\.shard_(\d+)(?=\.weight$)')


@dataclasses.dataclass(frozen=True)
class StoredLayout:
  """Converts between the tensors in a folder and those that the rules see. It reads no values.

  Attributes:
    sharded: The last name of a module whose `weight` is stored in parts along its first axis, as
      `shard_0.weight` and so on.
    shards_field: The config field that gives the number of parts.
    wide: The last names of int64 vectors whose values need all 64 bits. The rules see each value
      as two int32 words, the low one first.
  """

  sharded: str | None = None
  shards_field: str = ''
  wide: tuple[str, ...] = ()

  def from_files(self, stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors, shards = {}, collections.defaultdict[str, dict[int, Tensor]](dict)
    for name, tensor in stored.items():
      if (match := _SHARD.search(name)) and self._is_sharded(whole := _SHARD.sub('', name)):
        shards[whole][int(match[1])] = tensor
      else:
        tensors[name] = _as_words(tensor) if self._is_wide(name) else tensor
    for name, parts in shards.items():
      if name in tensors:
        raise UserError(f'The tensor {name} is stored both whole and in shards.')
      tensors[name] = _joined(name, [parts[number] for number in sorted(parts)])
    return tensors

  def to_files(self, tensors: Mapping[str, Tensor], config: Mapping[str, Any]) -> dict[str, Tensor]:
    stored: dict[str, Tensor] = {}
    for name, tensor in tensors.items():
      if self._is_sharded(name):
        parts = enumerate(_split(tensor, config[self.shards_field]))
        stored |= {f'{name.removesuffix("weight")}shard_{at}.weight': part for at, part in parts}
      else:
        stored[name] = _from_words(tensor) if self._is_wide(name) else tensor
    return stored

  def _is_sharded(self, name: str) -> bool:
    return self.sharded is not None and name.endswith(f'.{self.sharded}.weight')

  def _is_wide(self, name: str) -> bool:
    return name.rpartition('.')[2] in self.wide


def _joined(name: str, parts: Sequence[Tensor]) -> Tensor:
  """The parts as one tensor, which reads only the parts that hold the rows that are asked for."""
  first = parts[0]
  for part in parts:
    if not part.shape or (part.shape[1:], part.dtype) != (first.shape[1:], first.dtype):
      raise UserError(f'The tensor {part.stored_as} differs in width or dtype from other shards.')
  bounds = [0, *itertools.accumulate(part.shape[0] for part in parts)]

  def fetch_rows(rows: range) -> np.ndarray:
    within = (
      range(max(rows.start, start) - start, min(rows.stop, stop) - start)
      for start, stop in itertools.pairwise(bounds)
    )
    return np.concatenate([part.rows(own) for part, own in zip(parts, within, strict=True) if own])

  fetch = functools.partial(fetch_rows, range(bounds[-1]))
  return Tensor((bounds[-1], *first.shape[1:]), first.dtype, fetch, name, fetch_rows=fetch_rows)


def _split(tensor: Tensor, count: int) -> Iterator[Tensor]:
  """Cuts it as `torch.chunk` does: into equal parts but for the last, and so maybe fewer."""

  def blocks(rows: range) -> Iterator[np.ndarray]:
    for block in row_blocks((len(rows), *tensor.shape[1:]), tensor.dtype.itemsize):
      yield tensor.rows(rows[block.start : block.stop])

  whole, size = range(tensor.shape[0]), -(-tensor.shape[0] // count)
  for start in whole[::size]:
    rows = whole[start : start + size]
    stream = functools.partial(blocks, rows)
    yield Tensor.in_blocks((len(rows), *tensor.shape[1:]), tensor.dtype, stream)


def _as_words(tensor: Tensor) -> Tensor:
  if tensor.dtype != np.int64 or len(tensor.shape) != 1:
    raise UserError(
      f'The tensor {tensor.stored_as} must be a vector of int64, and is {tensor.dtype} '
      f'{list(tensor.shape)}. A cast loses its values, so copy it from the original model.'
    )
  shape = (2 * tensor.shape[0],)
  return Tensor(shape, np.dtype(np.int32), lambda: tensor.fetch().view('<i4'), tensor.stored_as)


def _from_words(tensor: Tensor) -> Tensor:
  shape = (tensor.shape[0] // 2,)
  return Tensor(shape, np.dtype(np.int64), lambda: tensor.fetch().astype('<i4').view('<i8'))
