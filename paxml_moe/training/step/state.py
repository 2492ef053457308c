"""The training state that a step carries forward, and how it is sharded or offloaded."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from paxml_moe.base_task import BaseTask
from paxml_moe.model.model import Model
from paxml_moe.sharding import storage
from paxml_moe.sharding.axes import as_spec
from paxml_moe.weights import WeightSpec

_HOST_MEMORY = 'pinned_host'


class TrainState(NamedTuple):
  step: Any  # [] int32: how many batches have been seen, skipped ones included.
  weights: Any  # A flat dict, keyed by each weight's path.
  optimizer: Any
  recent: Any = None  # [window, 2]: recent losses and gradient norms, for the `SpikeGuard`.


class StatePartitioning:
  """The shapes and partition specs of a `TrainState` on the current mesh, as trees like it.

  Attributes:
    shapes: The state's shapes and dtypes.
    specs: The state's partition specs.
    update_specs: The spec in which each trained weight is updated. ZeRO-1 makes it differ from the
      stored one.
  """

  def __init__(self, task: BaseTask, model: Model) -> None:
    blueprint, trained = model.stored.as_held(), task.train.learner.trained(model.blueprint)
    weights = {
      path: jax.ShapeDtypeStruct(spec.stacked_shape, spec.dtype)
      for path, spec in blueprint.weights.items()
    }
    self.update_specs = {path: _partition(spec, task.mesh.zero1) for path, spec in trained.items()}
    optimizer = jax.eval_shape(
      task.train.learner.optimizer.transformation(trained).init,
      {path: weights[path] for path in trained},
    )
    optimizer = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), optimizer)

    def like_its_weight(keys: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> PartitionSpec:
      paths = (key.key for key in keys if getattr(key, 'key', None) in trained)
      alike = (self.update_specs[path] for path in paths if weights[path].shape == leaf.shape)
      return next(alike, PartitionSpec())

    guard = task.train.learner.spike_guard
    recent = guard and jax.ShapeDtypeStruct(guard.start([]).shape, jnp.float32)
    self.specs = TrainState(
      PartitionSpec(),
      {path: _partition(spec, zero1=False) for path, spec in blueprint.weights.items()},
      jax.tree.map_with_path(like_its_weight, optimizer),
      guard and PartitionSpec(),
    )
    self.shapes = TrainState(jax.ShapeDtypeStruct((), jnp.int32), weights, optimizer, recent)


class _OnAbsentHost(NamedSharding):
  """Host memory, when compiling for devices that are not present. JAX then drops `memory_kind`.

  This class forces the kind on the step's arguments, and `as_result` transfers the step's results.
  """

  memory_kind = _HOST_MEMORY


def offloaded(sharding: NamedSharding, array: jax.ShapeDtypeStruct) -> NamedSharding:
  """The same sharding in host memory. A scalar stays on the devices."""
  if not array.ndim:
    return sharding
  moved = sharding.with_memory_kind(_HOST_MEMORY)
  return moved if moved.memory_kind else _OnAbsentHost(sharding.mesh, sharding.spec)


def as_result(x: jax.Array, sharding: NamedSharding) -> jax.Array:
  return jax.device_put(x, jax.memory.Space.Host) if isinstance(sharding, _OnAbsentHost) else x


def result_sharding(sharding: NamedSharding) -> NamedSharding:
  is_absent = isinstance(sharding, _OnAbsentHost)
  return NamedSharding(sharding.mesh, sharding.spec) if is_absent else sharding


def bytes_per_device(arrays: Any, on_host: bool = False) -> int:
  """The bytes of these arrays in one device's memory, or with `on_host`, in its host's."""
  return sum(
    math.prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize
    for leaf in jax.tree.leaves(arrays)
    if (leaf.sharding.memory_kind == _HOST_MEMORY) == on_host
  )


def _partition(spec: WeightSpec, zero1: bool) -> PartitionSpec:
  split = storage.weight_split(spec.axes, spec.shape)
  if spec.layers is not None:
    split = storage.stack_split(spec.axes, spec.shape, spec.is_staged)
  return as_spec(storage.zero1_split(split, spec.stacked_shape) if zero1 else split)
