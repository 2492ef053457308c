"""How weights and optimizer state are sharded in storage (FSDP, ZeRO-1), and gathered for use."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct

from paxml_moe.hardware import gpu_pipelining
from paxml_moe.sharding import axes as table
from paxml_moe.sharding.axes import Axes

Split = tuple[tuple[str, ...], ...]
"""The mesh axes on each dimension of an array."""


def storage_axes(axes: Axes) -> tuple[str, ...]:
  """The FSDP mesh axes of a weight: those that shard it in storage, but not during its matmul."""
  taken = {name for axis in axes if axis for name in table.TABLE[axis]}
  return tuple(name for name in table.TABLE['storage'] if name not in taken)


def storage_dim(axes: Axes, shape: Sequence[int]) -> int | None:
  """The dimension of a matrix that FSDP shards: its 'embed' dimension, or None if it has none."""
  return axes.index('embed') if len(shape) > 1 and 'embed' in axes else None


def weight_split(axes: Axes, shape: Sequence[int]) -> Split:
  """A weight's sharding in storage. Vectors are replicated, and matrices sharded as in FSDP."""
  split = table.split_by(axes, shape)
  fsdp_split = [name for name in table.split_by(('storage',))[0] if name in storage_axes(axes)]
  if (dim := storage_dim(axes, shape)) is not None:
    split[dim] += tuple(fsdp_split)
  elif len(shape) > 1:
    free = [dim for dim, axis in enumerate(axes) if axis is None]
    split = shard_over(split, shape, fsdp_split, free)
  return tuple(split)


def stack_split(axes: Axes, shape: Sequence[int], is_staged: bool) -> Split:
  """The sharding of a weight that is stacked over layers.

  With `is_staged`, the layer axis is sharded over pipeline stages, so each stage stores its layers.
  """
  stages = table.mesh_axes('stages') if is_staged else ()
  split = weight_split(axes, shape)
  return (stages, *(tuple(name for name in names if name not in stages) for names in split))


def zero1_split(split: Split, shape: Sequence[int]) -> Split:
  """The sharding of optimizer state under ZeRO-1: the weight's own, plus the data-parallel axis."""
  return tuple(shard_over(list(split), shape, table.mesh_axes('replicas'), range(len(shape))))


def shard_over(
  split: list[tuple[str, ...]], shape: Sequence[int], names: Sequence[str], dims: Sequence[int]
) -> list[tuple[str, ...]]:
  """Adds each mesh axis in `names` to the first of `dims` whose size it divides, if any."""
  for name in names:
    for dim in dims:
      if shape[dim] % table.mesh_size((*split[dim], name)) == 0:
        split[dim] += (name,)
        break
  return split


def xla_can_prefetch(platform: str) -> bool:
  """Whether XLA's own pipelining can do PREFETCH_WEIGHTS for a training step on this mesh."""
  is_sharded, is_staged = table.num_shards('storage') > 1, table.num_shards('stages') > 1
  return gpu_pipelining.is_available(platform) and is_sharded and not is_staged


class InStack(struct.PyTreeNode):
  """A reference to one layer's weight inside its stacked array.

  XLA copies a slice before a loop or a kernel can read it. Indexing the stack avoids that copy.

  Attributes:
    stack: The weights of all layers, [layers, ...]. Code that reads it must send the gradient to
      the layer's own slice instead.
    index: The layer's index in `stack`.
    cast: Casts stored values to the compute dtype, or unpacks quantized ones.
  """

  stack: jax.Array
  index: jax.Array
  cast: Callable[[jax.Array], jax.Array] = struct.field(pytree_node=False, default=jnp.asarray)

  @property
  def shape(self) -> tuple[int, ...]:
    return self.stack.shape[1:]

  @property
  def merged(self) -> tuple[jax.Array, jax.Array]:
    """The stack [layers × E, ...] of a weight [E, ...], and where in it this layer's starts."""
    return self.stack.reshape(-1, *self.shape[1:]), self.index * self.shape[0]

  def layer(self) -> jax.Array:
    """The layer's own slice, as it is stored."""
    return jax.lax.dynamic_index_in_dim(self.stack, self.index, keepdims=False)

  def take(self, indices: jax.Array) -> jax.Array:
    """`weight[indices]`, for indices that are in bounds."""
    layers, first = self.merged
    return self.cast(layers.at[first + indices].get(mode='promise_in_bounds'))


class Stored(struct.PyTreeNode):
  """A weight that is still FSDP-sharded, for code that all-gathers it itself in `per_shard`.

  The gradient of `gather` is a reduce-scatter. A kernel can also gather one slice at a time, as in
  `stored.replace(value=stored.value[i:j]).gather()`, along any logical axis but 'embed'.
  """

  value: jax.Array
  split: Split = struct.field(pytree_node=False)
  fsdp_split: Split = struct.field(pytree_node=False)  # The mesh axes that `gather` gathers over.
  axes: Axes = struct.field(pytree_node=False, default=())
  name: str = struct.field(pytree_node=False, default='')  # The weight's path within its block.

  @classmethod
  def of(cls, value: jax.Array, axes: Axes) -> 'Stored':
    split = weight_split(axes, value.shape)
    in_use = table.split_by(axes, value.shape)
    fsdp_split = tuple(rest[len(used) :] for rest, used in zip(split, in_use, strict=True))
    return cls(value, split, fsdp_split, (*axes, *[None] * (value.ndim - len(axes))))

  @property
  def shape(self) -> tuple[int, ...]:
    """The global shape outside `per_shard`, and the local shard's shape inside it."""
    return self.value.shape

  @property
  def in_stack(self) -> InStack | None:
    """This weight's place in its layer stack. Not a field, so that `replace` discards it."""
    return vars(self).get('_in_stack')

  @property
  def is_quantized(self) -> bool:
    """Whether `in_stack` holds bytes, from which `take` can unpack a part of the weight."""
    return self.in_stack is not None and self.in_stack.stack.dtype == jnp.uint8

  def found_in(self, stack: InStack | None) -> 'Stored':
    marked = self.replace()
    object.__setattr__(marked, '_in_stack', stack)
    return marked

  def gather(self) -> jax.Array:
    """Inside `per_shard`: all-gathers over the FSDP axes. Tensor and expert sharding remain."""
    value = self.value
    for dim, names in enumerate(self.fsdp_split):
      if names:
        value = jax.lax.all_gather(value, names, axis=dim, tiled=True)
    return value


def is_stored(node: Any) -> bool:
  return isinstance(node, Stored)


def stacks_of(weights: Sequence[Stored]) -> list[InStack]:
  """Each weight's `in_stack`, if all hold the very values, so that a kernel can read them there."""
  stacks = [w.in_stack for w in weights if w.in_stack and w.in_stack.stack.dtype == w.value.dtype]
  # Without `cast`, which is new in each layer, identical layers share a kernel's trace.
  return [InStack(one.stack, one.index) for one in stacks] if len(stacks) == len(weights) else []


def map_weights(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
  """`jax.tree.map` over the `Stored` nodes of a tree. Its other leaves stay as they are."""

  def mapped(node: Any, *rest: Any) -> Any:
    return fn(node, *rest) if is_stored(node) else node

  return jax.tree.map(mapped, tree, *others, is_leaf=is_stored)


def scatter(term: jax.Array, fsdp_split: Split, summed: Sequence[str]) -> jax.Array:
  """Inside `per_shard`: sums a gathered weight's gradient over devices. Returns the local shard.

  `summed` has all the mesh axes to sum over. Those in `fsdp_split` are reduce-scattered, and the
  others all-reduced.
  """
  for dim, names in enumerate(fsdp_split):
    if names:
      term = jax.lax.psum_scatter(term, names, scatter_dimension=dim, tiled=True)
  return jax.lax.psum(term, tuple(name for name in summed if name not in sum(fsdp_split, ())))
