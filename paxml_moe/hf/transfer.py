"""Gathers our sharded, layer-stacked weights into Hugging Face tensors in host memory."""

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, cast

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from paxml_moe.base_layer.variables import Adapter
from paxml_moe.hf.mapping import Part, TensorLayout
from paxml_moe.hf.tensor_files import Tensor
from paxml_moe.model.model import Weights
from paxml_moe.sharding import ops

_BLOCK_BYTES = 1 << 26


def pieces(
  placement: TensorLayout, tensor: np.ndarray | None = None
) -> Iterator[tuple[TensorLayout, list[np.ndarray]]]:
  """Splits a tensor that stacks experts into one piece for each. Any other tensor is one piece.

  With each piece come the views of its parts in `tensor`, if that is given.
  """
  views, stacked = [] if tensor is None else placement.views(tensor), placement.sizes[0]
  for index in np.ndindex(stacked[:1]):
    parts = tuple(part._replace(indices=part.indices + index) for part in placement.parts)
    yield dataclasses.replace(placement, parts=parts), [view[index] for view in views]


class Gatherer:
  """Makes Hugging Face tensors on the host from sharded weights, and merges in LoRA adapters.

  A weight that `weights` lacks is taken from the `stored` tensor of the same name. To bound memory,
  it gathers one layer at a time, and a large layer in blocks along its first axis. All hosts must
  make the same calls in the same order.
  """

  def __init__(
    self, weights: Weights, adapters: Mapping[str, Adapter], stored: Mapping[str, Tensor]
  ) -> None:
    self._weights, self._adapters, self._stored = weights, adapters, stored
    # The last slices are cached, since they often hold the next expert too. A tensor of experts
    # takes at most two weights, and so four factors.
    self._factor = functools.lru_cache(maxsize=4)(lambda path, layer: to_host(weights[path], layer))
    self._block = functools.lru_cache(maxsize=2)(self._fetch)

  def tensor(self, placement: TensorLayout, dtype: np.dtype) -> Tensor:
    blocks = functools.partial(self._blocks, placement, dtype)
    tensor = Tensor.in_blocks(placement.shape, dtype, blocks)
    if 'table_rows' not in placement.parts[0].spec.axes:
      return tensor
    return tensor._replace(fetch_rows=functools.partial(self._table_rows, placement, dtype))

  def _table_rows(self, placement: TensorLayout, dtype: np.dtype, rows: range) -> np.ndarray:
    """Some rows of a table that no host could hold. Its only adapter can be one of full rank."""
    (part,) = placement.parts
    if part.path in self._weights:
      values = self._fetch(part.path, part.indices, rows)
    else:
      values = self._stored[placement.name].rows(rows)
    if adapter := self._adapters.get(part.path):
      values = values + self._fetch(adapter.b, part.indices, rows)
    return values.astype(dtype, copy=False)

  def _blocks(self, placement: TensorLayout, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yields the tensor's elements in order, in several arrays if it is large."""
    paths = {part.path for part in placement.parts}
    stored = self._stored[placement.name].fetch() if paths - self._weights.keys() else None
    is_merged = bool(paths & self._adapters.keys())
    if stored is not None and not (is_merged or paths & self._weights.keys()):
      for rows in row_blocks(stored.shape or (1,), stored.itemsize):
        yield np.atleast_1d(stored)[rows.start : rows.stop].astype(dtype, copy=False)
    elif placement.rule.layout == 'same' and len(paths) == 1 and not is_merged:
      yield from (block.astype(dtype, copy=False) for block in self._rows(placement.parts[0]))
    elif is_merged and paths <= {'embedding.table', 'head.table'}:
      yield from (block.astype(dtype) for block in self._table(placement.parts[0], stored))
    else:
      for piece, originals in pieces(placement, stored):
        block = np.empty(sum(math.prod(part.shape) for part in piece.parts), dtype)
        for at, (part, view) in enumerate(zip(piece.parts, piece.views(block), strict=True)):
          base = self._values(part) if part.path in self._weights else originals[at]
          view[...] = self._merged(part, base.reshape(view.shape))
        yield block

  def _table(self, part: Part, stored: np.ndarray | None) -> Iterator[np.ndarray]:
    """Yields blocks of rows of a table [V, D] that trained in full or by rows, in float32."""
    adapter = self._adapters[part.path]
    ids = np.array(adapter.rows or (), int)
    for rows in row_blocks(part.shape, 4):
      base = self._fetch(part.path, (), rows) if stored is None else stored[rows.start : rows.stop]
      block = base.astype(np.float32)
      if adapter.rows:
        is_inside = (rows.start <= ids) & (ids < rows.stop)
        block[ids[is_inside] - rows.start] += self._factor(adapter.b, ())[is_inside]
      else:
        block += self._fetch(adapter.b, (), rows)
      yield block

  def _merged(self, part: Part, base: np.ndarray) -> np.ndarray:
    """`base` [..., inputs, heads, outputs per head] plus the part's adapter, if it has one."""
    if (adapter := self._adapters.get(part.path)) is None:
      return base
    layer, inside = _layer_and_rest(part)
    if adapter.a is None:
      return base + self._factor(adapter.b, layer)[inside].reshape(base.shape)
    a, b = (self._factor(path, layer)[inside] for path in (adapter.a, adapter.b))
    stacked = a.shape[: a.ndim + b.ndim - 2 - len(part.shape)]
    a, b = a.reshape(*stacked, -1, a.shape[-1]), b.reshape(*stacked, a.shape[-1], -1)
    # A stored matrix is usually transposed. Adding across two memory orders is much slower.
    is_transposed = base.strides[-3] == base.itemsize
    change = (b.mT @ a.mT).mT if is_transposed else a @ b
    change *= adapter.scale
    change = change.reshape(base.shape)
    change += base
    return change

  def _values(self, part: Part) -> np.ndarray:
    first, *others = self._rows(part)
    return np.concatenate([first, *others]) if others else first

  def _rows(self, part: Part) -> Iterator[np.ndarray]:
    """Yields a part of a weight, in blocks along its first axis."""
    (layer, inside), weight = _layer_and_rest(part), self._weights[part.path]
    blocks = row_blocks(weight.shape[len(layer) :] or (1,), weight.itemsize)
    if len(blocks) == 1:
      yield self._block(part.path, layer, None)[inside]
    elif inside:
      number, row = divmod(inside[0], len(blocks[0]))
      yield self._block(part.path, layer, blocks[number])[row][inside[1:]]
    else:
      yield from (self._fetch(part.path, layer, rows) for rows in blocks)

  def _fetch(self, path: str, layer: tuple[int, ...], rows: range | None) -> np.ndarray:
    return to_host(self._weights[path], layer if rows is None else (*layer, np.array(rows)))


def _layer_and_rest(part: Part) -> tuple[tuple[int, ...], tuple[int, ...]]:
  is_stacked = part.spec.layers is not None
  return part.indices[:is_stacked], part.indices[is_stacked:]


def row_blocks(shape: tuple[int, ...], itemsize: int) -> list[range]:
  step = max(_BLOCK_BYTES // max(math.prod(shape[1:]) * itemsize, 1), 1)
  return [range(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]


def to_host(weight: jax.Array, index: tuple[Any, ...] = ()) -> np.ndarray:
  """Gathers `weight[index]` as a NumPy array, on every host."""
  picked = picker(cast(NamedSharding, weight.sharding).mesh)(weight, index)
  return np.asarray(picked.addressable_data(0))


@functools.cache
def picker(mesh: Any) -> Any:
  """A jitted function that replicates `weight[index]`, without gathering the rest of the weight."""
  everywhere = NamedSharding(mesh, PartitionSpec())

  def pick(weight: jax.Array, index: tuple[jax.Array, ...]) -> jax.Array:
    # XLA combines the shards by adding them. As integers, that keeps every bit, even of -0 and NaN.
    bits = jax.lax.bitcast_convert_type(weight, f'uint{8 * weight.itemsize}')
    # Index with arrays: a plain slice would all-gather the layers of every pipeline stage.
    lifted = tuple(entry[None] for entry in index)
    picked = bits.at[lifted].get(out_sharding=everywhere)[0] if index else bits
    return jax.lax.bitcast_convert_type(picked, weight.dtype)

  return ops.jit_onto(pick, everywhere)
