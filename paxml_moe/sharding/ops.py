"""Sharded operations that work under both of JAX's sharding modes, `explicit` and `auto`.

Under `explicit` a sharding is part of an array's type, and JAX must be told the result's wherever
it is ambiguous. Under `auto` the same annotation is a constraint for the compiler. With no mesh,
each function is the plain operation.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from paxml_moe.hardware import host
from paxml_moe.sharding import axes as table
from paxml_moe.sharding.axes import Axes
from paxml_moe.sharding.storage import is_stored

AXIS_TYPES = {'explicit': AxisType.Explicit, 'auto': AxisType.Auto}


def is_explicit() -> bool:
  return bool(jax.sharding.get_abstract_mesh().explicit_axes)


def _free_axes() -> frozenset[str]:
  """The mesh axes that are not manual in an enclosing `shard_map`. Empty on a single device."""
  mesh = jax.sharding.get_abstract_mesh()
  return frozenset(mesh.axis_names if mesh.size > 1 else ()) - frozenset(mesh.manual_axes)


def reshard(x: jax.Array, spec: PartitionSpec) -> jax.Array:
  """Shards x by a spec of mesh axes."""
  if not _free_axes():
    return x
  if is_explicit():
    return jax.sharding.reshard(x, spec)
  return jax.lax.with_sharding_constraint(x, spec)


def constrain(x: jax.Array, axes: Axes) -> jax.Array:
  """Shards x by its logical axes."""
  return reshard(x, table.spec(axes, x.shape))


def _produce(operation: Callable[..., jax.Array], shape: Sequence[int], out: Axes) -> jax.Array:
  spec = table.spec(out, shape)
  return operation(out_sharding=spec) if is_explicit() else reshard(operation(), spec)


def einsum(subscripts: str, *operands: jax.Array, out: Axes, **options: Any) -> jax.Array:
  """`jnp.einsum` whose result is sharded by the logical axes `out`. '...' is not supported."""
  inputs, result = subscripts.replace(' ', '').split('->')
  sizes = {
    letter: size
    for letters, operand in zip(inputs.split(','), operands, strict=True)
    for letter, size in zip(letters, operand.shape, strict=True)
  }
  shape = [sizes[letter] for letter in result]
  return _produce(lambda **to: jnp.einsum(subscripts, *operands, **options, **to), shape, out)


def reshape(x: jax.Array, shape: Sequence[int], out: Axes) -> jax.Array:
  """Splits or merges dimensions that may be sharded. `shape` has no -1."""
  return _produce(lambda **to: jax.lax.reshape(x, tuple(shape), **to), shape, out)


def zeros(shape: Sequence[int], dtype: DTypeLike, axes: Axes) -> jax.Array:
  return _produce(lambda **to: jnp.zeros(shape, dtype, **to), shape, axes)


def by_rows(x: jax.Array) -> jax.Array:
  """Pins x to row-major layout, or XLA may transpose all its producers to suit one consumer."""
  return with_layout_constraint(x, Layout(major_to_minor=tuple(range(x.ndim))))


def per_shard(
  fn: Callable[..., Any],
  in_axes: Sequence[Axes | None],
  out_axes: Axes | PartitionSpec | list[Axes | PartitionSpec],
) -> Callable[..., Any]:
  """A `shard_map` over logical axes: runs `fn` on each device's shard of its arguments.

  Args:
    fn: Takes local arrays. It gets the axis names for collectives from `mesh_axes`. Pass it every
      traced array as an argument, not by closure.
    in_axes: The leading logical axes of each argument, which apply to all its leaves. None
      replicates the argument. A `Stored` weight keeps its stored (FSDP) sharding.
    out_axes: The logical axes of the result, or a list of them for a tuple of results. A result
      must be replicated over all other mesh axes. A `PartitionSpec` gives mesh axes instead.
  """

  def specs_of(argument: Any, axes: Axes | None) -> Any:
    def spec_of(leaf: Any) -> Any:
      if is_stored(leaf):
        return leaf.replace(value=table.as_spec(leaf.split))
      return table.spec(axes or (), jnp.shape(leaf))

    return jax.tree.map(spec_of, argument, is_leaf=is_stored)

  def result_spec(axes: Any) -> PartitionSpec:
    return axes if isinstance(axes, PartitionSpec) else table.spec(axes)

  def sharded(*args: Any) -> Any:
    in_specs = tuple(specs_of(*pair) for pair in zip(args, in_axes, strict=True))
    if not _free_axes():
      return fn(*args)
    is_list = isinstance(out_axes, list)
    out_specs = tuple(map(result_spec, out_axes)) if is_list else result_spec(out_axes)
    mapped = jax.shard_map(
      fn, in_specs=in_specs, out_specs=out_specs, axis_names=_free_axes(), check_vma=False
    )
    return mapped(*jax.tree.map(reshard, args, in_specs))

  return sharded


def auto_sharded(fn: Callable[..., Any], out_specs: Any) -> Callable[..., Any]:
  """Runs `fn` under automatic sharding. `out_specs`, a tree prefix, shards its results."""
  if is_explicit():
    return jax.sharding.auto_axes(
      fn, axes=jax.sharding.get_abstract_mesh().explicit_axes, out_sharding=out_specs
    )

  def constrained(*args: Any) -> Any:
    result = fn(*args)
    return jax.tree.map(reshard, result, jax.tree.broadcast(out_specs, result))

  return constrained


def keeping_sharding(fn: Callable[..., jax.Array], x: jax.Array, *others: Any) -> jax.Array:
  """Calls `fn(x, *others)` under automatic sharding, and shards the result as x is."""
  if not is_explicit():
    return fn(x, *others)
  return auto_sharded(fn, jax.typeof(x).sharding.spec)(x, *others)


def sharded_like(x: jax.Array, other: jax.Array) -> jax.Array:
  """Reshards x to match `other`, as explicit sharding requires of a cotangent. Else a no-op."""
  return reshard(x, jax.typeof(other).sharding.spec) if is_explicit() else x


def fetch(arrays: Any) -> Any:
  """Inside `jit`: copies to device memory those arrays of a tree that are offloaded to the host."""

  def to_device(x: jax.Array) -> jax.Array:
    is_here = jax.typeof(x).memory_space == jax.memory.Space.Device
    return x if is_here else jax.device_put(x, jax.memory.Space.Device)

  return jax.tree.map(to_device, arrays)


def jit_onto(fn: Callable[..., Any], target: NamedSharding) -> Any:
  """`jax.jit` of a function whose results all get this sharding."""
  return jax.jit(fn, out_shardings=target, compiler_options=safe_schedule(target.device_set))


def compute_onto(fn: Callable[..., Any], target: NamedSharding, *arrays: Any) -> jax.Array:
  """Compiles and runs `fn(*arrays)` under automatic sharding. The result gets `target`."""
  inputs = (relabel(array, automatic(array.sharding)) for array in arrays)
  return relabel(jit_onto(fn, automatic(target))(*inputs), target)


def safe_schedule(devices: Collection[Any]) -> dict[str, Any]:
  """Compiler options that make simulated CPU devices all run their collectives in one order."""
  is_simulated = len(devices) > 1 and next(iter(devices)).platform == 'cpu'
  return host.ORDERED_CPU_SCHEDULE if is_simulated else {}


def automatic(sharding: NamedSharding) -> NamedSharding:
  """The same sharding, on a mesh whose axes are all left to the compiler."""
  mesh = sharding.mesh
  return sharding.update(mesh=mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names)))


def relabel(array: jax.Array, sharding: NamedSharding) -> jax.Array:
  """The same buffers, under a sharding that differs only in the types of its mesh's axes."""
  shards = [shard.data for shard in array.addressable_shards]
  return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
