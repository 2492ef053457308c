"""Frozen matrices that are held in a `BlockFormat`, and unpacked by the layer that uses them."""

import functools
import math
from typing import Any

import jax
from flax import struct

from paxml_moe import sharding
from paxml_moe.kernels.block_formats import BlockFormat
from paxml_moe.sharding import Stored
from paxml_moe.sharding.axes import as_spec, split_by
from paxml_moe.sharding.storage import InStack
from paxml_moe.weights import WeightSpec


class Quantized(struct.PyTreeNode):
  """What a layer finds among its variables in place of a quantized weight's values."""

  held: Any  # The array of `WeightSpec.held`. In the collection `IN_STACK`, its `InStack`.
  format: BlockFormat = struct.field(pytree_node=False)


def is_quantized(node: object) -> bool:
  return isinstance(node, Quantized)


def has_quantized(tree: Any) -> bool:
  return any(map(is_quantized, jax.tree.leaves(tree, is_leaf=is_quantized)))


def unpacked(held: jax.Array, in_stack: InStack | None, spec: WeightSpec, name: str) -> Stored:
  """The weight's values in its compute dtype. FSDP gathers the bytes, so the result is gathered."""
  dequantize = functools.partial(dequantized, spec=spec)
  held, axes = in_stack.layer() if in_stack else held, spec.held.axes
  inputs = spec.matrix[0] if spec.matrix else ()
  whole_inputs = tuple(None if dim in inputs else axis for dim, axis in enumerate(spec.axes))
  local = sharding.per_shard(dequantize, (axes,), as_spec(split_by(whole_inputs, spec.shape)))
  split = tuple(split_by(spec.axes, spec.shape))
  stored = Stored(
    sharding.constrain(local(held), spec.axes), split, ((),) * len(split), spec.axes, name
  )
  return stored.found_in(in_stack and in_stack.replace(cast=dequantize))


def only_after(x: Any, variables: Any) -> tuple[Any, Any]:
  """Ties a block's quantized weights to its input x, so that they are unpacked no earlier.

  XLA would otherwise move the unpacking out of a decoding loop, or keep one result for both the
  forward and the backward pass. Either would leave all layers unpacked at once.
  """
  nodes, structure = jax.tree.flatten(variables, is_leaf=is_quantized)
  if tied := {at: node for at, node in enumerate(nodes) if is_quantized(node)}:
    x, tied = jax.lax.optimization_barrier((x, tied))
    variables = jax.tree.unflatten(structure, [tied.get(at, node) for at, node in enumerate(nodes)])
  return x, variables


def dequantized(held: jax.Array, spec: WeightSpec) -> jax.Array:
  """Bytes [..., rows, *outputs] to values [..., *inputs, *outputs], for any leading dimensions."""
  assert spec.matrix and spec.quantized
  inputs, rows = [spec.shape[dim] for dim in spec.matrix[0]], held.ndim - len(spec.matrix[1]) - 1
  columns = held.reshape(*held.shape[: rows + 1], -1)
  values = spec.quantized.dequantize(columns, math.prod(inputs), spec.cast or spec.dtype)
  return values.reshape(*held.shape[:rows], *inputs, *held.shape[rows + 1 :])
