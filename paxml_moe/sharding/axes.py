"""Maps logical axes, such as 'batch' and 'heads', to mesh axes."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax.sharding import PartitionSpec

from paxml_moe.errors import check_choice
from paxml_moe.utils.scopes import Scoped

Axes = tuple[str | None, ...]
"""A logical name, or None, for each dimension of an array. Missing trailing ones are None."""

PIPELINE = 'pipeline'
MESH_AXES = ('data', PIPELINE, 'fsdp', 'expert', 'context', 'tensor')

TABLE: Mapping[str, tuple[str, ...]] = {
  'batch': ('data', PIPELINE, 'fsdp', 'expert'),  # Unpipelined layers are data-parallel.
  'length': ('context',),
  'embed': (),
  'heads': ('tensor',),
  'kv_heads': ('tensor',),
  'mlp': ('tensor',),
  'vocab': ('tensor',),
  'experts': ('expert',),
  'expert_scores': (),  # A router's entry for each expert. Every device scores all of them.
  # The rows of a table that is too large to gather.
  'table_rows': ('fsdp', 'expert', 'context', 'tensor', PIPELINE),
  # 'storage', 'replicas' and 'stages' are not array dimensions. They name the mesh axes that shard
  # stored weights (FSDP), that replicate them, and that hold the pipeline's stages.
  'storage': ('fsdp', 'expert', 'context', PIPELINE),
  'replicas': ('data',),
  'stages': (PIPELINE,),
}

# The logical axes that are replicated if the mesh does not divide them, instead of being an error.
MAY_BE_REPLICATED = frozenset({'kv_heads'})

observed_sizes: Scoped[set[tuple[str, int]] | None] = Scoped(None)
"""A set that receives the (logical axis, size) of every dimension that is sharded while tracing."""

_unsharded = Scoped[tuple[str, ...]](())


def mesh_axes(logical: str | None) -> tuple[str, ...]:
  """The mesh axes of size above 1 that shard `logical`. Pass them to collectives in `per_shard`."""
  if logical is None or logical in _unsharded.get():
    return ()
  check_choice('logical axis', logical, TABLE)
  sizes = jax.sharding.get_abstract_mesh().shape
  return tuple(axis for axis in TABLE[logical] if sizes.get(axis, 1) > 1)


def mesh_size(names: Sequence[str]) -> int:
  sizes = jax.sharding.get_abstract_mesh().shape
  return math.prod(sizes[name] for name in names)


def num_shards(logical: str | None) -> int:
  """How many ways the current mesh splits `logical`."""
  return mesh_size(mesh_axes(logical))


def shard_index(logical: str) -> jax.Array | int:
  """Inside `per_shard`: the index of this device's shard along `logical`."""
  names = mesh_axes(logical)
  return jax.lax.axis_index(names) if names else 0


def split_by(axes: Axes, shape: Sequence[int] | None = None) -> list[tuple[str, ...]]:
  """The mesh axes that shard each dimension, except those that are manual in a `shard_map`."""
  manual = jax.sharding.get_abstract_mesh().manual_axes
  split = [tuple(name for name in mesh_axes(axis) if name not in manual) for axis in axes]
  if shape is None:
    return split
  if len(axes) > len(shape):
    raise ValueError(f'Axes {axes} are too many for an array of shape {tuple(shape)}.')
  for dim, (axis, size) in enumerate(zip(axes, shape, strict=False)):
    if axis in MAY_BE_REPLICATED:
      split[dim] = () if size % mesh_size(split[dim]) else split[dim]
    elif axis is not None and (observed := observed_sizes.get()) is not None:
      observed.add((axis, size))
  return split + [()] * (len(shape) - len(axes))


def as_spec(split: Sequence[tuple[str, ...]]) -> PartitionSpec:
  return PartitionSpec(*(names or None for names in split))


def split_of(spec: PartitionSpec, rank: int = 0) -> list[tuple[str, ...]]:
  """The mesh axes on each dimension of a spec, padded with () to at least `rank` dimensions."""
  split = [(names,) if isinstance(names, str) else tuple(names or ()) for names in spec]
  return split + [()] * (rank - len(split))


def spec(axes: Axes, shape: Sequence[int] | None = None) -> PartitionSpec:
  return as_spec(split_by(axes, shape))


@contextlib.contextmanager
def keep_unsharded(*logical: str) -> Iterator[None]:
  """Disables sharding of these logical axes while tracing, such as 'length' during decoding."""
  with _unsharded.set_to(_unsharded.get() + logical):
    yield
